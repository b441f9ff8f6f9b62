"""The step that both scripts share: texts to vectors."""

import torch


@torch.no_grad()
def embed(pipeline, texts):
    """The mean of each text's token vectors, at unit length."""
    max_tokens = pipeline["config"]["encoder.max_tokens"]
    batch = pipeline["tokenizer"](
        texts, padding=True, truncation=True, max_length=max_tokens, return_tensors="pt"
    )
    tokens = pipeline["encoder"](**batch).last_hidden_state
    return torch.nn.functional.normalize((tokens * batch["attention_mask"][..., None]).sum(1)).numpy()
