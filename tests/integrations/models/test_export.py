"""`export` to a folder writes what `save_pretrained` does, and `from_pretrained` gives the model back."""

import json
import warnings
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import recordable
from recordable import export
from recordable.tools.export import folder, hollow
from tests.cli.commands import cli, files_in, flip_a_bit

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from stores import locate  # noqa: E402
from tests.integrations.models import architectures, hugging_face  # noqa: E402
from tests.integrations.models.architectures import IDS, IS_RELEASE_5, SETTINGS, build, forward  # noqa: E402
from tests.integrations.models.hugging_face import TEXTS, lora, perturb, wordpiece  # noqa: E402

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def exported(state, **keywords):
    recordable.save(state, "exp", replace=True)
    export("exp", "out", replace=True, **keywords)
    return "out"


def weights_in(name):
    return {
        file.path.removeprefix(locate(name).path): safetensors.torch.load_file(file.path)
        for file in files_in(locate(name), ".safetensors")
    }


def json_in(path):
    with open(path) as file:
        return json.load(file)


def assert_reopens(model, name="out"):
    reopened, report = type(model).from_pretrained(name, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(forward(reopened)[0], forward(model.eval())[0])
    return reopened


def llava():
    vision = SETTINGS["ViTForImageClassification"] | {"model_type": "clip_vision_model"}
    text = SETTINGS["MistralForCausalLM"] | {"model_type": "llama"}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    return transformers.LlavaForConditionalGeneration(config)


def llava_or(name):
    return llava() if name == "Llava" else architectures.checkpointing(name)


@pytest.mark.parametrize("name", [*SETTINGS, "Llava"])
def test_the_folder_is_the_one_that_save_pretrained_writes(name):
    architectures.used(model := llava_or(name).eval())
    with warnings.catch_warnings(action="error", category=UserWarning):
        exported(model)
    assert_reopens(model)
    model.save_pretrained("stock")
    assert_same(weights_in("out"), weights_in("stock"))
    for file in files_in(locate("stock"), ".json"):
        assert json_in(f"out/{file.name}") == json_in(file.path)


def test_shards_are_cast_and_fused_keys_are_read_one_family_at_a_time(monkeypatch):
    monkeypatch.setattr(folder, "LARGEST_SHARD", 5000)
    reads, read = [], hollow.Hollow.read
    monkeypatch.setattr(hollow.Hollow, "read", lambda self, each: reads.append(each.ndim) or read(self, each))
    exported(model := build(MIXTRAL), dtype=torch.bfloat16)
    assert len(weights_in("out")) > 2
    assert [ndim for ndim in reads if ndim > 1] == [3] * 4 * IS_RELEASE_5  # Two fused keys in each layer.
    reopened = transformers.AutoModelForCausalLM.from_pretrained("out", dtype="auto")
    assert_same(reopened.state_dict(), model.bfloat16().state_dict())


def test_damage_in_a_fused_key_is_found():
    recordable.save(build(MIXTRAL), "exp")
    flip_a_bit(files_in(locate("exp"), ".safetensors")[0])
    with pytest.raises(recordable.CorruptError):
        export("exp", "out")
    assert not locate("out").local_path.exists()


def test_names_from_a_key_mapping_are_not_written_back():
    (model := build("MistralForCausalLM")).save_pretrained("odd")
    state = {name.replace("mlp", "ffn"): each for name, each in model.state_dict().items()}
    safetensors.torch.save_file(state, "odd/model.safetensors", {"format": "pt"})
    exported(type(model).from_pretrained("odd", key_mapping={"ffn": "mlp"}))
    assert_reopens(model)


def test_a_runs_latest_step_goes_from_bucket_to_bucket_with_its_tokenizer(memory_place):
    model, tokenizer = build("BertForMaskedLM"), wordpiece()
    hugging_face.edit_tokenizer(tokenizer)
    state = {
        "optimizer": torch.optim.AdamW(model.parameters()),
        "model": torch.compile(model, backend="eager"),
    }
    with recordable.Run(memory_place.url) as run:
        for step in 1, 2:
            perturb(model)
            run.save(
                step,
                state | {"collator": transformers.DataCollatorWithPadding(tokenizer), "words": tokenizer},
            )
    before = torch.get_rng_state()
    cli("export", memory_place.url, f"{memory_place.url}/final/")
    assert torch.equal(torch.get_rng_state(), before)
    for file in files_in(memory_place.location / "final"):
        locate("out").local_path.mkdir(exist_ok=True)
        (locate("out") / file.name).local_path.write_bytes(file.read_bytes(file.store.stat(file.path).size))
    assert_reopens(model)
    reopened = transformers.AutoTokenizer.from_pretrained("out")
    assert reopened(TEXTS, padding=True).input_ids == tokenizer(TEXTS, padding=True).input_ids
    assert reopened.chat_template == tokenizer.chat_template


def test_a_step_of_the_trainer_mixin_is_exported(tmp_path, monkeypatch):
    from tests.integrations.trainer import parts

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    (trainer := parts.build(tmp_path / "run", max_steps=2, bf16=True)).train()
    with warnings.catch_warnings(action="error", category=UserWarning):
        export("run", "out")
    reopened = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert_same(reopened.state_dict(), trainer.model.state_dict())
    assert transformers.AutoTokenizer.from_pretrained("out").get_vocab() == parts.tokenizer().get_vocab()


def test_a_processor_is_exported_with_its_parts():
    pytest.importorskip("PIL")
    processor = transformers.CLIPProcessor(hugging_face.image_processor(), wordpiece())
    exported({"model": build("CLIPModel"), "tokenizer": processor.tokenizer, "processor": processor})
    inputs = {"images": hugging_face.PICTURE, "text": TEXTS, "padding": True, "return_tensors": "pt"}
    assert_same(dict(transformers.AutoProcessor.from_pretrained("out")(**inputs)), dict(processor(**inputs)))


def test_each_model_gets_the_tokenizer_beside_it_and_no_guess():
    state = {
        "teacher": {"model": build(LLAMA), "tokenizer": transformers.ByT5Tokenizer()},
        "student": {"model": build(LLAMA), "tokenizer": wordpiece()},
    }
    recordable.save(state, "exp")
    with pytest.raises(recordable.MismatchError, match="teacher/model, student/model"):
        export("exp", "out/")
    exported(state, at="student")
    exported(state, at="teacher.model")
    assert json_in("out/tokenizer_config.json")["tokenizer_class"] == "ByT5Tokenizer"
    assert not files_in(locate("out"), "tokenizer.json")
    with pytest.warns(UserWarning, match="None of first, second"):
        exported({"model": build(LLAMA), "first": wordpiece(), "second": wordpiece()})


def test_a_tokenizer_keeps_the_settings_that_it_got_after_its_constructor():
    tokenizer, text = wordpiece(), "a [SEP] ."
    tokenizer.split_special_tokens = tokenizer.clean_up_tokenization_spaces = True
    tokenizer.model_input_names = ["input_ids"]
    reopened = transformers.AutoTokenizer.from_pretrained(exported([build(LLAMA), tokenizer]))
    assert reopened(text) == tokenizer(text)
    assert reopened.clean_up_tokenization_spaces


def test_a_tokenizer_and_a_feature_extractor_do_not_replace_each_other():
    model, tokenizer = build(LLAMA), wordpiece()
    exported([model, tokenizer])
    exported([model, transformers.Wav2Vec2FeatureExtractor(sampling_rate=8)])
    assert transformers.AutoTokenizer.from_pretrained("out")(TEXTS) == tokenizer(TEXTS)
    exported([model, tokenizer])
    assert json_in("out/preprocessor_config.json")["sampling_rate"] == 8


def test_a_tokenizer_follows_no_stored_path(tmp_path):
    pytest.importorskip("sentencepiece")
    tokenizer = hugging_face.from_files("BertGenerationTokenizer", "spm")
    (tmp_path / "other").write_text("another file by now")
    tokenizer.vocab_file = str(tmp_path / "other")
    exported({"model": build(LLAMA), "tokenizer": tokenizer})
    assert type(tokenizer).from_pretrained("out")(TEXTS) == tokenizer(TEXTS)
    tokenizer.chat_template = {"../../outside": ""}
    with pytest.raises(recordable.UntrustedError, match="outside"):
        exported({"model": build(LLAMA), "tokenizer": tokenizer})


EDITS = {
    "lm_head is Sequential": lambda model: setattr(model, "lm_head", nn.Sequential(nn.Linear(16, 48))),
    r"lm_head.weight is of shape \[3, 16\]": lambda model: setattr(model, "lm_head", nn.Linear(16, 3, False)),
    "model.layers.1 is absent": lambda model: model.model.layers.pop(1),
    "act_fn is ReLU": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "scale is of shape": lambda model: model.register_buffer("scale", torch.ones(1)),
    "variance_epsilon is 1e-06, where it would be 0.5": lambda model: setattr(
        model.config, "rms_norm_eps", 0.5
    ),
    "inv_freq": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_model_that_its_config_does_not_build_is_refused(message):
    EDITS[message](model := build("MistralForCausalLM"))
    with pytest.raises(recordable.MismatchError, match=message):
        exported(model)
    assert not locate("out").local_path.exists()
    export("exp", "model.safetensors")
    assert_same(safetensors.torch.load_file("model.safetensors"), model.state_dict())


def test_a_layer_with_other_settings_is_refused():
    model = build("ResNetForImageClassification")
    model.resnet.embedder.embedder.convolution.stride = (1, 1)
    with pytest.raises(recordable.MismatchError, match=r"stride is \[1, 1\], where it would be \[2, 2\]"):
        exported(model)


def test_the_usual_edits_of_fine_tuning_are_no_obstacle():
    model = build(LLAMA, pad_token_id=None)
    model.resize_token_embeddings(56, mean_resizing=False)
    model.config.pad_token_id, model.config.use_cache = 2, False
    model.generation_config.temperature = 0.5
    model.model.layers[0].self_attn.attention_dropout = 0.2
    exported(model)
    assert assert_reopens(model).generation_config.temperature == pytest.approx(0.5)


def test_ties_that_the_config_does_not_know_of_are_kept_or_refused():
    model = build("MistralForCausalLM")
    model.lm_head.weight = model.model.embed_tokens.weight
    exported(model)
    assert_reopens(model)
    model = build(LLAMA)
    model.lm_head = nn.Linear(16, 48, bias=False)
    if IS_RELEASE_5:
        exported(model)
        assert_reopens(model)
    else:
        with pytest.raises(recordable.MismatchError, match="the config ties it"):
            exported(model)


def test_a_head_of_its_own_leaves_the_other_ties_as_they_are():
    """As in FLAN-T5."""
    model = build("T5ForConditionalGeneration", tie_word_embeddings=False)
    model.lm_head = nn.Linear(16, 48, bias=False)
    exported(model)
    assert_reopens(model).save_pretrained("stock")
    assert_same(weights_in("out"), weights_in("stock"))


def test_a_hook_is_not_dropped_in_silence():
    (model := build(LLAMA)).model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hooks or the patched `forward` of model.norm"):
        exported(model)


def test_an_inner_model_is_exported_only_when_it_is_named():
    outer = nn.ModuleDict({"body": build("BertForMaskedLM"), "head": nn.Linear(48, 2)})
    recordable.save(outer, "exp")
    assert "--at: body." in cli("export", "exp", "out/", code=2).err
    assert "add_pooling_layer=False" in cli("export", "exp", "out/", "--at", "body/bert").err
    reopened = transformers.AutoModel.from_pretrained("out", add_pooling_layer=False)
    assert_same(reopened.state_dict(), outer.body.bert.state_dict())


def with_added_adapter():
    (model := build(LLAMA)).add_adapter(peft.LoraConfig())
    return model


ADAPTERS = {
    "lora": partial(lora, LLAMA, use_dora=True),
    "head": partial(lora, "DebertaV2ForSequenceClassification", task="SEQ_CLS"),
    "bias": partial(lora, bias="all", fan_in_fan_out=True, task=None),
    "prompt": partial(lora, LLAMA, peft.PromptEncoderConfig, num_virtual_tokens=2),
    "two": hugging_face.two_adapters,
    "added": with_added_adapter,
    "merged": lambda: lora(LLAMA).merge_and_unload(),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_model_gives_the_weights_that_save_pretrained_does(kind):
    perturb(model := ADAPTERS[kind]().eval())
    exported({"model": model})
    model.save_pretrained("stock")
    assert_same(weights_in("out"), weights_in("stock"))


def test_an_adapter_finds_its_base_and_brings_resized_embeddings():
    build("MistralForCausalLM").save_pretrained("base")

    def resized():
        (base := transformers.AutoModelForCausalLM.from_pretrained("base")).resize_token_embeddings(
            50, None, False
        )
        return base

    perturb(model := peft.get_peft_model(resized(), peft.LoraConfig(task_type="CAUSAL_LM")))
    exported(model)
    assert json_in("out/adapter_config.json")["base_model_name_or_path"] == "base"
    assert_same(peft.PeftModel.from_pretrained(resized(), "out")(IDS).logits, model.eval()(IDS).logits)


def test_a_backbone_given_by_name_is_refused_except_below_an_adapter():
    (model := build(LLAMA)).config.update({"backbone": "some/name", "backbone_config": None})
    with pytest.raises(recordable.UnsupportedError, match=r"names a backbone.*save_pretrained"):
        exported(model)
    assert not locate("out").local_path.exists()
    exported(model := peft.get_peft_model(model, peft.LoraConfig()))
    model.save_pretrained("stock")
    assert_same(weights_in("out"), weights_in("stock"))


def test_an_adapter_does_not_hide_changes_to_its_base():
    base = (model := lora(LLAMA)).get_base_model()
    base.model.layers[0].mlp.act_fn = nn.ReLU()
    with pytest.warns(UserWarning, match="act_fn is ReLU"):
        exported(model)
    base.model.norm.requires_grad_(True)
    with pytest.raises(recordable.MismatchError, match=r"norm\.weight"):
        exported(model)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda layer: layer.set_scale("default", 0.5), "another scale"),
        (lambda layer: layer.enable_adapters(False), "adapters are disabled"),
    ],
)
def test_a_switch_that_an_adapters_files_cannot_hold_is_named(edit, message):
    model = peft.get_peft_model(build(LLAMA), peft.LoraConfig(r=2))
    with warnings.catch_warnings(action="error", category=UserWarning):
        exported(model)
    edit(next(each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)))
    with pytest.warns(UserWarning, match=message):
        exported(model)


def test_weights_of_several_dtypes_are_named():
    (model := build(LLAMA).bfloat16()).model.norm.float()
    with pytest.warns(UserWarning, match="bfloat16 and float32"):
        exported(model)


@pytest.mark.skipif(not IS_RELEASE_5, reason="release 4 reads all of tokenizer.json")
def test_a_normalizer_that_would_not_come_back_is_named():
    import tokenizers

    tokenizer = transformers.BertTokenizer(
        vocab={"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[PAD]": 3, "[MASK]": 4}
    )
    with warnings.catch_warnings(action="error", category=UserWarning):
        exported({"model": build(LLAMA), "tokenizer": tokenizer})
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("b", "a")
    with pytest.warns(UserWarning, match="another normalizer"):
        exported({"model": build(LLAMA), "tokenizer": tokenizer})
    assert (
        transformers.PreTrainedTokenizerFast.from_pretrained(
            "out"
        ).backend_tokenizer.normalizer.normalize_str("b")
        == "a"
    )
