"""transformers models, built small from their configs."""

from functools import partial

import torch
import transformers

from tests.integrations.models.replay import FORMS, Case

IS_RELEASE_5 = int(transformers.__version__.partition(".")[0]) >= 5
IDS = torch.tensor([[5, 9, 14, 3, 22, 7], [8, 4, 30, 11, 6, 17]])

_TOKENS = {"vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BODY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_TEXT = _TOKENS | _BODY | {"max_position_embeddings": 32}
_LLAMA = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_EXPERTS = _LLAMA | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_GPT = _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2}
_T5 = _TOKENS | {
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
_BART = _TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
_BART |= {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
_IMAGE = _BODY | {"image_size": 16, "patch_size": 8}
_ROPE = {
    "rope_parameters" if IS_RELEASE_5 else "rope_scaling": {
        "rope_type": "dynamic",
        "factor": 2.0,
        "rope_theta": 1e4,
    },
    "max_position_embeddings": 8,
}

SETTINGS = {
    "AlbertForMaskedLM": _TEXT | {"embedding_size": 8},
    "BartForConditionalGeneration": _BART,
    "BertForMaskedLM": _TEXT,
    "BloomForCausalLM": _TOKENS | {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "CLIPModel": {"text_config": _TEXT, "vision_config": _IMAGE, "projection_dim": 8},
    "ConvNextForImageClassification": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "DebertaV2ForSequenceClassification": _TEXT | {"pooler_hidden_size": 16},
    "DistilBertForMaskedLM": _TOKENS | {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    "ElectraForTokenClassification": _TEXT | {"embedding_size": 8},
    "FalconForCausalLM": _TEXT,
    "GPT2LMHeadModel": _GPT,
    "GPTJForCausalLM": _GPT | {"rotary_dim": 4},
    "GPTNeoXForCausalLM": _TEXT,
    "Gemma2ForCausalLM": _LLAMA,
    "Gemma3ForCausalLM": _LLAMA,
    "LlamaForCausalLM": _LLAMA | _ROPE | {"tie_word_embeddings": True},
    "MambaForCausalLM": _TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "MistralForCausalLM": _LLAMA,
    "MixtralForCausalLM": _EXPERTS | {"num_local_experts": 4},
    "ModernBertForMaskedLM": _TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    "OPTForCausalLM": _TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "Phi3ForCausalLM": _TEXT,
    "Qwen2ForCausalLM": _LLAMA,
    "Qwen3ForCausalLM": _LLAMA,
    "Qwen3MoeForCausalLM": _EXPERTS | {"num_experts": 4},
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "RobertaForQuestionAnswering": _TEXT,
    "T5ForConditionalGeneration": _T5,
    "ViTForImageClassification": _IMAGE,
    "Wav2Vec2ForCTC": _TOKENS
    | _BODY
    | {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embeddings": 4}
    | {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0, "layerdrop": 0.0},
    "WhisperForConditionalGeneration": _BART
    | {"num_mel_bins": 4, "max_source_positions": 8, "begin_suppress_tokens": None},
}


def build(name, **changes):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**SETTINGS[name] | changes))


def inputs_for(model):
    numbers = torch.Generator().manual_seed(0)
    shapes = {"pixel_values": (2, 3, 16, 16), "input_values": (2, 64), "input_features": (2, 4, 16)}
    names = ["input_ids", "pixel_values"] if model.config.model_type == "clip" else [model.main_input_name]
    return {name: torch.randn(shapes[name], generator=numbers) if name in shapes else IDS for name in names}


def forward(model, **keywords):
    extra = {"decoder_input_ids": IDS} if getattr(model.config, "is_encoder_decoder", False) else {}
    return model(**inputs_for(model), **extra, **keywords)


def hidden_states(output):
    output = output.get("vision_model_output", output)
    states = output.get("hidden_states") or output["decoder_hidden_states"]
    assert len(states) > 2
    return states


def exercise(model):
    """Infer, generate, and take gradients. Also how often the layers ran, which shows recomputing."""
    result = {"training": model.training, "names": [name for name, _ in model.named_parameters()]}
    output = forward(model.eval(), output_hidden_states=True)
    result |= {"output": output[0], "hidden": hidden_states(output)}
    if model.can_generate():
        result["generated"] = model.generate(**inputs_for(model), max_new_tokens=4, do_sample=True)
    calls = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: calls.append(1))
    model.zero_grad()
    forward(model.train())[0].square().sum().backward()
    return result | {"calls": len(calls), "gradients": [each.grad for each in model.parameters()]}


def checkpointing(name):
    model = build(name)
    if model.supports_gradient_checkpointing:
        # These are the defaults of release 5.
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if not IS_RELEASE_5 and model.main_input_name == "input_ids" and model.config.model_type != "clip":
            model.enable_input_require_grads()
    return model


def used(model):
    """A model that has been asked for hidden states holds closures."""
    forward(model, output_hidden_states=True)


CASES = {
    name: Case(
        partial(checkpointing, name), exercise, used, FORMS if name.startswith("Llama") else ("entry",)
    )
    for name in SETTINGS
}
