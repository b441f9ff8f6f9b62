"""Write the archive for the installed transformers. One that is there is never written again.

Those here were written by release 1.0 of recordable, with transformers 4.57.1 and peft 0.18.0, and with
transformers 5.0.0 and peft 0.18.1. With that release and those versions first on the path:

    python -P tests/integrations/models/earlier/write.py
"""

import copy
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import peft
import torch
import transformers
from torch import nn

import recordable
from tests.integrations.models import architectures, hugging_face
from tests.integrations.models.earlier import parts

_ROTARY = ["Falcon", "Gemma2", "Gemma3", "Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe"]
CHANGES = {f"{name}ForCausalLM": {"rope_theta": 37.0} for name in _ROTARY} | {
    "BartForConditionalGeneration": {"max_position_embeddings": 16},
    "DistilBertForMaskedLM": {"max_position_embeddings": 16},
    "GPT2LMHeadModel": {"n_positions": 16},
    "GPTJForCausalLM": {"n_positions": 16},
    "GPTNeoXForCausalLM": {"rotary_emb_base": 37, "rotary_pct": 0.5},
    "LlamaForCausalLM": {"rope_theta": 37.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "MixtralForCausalLM": {"rope_theta": 37.0, "num_local_experts": 11, "intermediate_size": 4},
    "WhisperForConditionalGeneration": {"max_target_positions": 16},
}
"""No default, so that a field which is lost changes the output. Experts 2 and 10 sort differently as text."""


def build(name, **changes):
    cls = getattr(transformers, name)
    settings = {key: each for key, each in architectures.SETTINGS[name].items() if key != "rope_parameters"}
    return cls(cls.config_class(**copy.deepcopy(settings | CHANGES.get(name, {}) | changes))).eval()


def with_output(model, inputs=None):
    """Constructors leave many weights at 0 or 1, and mixing those up would not show."""
    for each in model.parameters():
        each.data += torch.randn_like(each) / 5
    if inputs is None:
        inputs = architectures.inputs_for(model)
        inputs |= {"decoder_input_ids": architectures.IDS} if model.config.is_encoder_decoder else {}
    return {"model": model, "inputs": inputs, "output": parts.output_of(model, inputs)}


def edited():
    model = build("MistralForCausalLM", tie_word_embeddings=True).to(torch.bfloat16)
    model.model.layers[0].requires_grad_(False)
    model.model.layers[1].mlp.act_fn = parts.Square()
    model.model.layers[1].mlp.register_forward_hook(parts.doubled)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.generation_config.max_new_tokens, model.note = 3, "tuned"
    model.model.layers[1].train()
    return model


def swapped(name):
    model = build(name)
    model.classifier = nn.Sequential(nn.Linear(16, 5), nn.Tanh())
    return model


def rescaled():
    model = build("MistralForCausalLM")
    model.model.layers[0].self_attn.scaling = 3.0
    model.config.rope_theta = 5.0
    if architectures.IS_RELEASE_5:
        model.config.rope_parameters["rope_theta"] = 5.0
    return model


def naming_code():
    state = with_output(build("MistralForCausalLM"))
    state["model"].config._attn_implementation_internal = "someone/attention"
    state["model"].config.auto_map = {"AutoModel": "someone/model--modeling.Model"}
    return state


def adapted(name, task=None, **settings):
    return peft.get_peft_model(build(name), peft.LoraConfig(task_type=task, r=2, **settings)).eval()


def models():
    text, images = (
        {"input_ids": architectures.IDS},
        architectures.inputs_for(build("ViTForImageClassification")),
    )
    bert, vit = build("BertForMaskedLM").config, build("ViTForImageClassification").config
    return {name: with_output(build(name)) for name in architectures.SETTINGS} | {
        "untied": with_output(build("T5ForConditionalGeneration", tie_word_embeddings=False)),
        "edited": with_output(edited()),
        "swapped_and_fitting": with_output(swapped("DebertaV2ForSequenceClassification")),
        "swapped": with_output(swapped("ViTForImageClassification")),
        "rescaled": with_output(rescaled()),
        "naming_code": naming_code(),
        "holder": with_output(parts.Holder(copy.deepcopy(bert)).eval(), text),
        "tagger": with_output(parts.Tagger(copy.deepcopy(bert), 4).eval(), text),
        "pooled": with_output(parts.Pooled(vit, 0.5).eval(), images),
        "lora": with_output(adapted("GPT2LMHeadModel", "CAUSAL_LM", fan_in_fan_out=True)),
        "dora": with_output(adapted("MistralForCausalLM", "CAUSAL_LM", use_dora=True)),
        "lora_seq2seq": with_output(adapted("T5ForConditionalGeneration", "SEQ_2_SEQ_LM")),
        "lora_moved": with_output(
            adapted("ViTForImageClassification", target_modules=["query"], modules_to_save=["classifier"])
        ),
    }


def write_run(name, folder):
    """One step is stored. The output is that after the next."""
    start = with_output(build(name))
    state, inputs = parts.training(start["model"]), start["inputs"]
    parts.step(state, inputs)
    with recordable.Run(folder / "run") as run:
        run.save(1, state)
    parts.step(state, inputs)
    recordable.save({"inputs": inputs, "output": parts.output_of(state["model"], inputs)}, folder / "next")


def tokenizers():
    found = {
        "wordpiece": hugging_face.wordpiece(),
        "generic": transformers.PreTrainedTokenizerFast(
            tokenizer_object=hugging_face.bpe(), pad_token="<pad>"
        ),
        "bytes": transformers.ByT5Tokenizer(extra_ids=2),
        "marian": hugging_face.from_files("MarianTokenizer", "spm", "spm", "json"),
    }
    if not architectures.IS_RELEASE_5:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            Path("vocab.txt").write_text("\n".join(hugging_face.WORDS))
            found["slow_wordpiece"] = transformers.BertTokenizer("vocab.txt")
    for each in found.values():
        hugging_face.edit_tokenizer(each)
        each.add_tokens(["foxes"])
    return {name: {"tokenizer": each, "results": parts.use_tokenizer(each)} for name, each in found.items()}


def main():
    torch.manual_seed(0)
    version = ".".join(transformers.__version__.split(".")[:2])
    archive = Path(__file__).with_name(f"transformers-{version}.zip")
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as zipped:
        folder = Path(name)
        for case, state in (models() | tokenizers()).items():
            recordable.save(state, folder / case)
        write_run("ViTForImageClassification", folder / "training")
        write_run("MixtralForCausalLM", folder / "training_experts")
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            zipped.write(file, file.relative_to(folder))


if __name__ == "__main__":
    main()
