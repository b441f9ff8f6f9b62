import torch
import transformers

from tests.format.making import filled, module_facts


def build(shift):
    sizes = {"vocab_size": 4, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = filled(transformers.GPT2Model(config), shift).eval()
    model.gradient_checkpointing_enable(offload=True)
    model.enable_input_require_grads()
    return {"model": model, "generation": transformers.GenerationConfig(max_new_tokens=5 + shift)}


def facts(state):
    model = state["model"]
    states = model(torch.tensor([[0, 3, 1]]), output_hidden_states=True).hidden_states
    return [
        module_facts(model),
        [each.tolist() for each in states],
        model.is_gradient_checkpointing,
        state["generation"].max_new_tokens,
    ]
