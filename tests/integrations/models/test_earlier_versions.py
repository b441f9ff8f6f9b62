"""What release 1.0 saved under earlier versions of transformers and peft, read under the installed ones."""

import hashlib
import socket
import warnings
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("transformers", minversion="5.1")
pytest.importorskip("peft")

import huggingface_hub
import torch
import transformers

import recordable
from recordable import MismatchError, RebuildError, Run
from recordable.engine import upgrades
from recordable.format.manifest import Package
from recordable.integrations.transformers.offline import offline
from recordable.integrations.transformers.upgrade import models
from tests.integrations.models import architectures, hugging_face
from tests.integrations.models.earlier import parts, write

FOLDER = Path(__file__).with_name("earlier")
DIGESTS = {
    "4.57": "cc9145ed4694662c782d324782a42f9e427fdc72ef730e145522b7485c295a1e",
    "5.0": "4ee787bd2f9821323bd28c54f7b2418fe57780c82f9cbdf557f1d62446227976",
}
ARCHITECTURES = sorted(
    {name.partition("/")[0] for name in zipfile.ZipFile(FOLDER / "transformers-4.57.zip").namelist()}
    & architectures.SETTINGS.keys()
)

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:tests", "ignore:This was saved with", "ignore:.*the attention implementation sdpa"
)


@pytest.fixture(scope="module", params=DIGESTS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier") / request.param
    zipfile.ZipFile(FOLDER / f"transformers-{request.param}.zip").extractall(folder)
    return folder


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    contacted = []

    def refuse(*arguments, **_):
        contacted.append(arguments)
        raise OSError("This test is offline.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not contacted


def assert_gives_the_saved_output(model, state, tolerance=1e-4):
    output = parts.output_of(model, state["inputs"])
    torch.testing.assert_close(output, state["output"], atol=tolerance, rtol=tolerance)


def new_like(model):
    return type(model)(type(model.config).from_dict(model.config.to_dict())).eval()


def test_the_archives_are_never_written_again():
    found = {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in FOLDER.glob("*.zip")}
    assert found == {f"transformers-{version}.zip": digest for version, digest in DIGESTS.items()}
    assert len(ARCHITECTURES) >= 20


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_loads_and_restores_with_its_saved_output(saved, name):
    state = recordable.load(saved / name)
    assert_gives_the_saved_output(model := state["model"], state)
    assert not any(each.is_meta for each in (*model.parameters(), *model.buffers()))

    if (saved.name, name) == ("5.0", "MambaForCausalLM"):  # That version forgot to tie its head.
        with pytest.raises(MismatchError, match="tied to another"):
            recordable.restore(new_like(model), saved / name, at="model")
        return
    with warnings.catch_warnings(action="ignore"):
        report = recordable.restore(live := new_like(model), saved / name, at="model")
    assert_gives_the_saved_output(live, state)
    assert not [path for path in report.different if "config/" not in path and "_no_reinit" not in path]


@pytest.mark.parametrize("name", ["untied", "holder", "tagger", "pooled", "lora", "dora", "lora_seq2seq"])
def test_so_do_adapters_subclasses_and_modules_that_hold_a_model(saved, name):
    state = recordable.load(saved / name)
    assert_gives_the_saved_output(state["model"], state)
    assert_gives_the_saved_output(recordable.loads(recordable.dumps(state["model"])), state)


def test_a_holder_still_shares_a_layer_with_its_model_and_restores(saved):
    state = recordable.load(saved / "holder")
    model = state["model"]
    assert model.words is model.encoder.embeddings.word_embeddings and model.encoder.pooler is None
    report = recordable.restore(
        live := parts.Holder(model.encoder.config).eval(), saved / "holder", at="model"
    )
    assert_gives_the_saved_output(live, state)
    assert report == recordable.RestoreReport()


def test_an_adapter_follows_its_layer_to_a_new_name(saved):
    with pytest.warns(UserWarning, match="target_modules"):
        state = recordable.load(saved / "lora_moved")
    assert_gives_the_saved_output(model := state["model"], state)
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    assert len(trained) == 6 and all("lora_" in name or "modules_to_save" in name for name in trained)

    live = hugging_face.lora(
        "ViTForImageClassification", task=None, r=2, target_modules=["q_proj"], modules_to_save=["classifier"]
    )
    with warnings.catch_warnings(action="ignore"):
        recordable.restore(live, saved / "lora_moved", at="model")
    assert_gives_the_saved_output(live.eval(), state)
    assert_gives_the_saved_output(model.merge_and_unload(), state)


def test_a_rebuilt_model_keeps_dtype_mode_frozen_layers_ties_and_edits(saved):
    numbers = torch.get_rng_state()
    state = recordable.load(saved / "edited")
    assert torch.equal(numbers, torch.get_rng_state()) and torch.get_default_dtype() is torch.float32
    model, (first, second) = state["model"], state["model"].model.layers
    assert_gives_the_saved_output(model, state, tolerance=0.02)
    assert {each.dtype for each in (*model.parameters(), *model.buffers())} == {torch.bfloat16}
    assert not any(each.training for each in (model, *first.modules()))
    assert all(each.training for each in second.modules())
    assert [{each.requires_grad for each in layer.parameters()} for layer in (first, second)] == [
        {False},
        {True},
    ]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert second.gradient_checkpointing and model.note == "tuned"
    assert model.eval().generate(architectures.IDS, eos_token_id=None).shape == (2, 9)


def test_a_rebuilt_model_generates_and_exports_like_any_other(saved, tmp_path):
    state = recordable.load(saved / "MixtralForCausalLM")
    model = state["model"]
    assert model.generate(architectures.IDS, eos_token_id=None).shape == (2, 26)
    assert len(model(architectures.IDS, output_hidden_states=True).hidden_states) == 3
    model.save_pretrained(tmp_path)
    assert_gives_the_saved_output(type(model).from_pretrained(tmp_path), state)


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "Gemma3ForCausalLM"])
def test_all_of_a_rebuilt_model_goes_to_the_chosen_device(saved, name):
    model = recordable.load(saved / name, at="model", device="meta")
    assert all(each.is_meta for each in (*model.parameters(), *model.buffers()))


