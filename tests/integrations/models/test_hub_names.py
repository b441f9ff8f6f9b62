"""`restore` from the flat dict of tensors that a Hugging Face folder holds."""

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

import peft
import torch
from safetensors.torch import load_file

import recordable
from recordable import MismatchError, RestoreReport
from tests.integrations.models.architectures import IS_RELEASE_5, build, forward
from tests.integrations.models.hugging_face import lora, perturb, train, training

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


def hub_weights(model, folder, **keywords):
    perturb(model)
    model.save_pretrained(folder / "hub", **keywords)
    (file,) = (folder / "hub").glob("*.safetensors")
    return load_file(file)


def restored(live, weights, folder, **keywords):
    recordable.save(weights, folder / "converted")
    return recordable.restore(live, folder / "converted", **keywords)


def assert_same_output(live, saved):
    torch.testing.assert_close(forward(live.eval())[0], forward(saved.eval())[0], atol=0, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "GPT2LMHeadModel",
        "GPTNeoXForCausalLM",
        "MixtralForCausalLM",
        "T5ForConditionalGeneration",
        "ViTForImageClassification",
        "Wav2Vec2ForCTC",
    ],
)
def test_what_save_pretrained_wrote_fills_the_live_model(name, tmp_path):
    weights = hub_weights(saved := build(name), tmp_path)
    live = build(name)
    assert restored(live, weights, tmp_path) == RestoreReport()
    assert_same_output(live, saved)


def test_legacy_names_and_buffers_fit_and_so_does_a_missing_prefix(tmp_path):
    weights = hub_weights(saved := build("BertForMaskedLM"), tmp_path)
    weights = {
        name.removeprefix("bert.")
        .replace("Norm.weight", "Norm.gamma")
        .replace("Norm.bias", "Norm.beta"): each
        for name, each in weights.items()
    }
    weights["embeddings.position_ids"] = torch.arange(32)
    live = build("BertForMaskedLM")
    assert restored(live, weights, tmp_path) == RestoreReport()
    assert_same_output(live, saved)


def test_a_base_model_takes_its_part_and_the_head_is_accounted_for(tmp_path):
    weights = hub_weights(saved := build("ViTForImageClassification"), tmp_path)
    live = build("ViTForImageClassification").vit
    with pytest.raises(MismatchError, match="classifier/weight: stored, but not in the target"):
        restored(live, weights, tmp_path)
    assert restored(live, weights, tmp_path, strict=False).unexpected == [
        "classifier/bias",
        "classifier/weight",
    ]
    torch.testing.assert_close(live.state_dict(), saved.vit.state_dict())


def test_a_model_inside_a_module_is_converted_too(tmp_path):
    weights = hub_weights(saved := build("MixtralForCausalLM"), tmp_path)
    live = torch.nn.ModuleDict({"policy": build("MixtralForCausalLM")})
    assert restored(live, weights, tmp_path, rename={"": "policy"}) == RestoreReport()
    assert_same_output(live["policy"], saved)


@pytest.mark.parametrize("lost", ["experts.1.w1", "experts.3.", "q_proj"])
def test_a_missing_weight_is_a_mismatch(lost, tmp_path):
    weights = hub_weights(build("MixtralForCausalLM"), tmp_path)
    with pytest.raises(MismatchError):
        restored(build("MixtralForCausalLM"), {k: v for k, v in weights.items() if lost not in k}, tmp_path)


@pytest.mark.skipif(not IS_RELEASE_5, reason="release 4 has the hub's names")
def test_an_optimizer_without_names_goes_by_position_and_says_so(tmp_path):
    state = training(build("MixtralForCausalLM"))
    train(state, steps=1)
    stored = {"model": hub_weights(state["model"], tmp_path), "optimizer": state["optimizer"].state_dict()}
    live = training(build("MixtralForCausalLM"))
    del live["scheduler"]
    with pytest.warns(UserWarning, match="restored by position"):
        assert restored(live, stored, tmp_path) == RestoreReport()
    torch.testing.assert_close(live["optimizer"].state_dict()["state"], stored["optimizer"]["state"])


