"""A user's classes and functions, which the checkpoints in this folder name."""

import torch
import transformers
from torch import nn


class Holder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encoder = transformers.BertModel(config, add_pooling_layer=False)
        self.words = self.encoder.embeddings.word_embeddings
        self.head = nn.Linear(config.hidden_size, 3)

    def forward(self, input_ids):
        return (self.head(self.encoder(input_ids)[0] + self.words(input_ids)),)


class Tagger(transformers.BertPreTrainedModel):
    def __init__(self, config, tags):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.tags = nn.Linear(config.hidden_size, tags)
        self.post_init()

    def forward(self, input_ids):
        return (self.tags(self.bert(input_ids)[0]),)


class Pooled(transformers.ViTModel):
    def __init__(self, config, offset):
        super().__init__(config)
        self.head, self.offset = nn.Linear(config.hidden_size, 3), offset
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, pixel_values):
        return (self.head(super().forward(pixel_values).pooler_output) * self.gain + self.offset,)


class Settings(transformers.PretrainedConfig):
    def __init__(self, width=1, temperature=1.0, **keywords):
        super().__init__(**keywords)
        self.width, self.temperature = 2 * width, temperature


class Square(nn.Module):
    def forward(self, values):
        return values.square()


def doubled(module, inputs, output):
    return output * 2


def output_of(model, inputs):
    with torch.no_grad():
        return model(**inputs)[0]


def training(model):
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], lr=0.01, eps=1e-3
    )
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 8)
    return {"optimizer": optimizer, "scheduler": scheduler, "model": model, "config": model.config}


def step(state, inputs):
    state["model"](**inputs)[0].square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


TEXTS = ["The quick brown foxes jump over the lazy dog", "pack my box <mark> with jugs"]


def use_tokenizer(tokenizer):
    batch = tokenizer(TEXTS, padding=True)
    return {
        "batch": {name: list(batch[name]) for name in batch},
        "pair": tokenizer(*TEXTS)["input_ids"],
        "text": tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True),
        "chat": tokenizer.apply_chat_template([{"role": "user", "content": "fox"}], tokenize=False),
        "special": sorted(tokenizer.all_special_tokens),
        "size": len(tokenizer),
    }