def test_a_model_that_still_fits_keeps_its_swapped_head(saved):
    state = recordable.load(saved / "swapped_and_fitting")
    assert isinstance(state["model"].classifier, torch.nn.Sequential)
    assert_gives_the_saved_output(state["model"], state)


def test_one_that_has_to_be_rebuilt_is_refused_but_its_body_loads(saved):
    with pytest.raises(
        RebuildError, match=r"(?s)Left over: classifier.0.bias.*initialized: classifier.weight"
    ):
        recordable.load(saved / "swapped")
    assert isinstance(recordable.load(saved / "swapped", at="model/vit"), transformers.ViTModel)


def test_a_layer_loads_without_its_model_unless_it_is_gone(saved):
    whole = recordable.load(folder := saved / "ViTForImageClassification", at="model").vit.layers[1]
    layer = recordable.load(folder, at="model/vit/encoder/layer/1")
    torch.testing.assert_close(layer.state_dict(), whole.state_dict())
    with pytest.raises(RebuildError, match="no longer a layer"):
        recordable.load(folder, at="model/vit/encoder")


def test_settings_that_the_config_does_not_give_are_named(saved):
    with pytest.warns(UserWarning, match=r"layers.0.self_attn.scaling, model.rotary_emb.inv_freq"):
        recordable.load(saved / "rescaled")
    live = architectures.build("MistralForCausalLM")
    with pytest.warns(UserWarning, match="not as they were saved"):
        report = recordable.restore(live, saved / "rescaled", at="model")
    assert {"config/rope_parameters", "model/layers/0/self_attn/scaling"} <= set(report.different)


def test_code_that_a_config_names_is_not_fetched(saved):
    with pytest.warns(UserWarning, match="attention implementation someone/attention"):
        state = recordable.load(saved / "naming_code")
    assert_gives_the_saved_output(state["model"], state)


def test_a_loaded_optimizer_goes_on_training_the_rebuilt_model(saved):
    state, following = recordable.load(saved / "training/run"), recordable.load(saved / "training/next")
    assert state["config"] is state["model"].config
    parts.step(state, following["inputs"])
    assert_gives_the_saved_output(state["model"], following)


@pytest.mark.parametrize("keywords", [{}, {"attributes": True}, {"exclude": ["model/*/layernorm/eps"]}])
def test_a_resumed_optimizer_follows_the_renamed_weights_with_no_warning(saved, keywords):
    state = parts.training(architectures.build("ViTForImageClassification").eval())
    with Run(saved / "training/run") as run:
        run.resume(state, **keywords)
    following = recordable.load(saved / "training/next")
    parts.step(state, following["inputs"])
    assert_gives_the_saved_output(state["model"], following)
    assert state["config"] is state["model"].config


