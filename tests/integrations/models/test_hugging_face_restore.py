"""What people do with `restore` and `resume` on transformers' models."""

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

import peft
import torch
import transformers

import recordable
from recordable import RestoreReport, Run
from tests.integrations.models.architectures import IDS, build
from tests.integrations.models.hugging_face import TEXTS, bpe, train, training, wordpiece
from tests.integrations.models.replay import Holder

pytestmark = pytest.mark.filterwarnings("error::UserWarning:recordable", "error::UserWarning:tests")

DECODERS = ["LlamaForCausalLM", "GPT2LMHeadModel"]


def logits(model):
    return model.eval()(IDS).logits.tolist()


@pytest.mark.parametrize("name", [*DECODERS, "BertForMaskedLM"])
def test_a_model_on_the_meta_device_gets_its_ties_and_its_rotary_tables(tmp_path, name):
    recordable.save(saved := build(name, tie_word_embeddings=True), tmp_path)
    with torch.device("meta"):
        live = type(saved)(saved.config)
    recordable.restore(live, tmp_path)
    assert live.get_output_embeddings().weight is live.get_input_embeddings().weight
    assert logits(live) == logits(saved)


def test_after_to_empty_the_warning_begins_with_what_is_wrong(tmp_path):
    recordable.save(saved := build("LlamaForCausalLM", tie_word_embeddings=True), tmp_path)
    with torch.device("meta"):
        live = type(saved)(saved.config)
    for table in live.to_empty(device="cpu").buffers():
        table.zero_()
    with pytest.warns(UserWarning, match="saved: lm_head/weight, model/rotary_emb/inv_freq"):
        recordable.restore(live, tmp_path)


def test_a_plain_model_is_renamed_into_a_lora_wrapper(tmp_path):
    recordable.save(saved := build("LlamaForCausalLM"), tmp_path)
    live = peft.get_peft_model(type(saved)(saved.config), peft.LoraConfig(target_modules=["q_proj"]))
    layer = "model/layers/*/self_attn/q_proj"
    rename = {"": "base_model/model", layer: f"base_model/model/{layer}/base_layer"}
    with pytest.warns(UserWarning, match="requires_grad"):
        report = recordable.restore(live, tmp_path, rename=rename, strict=False)
    assert report.missing and all("lora_" in path for path in report.missing) and not report.unexpected
    assert logits(live) == logits(saved)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("is_pretrained", [False, True])
def test_generating_and_exporting_give_the_next_resume_nothing_to_warn_of(tmp_path, name, is_pretrained):
    def start():
        load = transformers.AutoModelForCausalLM.from_pretrained
        state = training(load(tmp_path / "base") if is_pretrained else build(name))
        (run := Run(tmp_path / "run")).resume(state)
        return run, state

    build(name).save_pretrained(tmp_path / "base")
    run, state = start()
    assert run.report == RestoreReport()
    train(state)
    state["model"].generate(IDS, max_new_tokens=2)
    state["model"].save_pretrained(tmp_path / "export")
    run.save(3, state)
    assert logits(start()[1]["model"]) == logits(state["model"])


def test_a_tokenizer_that_a_module_holds_is_reported_for_its_vocabulary_but_not_for_its_last_call(tmp_path):
    saved, live = Holder(wordpiece()), Holder(wordpiece())
    saved.held(TEXTS, padding=True, truncation=True, max_length=4)
    recordable.save(saved, tmp_path)
    assert recordable.restore(live, tmp_path) == RestoreReport()
    live.held.backend_tokenizer.add_tokens(["cat"])
    with pytest.warns(UserWarning, match="held"):
        assert recordable.restore(live, tmp_path).different == ["held"]


def test_the_padding_of_a_bare_tokenizer_is_a_setting_and_is_reported(tmp_path):
    saved, live = Holder(bpe()), Holder(bpe())
    saved.held.enable_padding()
    recordable.save(saved, tmp_path)
    with pytest.warns(UserWarning, match="held"):
        assert recordable.restore(live, tmp_path).different == ["held"]


@pytest.mark.parametrize("attributes", [False, True])
def test_a_tokenizer_that_is_filled_has_nothing_to_report(tmp_path, attributes):
    saved, live = ({"tokenizer": wordpiece(), "model": Holder(wordpiece())} for _ in range(2))
    saved["tokenizer"].add_tokens(["cat"])
    recordable.save(saved, tmp_path)
    assert recordable.restore(live, tmp_path, attributes=attributes) == RestoreReport()
    assert live["tokenizer"].tokenize("cat") == ["cat"]