def test_a_tie_is_checked_in_a_module_that_loads_in_its_own_way(tmp_path):
    weights = build("MambaForCausalLM").state_dict()
    weights["lm_head.weight"] = weights["lm_head.weight"] + 1
    with pytest.raises(MismatchError, match="tied to another"):
        restored(build("MambaForCausalLM"), weights, tmp_path)


def test_a_separate_head_as_in_flan_t5_is_refused_until_the_target_has_one_too(tmp_path):
    def untie(model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        return model

    saved, live = untie(build("T5ForConditionalGeneration")), build("T5ForConditionalGeneration")
    weights = hub_weights(saved, tmp_path)
    with pytest.raises(MismatchError, match="tied to another"):
        restored(live, weights, tmp_path)
    assert restored(untie(live), weights, tmp_path) == RestoreReport()
    assert_same_output(live, saved)


def test_a_module_may_choose_among_the_stored_values_of_tied_weights(tmp_path):
    class Tied(torch.nn.Sequential):
        def load_state_dict(self, weights):
            return super().load_state_dict(weights | {"1.weight": weights["0.weight"]})

    live = Tied(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weights = {name: torch.rand_like(each) for name, each in live.state_dict().items()}
    live[1].weight = live[0].weight
    with pytest.warns(UserWarning, match="not as they were saved"):
        assert restored(live, weights, tmp_path).different == ["1/weight"]
    assert torch.equal(live[1].weight, weights["0.weight"])


@pytest.mark.parametrize("has_own_weights", [False, True])
def test_an_optimizer_keyed_by_name_ignores_a_model_that_it_does_not_train(has_own_weights, tmp_path):
    model, average = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    state = {name: {"momentum_buffer": torch.rand_like(each)} for name, each in model.named_parameters()}
    groups = [optimizer.state_dict()["param_groups"][0] | {"params": list(state)}]
    modules = {"average": average} | ({"holder": torch.nn.Sequential(model)} if has_own_weights else {})
    stored = {name: each.state_dict() for name, each in modules.items()}
    stored["optimizer"] = {"state": state, "param_groups": groups}
    assert restored(modules | {"optimizer": optimizer}, stored, tmp_path) == RestoreReport()
    torch.testing.assert_close(
        {name: optimizer.state[each] for name, each in model.named_parameters()}, state
    )


def test_tied_weights_that_are_stored_once_fill_any_module(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4, bias=False))
        model[1].weight = model[0].weight
        return model

    weights = {"1.weight": torch.rand(4, 2)}
    live = tied()
    assert restored(live, weights, tmp_path) == RestoreReport()
    assert live[0].weight is live[1].weight and torch.equal(live[0].weight, weights["1.weight"])
    live[1].weight = torch.nn.Parameter(torch.zeros(4, 2))
    with pytest.raises(MismatchError, match="0/weight: missing"):
        restored(live, weights, tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "LlamaForCausalLM", "use_dora": True},
        {"name": "DebertaV2ForSequenceClassification", "task": "SEQ_CLS"},
        {"name": "LlamaForCausalLM", "config": peft.IA3Config},
        {"name": "GPT2LMHeadModel", "config": peft.PromptTuningConfig, "num_virtual_tokens": 2},
    ],
    ids=["dora", "with_head", "ia3", "prompt"],
)
def test_an_adapters_file_fills_the_adapter_and_leaves_the_base(settings, tmp_path):
    def make():
        torch.manual_seed(0)
        return lora(**settings)

    weights = hub_weights(saved := make(), tmp_path, save_embedding_layers=False)
    live = make()
    assert restored(live, weights, tmp_path) == RestoreReport()
    assert_same_output(live, saved)
    if len(weights) > 1:
        weights.popitem()
        with pytest.raises(MismatchError, match="missing from the checkpoint"):
            restored(make(), weights, tmp_path)