def test_what_a_later_peft_or_trainer_sets_in_another_way_is_not_reported(saved):
    live = write.adapted("GPT2LMHeadModel", "CAUSAL_LM", fan_in_fan_out=True)
    live.config.use_cache = False
    live.generation_config.eos_token_id = [live.generation_config.eos_token_id]
    assert recordable.restore(live, saved / "lora", at="model") == recordable.RestoreReport()

    live.generation_config.eos_token_id.append(7)
    live.peft_config["default"].lora_alpha += 1
    with pytest.warns(UserWarning, match="not as they were saved"):
        assert len(recordable.restore(live, saved / "lora", at="model").different) == 2


@pytest.mark.parametrize("saved", ["4.57"], indirect=True)
def test_the_optimizer_state_of_fused_experts_is_never_dropped_in_silence(saved):
    folder = saved / "training_experts/run"
    with pytest.raises(RebuildError, match=r"experts.gate_up_proj, so an optimizer"):
        recordable.load(folder)
    model = recordable.load(folder, at="model")
    state = parts.training(new_like(model))
    with pytest.raises(MismatchError, match="optimizer/state"):
        recordable.restore(state, folder)

    report = recordable.restore(state, folder, strict=False)
    torch.testing.assert_close(state["model"].state_dict(), model.state_dict())
    fresh = [name for name, each in state["model"].named_parameters() if each not in state["optimizer"].state]
    assert len(fresh) == len(report.missing) == 4 and all(".experts." in name for name in fresh)
    assert len(report.unexpected) == 2 * 11 * 3


@pytest.mark.parametrize("name", ["wordpiece", "generic", "bytes", "slow_wordpiece", "marian"])
def test_a_tokenizer_gives_its_saved_results(saved, name, tmp_path):
    if (saved.name, name) in {("5.0", "slow_wordpiece"), ("4.57", "marian")}:
        pytest.skip("release 5 has no such tokenizer, or cannot read it")
    state = recordable.load(saved / name)
    results, expected = parts.use_tokenizer(tokenizer := state["tokenizer"]), state["results"]
    if (saved.name, name) == ("4.57", "bytes"):  # Release 4 decodes an added token with spaces around it.
        expected["text"][0] = expected["text"][0].replace(" foxes ", "foxes")
    assert results == expected
    if name != "marian":
        tokenizer.save_pretrained(tmp_path)
        exported = parts.use_tokenizer(type(tokenizer).from_pretrained(tmp_path))
        assert all(exported[key] == expected[key] for key in ("pair", "text", "chat", "special", "size"))


def test_a_live_tokenizer_takes_on_the_saved_one(saved):
    recordable.restore(live := hugging_face.wordpiece(), saved / "wordpiece", at="tokenizer")
    assert parts.use_tokenizer(live) == recordable.load(saved / "wordpiece", at="results")


@pytest.mark.parametrize("saved", ["4.57"], indirect=True)
@pytest.mark.filterwarnings("ignore:Recommended")
def test_a_slow_tokenizer_that_needs_its_files_is_refused_or_reported(saved):
    with pytest.raises(RebuildError, match="from_pretrained"):
        recordable.load(saved / "marian")
    state = {"tokenizer": hugging_face.from_files("MarianTokenizer", "spm", "spm", "json")}
    with pytest.warns(UserWarning, match="not as they were saved: tokenizer"):
        assert recordable.restore(state, saved / "marian", only=["tokenizer"]).different == ["tokenizer"]


def test_a_config_by_itself_gets_the_fields_of_the_installed_version(saved):
    config = recordable.load(saved / "LlamaForCausalLM", at="model/config")
    assert {key: config.rope_parameters[key] for key in ("rope_theta", "factor")} == {
        "rope_theta": 37,
        "factor": 2,
    }


@pytest.fixture
def upgraded(monkeypatch):
    """What this process saves counts as saved by an earlier version."""
    monkeypatch.setattr(upgrades, "installed", lambda package: Package(package, "99.0"))


def test_what_fits_a_later_version_keeps_every_edit(upgraded):
    state = {"model": hugging_face.edited_bert().eval(), "settings": parts.Settings(width=3)}
    loaded = recordable.loads(recordable.dumps(state))
    assert torch.equal(*(architectures.forward(each["model"])[0] for each in (loaded, state)))
    assert loaded["model"].bert.embeddings.dropout.p == 0.3
    assert (loaded["settings"].width, loaded["settings"].temperature) == (6, 1.0)


@pytest.mark.parametrize("attributes", [False, True])
def test_the_users_own_attributes_are_still_restored_or_reported(upgraded, tmp_path, attributes):
    def make(seen):
        model = parts.Tagger(architectures.build("BertForMaskedLM").config, 4)
        model._seen, model.bert.losses = seen, [seen]
        return model

    recordable.save(make(7), tmp_path / "model")
    with warnings.catch_warnings(action="ignore"):
        report = recordable.restore(live := make(0), tmp_path / "model", attributes=attributes)
    assert (live._seen, live.bert.losses) == ((7, [7]) if attributes else (0, [0]))
    assert set(report.different) == (set() if attributes else {"_seen", "bert/losses"})


def test_an_optimizer_without_its_model_warns_that_it_goes_by_position(request, tmp_path):
    def make():
        model = architectures.build("BertForMaskedLM")
        by_position, by_name = map(torch.optim.AdamW, (model.parameters(), model.named_parameters()))
        return {"model": model, "by_position": by_position, "by_name": by_name}

    recordable.save(make(), folder := tmp_path / "state")
    recordable.restore(make()["by_position"], folder, at="by_position")
    request.getfixturevalue("upgraded")
    recordable.restore(make(), folder)
    recordable.restore(make()["by_name"], folder, at="by_name")
    with pytest.warns(UserWarning, match="by position.*earlier version of transformers"):
        recordable.restore(make()["by_position"], folder, at="by_position")


def test_what_the_user_added_to_a_librarys_layer_is_loaded_and_can_be_restored(upgraded, tmp_path):
    model = architectures.build("MistralForCausalLM")
    attention = model.model.layers[0].self_attn
    del attention.scaling  # So it no longer fits.
    attention.calls = 3
    for layer in (attention, attention.q_proj):
        layer.register_buffer("mask", torch.tensor([1.0, 0.0]), persistent=False)
    recordable.save(model, tmp_path / "model")

    loaded = recordable.load(tmp_path / "model").model.layers[0].self_attn
    assert loaded.calls == 3 and loaded.mask.tolist() == loaded.q_proj.mask.tolist() == [1, 0]
    assert "mask" not in loaded.state_dict()
    with pytest.warns(UserWarning, match="self_attn/mask"):
        recordable.restore(new_like(model), tmp_path / "model")
    with warnings.catch_warnings(action="ignore"):
        recordable.restore(live := new_like(model), tmp_path / "model", attributes=True)
    assert live.model.layers[0].self_attn.calls == 3


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_attributes_that_the_library_has_dropped_do_no_harm(saved, name):
    if (saved.name, name) == ("5.0", "MambaForCausalLM"):
        pytest.skip("that version forgot to tie its head")
    state = recordable.load(saved / name)
    with warnings.catch_warnings(action="ignore"):
        recordable.restore(live := new_like(state["model"]), saved / name, at="model", attributes=True)
    assert_gives_the_saved_output(live, state)


def test_a_rebuild_names_a_borrowed_layer_and_settings_that_are_gone(upgraded):
    model = architectures.build("MistralForCausalLM")
    model.resize_token_embeddings(70, mean_resizing=False)
    attention = model.model.layers[0].self_attn
    del attention.scaling  # So it no longer fits.
    attention.dropout_prob, attention.position_embedding_type = 0.5, "none"
    model.model.norm = transformers.models.gemma.modeling_gemma.GemmaRMSNorm(model.config.hidden_size)
    names = r"model.layers.0.self_attn.dropout_prob, \S+position_embedding_type, model.norm\. If"
    with pytest.warns(UserWarning, match=f"were saved: {names}"):
        recordable.loads(recordable.dumps(model))


def test_a_tokenizer_fills_the_base_class_that_auto_tokenizer_may_give(upgraded, tmp_path):
    stored = hugging_face.wordpiece()
    stored.__class__ = transformers.DistilBertTokenizer
    stored.add_tokens(["foxes"])
    recordable.save(stored, tmp_path / "tokenizer")
    recordable.restore(live := hugging_face.wordpiece(), tmp_path / "tokenizer")
    assert live(parts.TEXTS)["input_ids"] == stored(parts.TEXTS)["input_ids"]


def test_a_backbone_that_a_config_names_is_not_looked_up(upgraded):
    config = architectures.build("ViTForImageClassification").config
    config.backbone, config.backbone_config = "someone/backbone", None
    with pytest.warns(UserWarning, match="would have to be looked up"):
        assert recordable.loads(recordable.dumps(config)).backbone == "someone/backbone"


def test_a_constructor_cannot_reach_the_hub():
    with offline(), pytest.raises(huggingface_hub.errors.OfflineModeIsEnabled):
        huggingface_hub.HfApi(endpoint="http://127.0.0.1:1").repo_exists("someone/backbone")


def test_under_the_saving_version_no_constructor_runs(monkeypatch):
    data = recordable.dumps(model := architectures.build("LlamaForCausalLM"))
    monkeypatch.delattr(models, "_upgrade")
    torch.testing.assert_close(recordable.loads(data).state_dict(), model.state_dict())
