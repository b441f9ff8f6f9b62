import ast
import importlib
import os
import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytest.importorskip("peft")

import peft
import safetensors.torch
import tokenizers
import torch
import transformers

import recordable
from recordable.integrations.transformers import private
from recordable.integrations.transformers.allowlist import REOPEN_THEIR_FILES
from recordable.trust.allowlist import is_allowlisted
from tests import processes
from tests.integrations.models import hugging_face
from tests.integrations.models.architectures import IDS, IS_RELEASE_5, build, checkpointing, forward, used
from tests.integrations.models.hugging_face import train, training, wordpiece
from tests.integrations.models.replay import digest, keys_of, outcome, replay

IN_THE_CLOUD = ("LlamaForCausalLM", "wordpiece", "config", "lora_training")

needs_release_5 = pytest.mark.skipif(not IS_RELEASE_5, reason="transformers 4 has no such feature")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, gcs_server):
    clouds = [(name, gcs_server.place()) for name in IN_THE_CLOUD]
    return replay(hugging_face, tmp_path_factory.mktemp("hugging_face"), clouds)


@pytest.mark.parametrize("way", ["load", "restore"])
@pytest.mark.parametrize(
    ("name", "form"), keys_of(hugging_face.CASES) + [(name, "gs") for name in IN_THE_CLOUD]
)
def test_it_computes_the_same_in_a_new_process_offline_and_without_pickle(outcomes, name, form, way):
    assert outcomes[name, form][way] == outcomes[name, form]["original"]


def files_of(folder):
    return {file.relative_to(folder): file.stat() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_lora_run_links_its_frozen_base_and_resumes_exactly(tmp_path):
    def new_state(seed):
        torch.manual_seed(seed)
        return training(peft.get_peft_model(build("LlamaForCausalLM", vocab_size=1 << 16), peft.LoraConfig()))

    state, run = new_state(0), recordable.Run(tmp_path)
    for step in (1, 2):
        train(state, 1)
        run.save(step, state)
    first, second = files_of(run.path(1)), files_of(run.path(2))
    linked = sum(
        file.st_size for name, file in second.items() if name in first and first[name].st_ino == file.st_ino
    )
    assert linked >= sum(each.nbytes for each in state["model"].parameters() if not each.requires_grad)

    expected = digest(train(state))
    assert recordable.Run(tmp_path).resume(resumed := new_state(1)) == 2
    assert digest(train(resumed)) == expected


def test_other_tools_read_the_weights_and_the_tokenizer(tmp_path):
    model, tokenizer = build("BertForMaskedLM", tie_word_embeddings=False), wordpiece()
    recordable.save({"model": model, "tokenizer": tokenizer}, tmp_path)
    weights = {}
    for file in tmp_path.glob("*/model/*/*.safetensors"):
        weights |= safetensors.torch.load_file(file)
    assert digest({name: weights[name] for name, _ in model.named_parameters()}) == digest(
        dict(model.named_parameters())
    )
    (file,) = tmp_path.rglob("tokenizer.json")
    assert tokenizers.Tokenizer.from_file(str(file)).encode("the fox").ids == tokenizer.encode("the fox")


def test_a_vocabulary_is_stored_once():
    assert recordable.dumps(wordpiece()).count(b'"quick"') == 1


def test_only_the_listed_tokenizers_read_the_second_vocabulary_once_they_are_built():
    def reads_it(method):
        names = {each.attr for each in ast.walk(method) if isinstance(each, ast.Attribute)}
        return getattr(method, "name", "") != "__init__" and names & private.SECOND_VOCABULARY

    sources = (file.read_text() for file in Path(transformers.__file__).parent.rglob("tokenization_*.py"))
    statements = [each for text in sources if "._vocab" in text for each in ast.parse(text).body]
    readers = {
        each.name for each in statements if isinstance(each, ast.ClassDef) and any(map(reads_it, each.body))
    }
    assert readers == (private.READ_THE_SECOND_VOCABULARY if IS_RELEASE_5 else set())


def test_the_listed_tokenizers_are_those_that_open_a_stored_path():
    def opens_one(method):
        return getattr(method, "name", "") == "__setstate__" and re.search(
            r"\.Load\(|load_spm", ast.unparse(method)
        )

    sources = (file.read_text() for file in Path(transformers.__file__).parent.rglob("tokenization_*.py"))
    classes = [each for text in sources for each in ast.parse(text).body if isinstance(each, ast.ClassDef)]
    openers = {each.name for each in classes if any(map(opens_one, each.body))}
    heirs = {each.name for each in classes if openers.intersection(map(ast.unparse, each.bases))}
    assert openers | heirs == set(REOPEN_THEIR_FILES)


def test_a_config_that_is_also_an_entry_stays_the_models_own():
    model = build("GPT2LMHeadModel")
    loaded = recordable.loads(recordable.dumps({"config": model.config, "model": model}))
    assert loaded["config"] is loaded["model"].config is loaded["model"].transformer.config


def test_saving_leaves_a_model_as_it_was():
    model = checkpointing("LlamaForCausalLM")
    used(model)
    before = (
        [set(vars(each)) for each in model.modules()],
        digest(forward(model, output_hidden_states=True).hidden_states),
    )
    recordable.dumps(model)
    after = (
        [set(vars(each)) for each in model.modules()],
        digest(forward(model, output_hidden_states=True).hidden_states),
    )
    assert after == before


def test_a_loaded_model_can_be_saved_again_and_switch_checkpointing_off():
    model = checkpointing("GPT2LMHeadModel")
    for _ in range(2):
        model = recordable.loads(recordable.dumps(model))
    model.gradient_checkpointing_disable()
    model.disable_input_require_grads()
    assert not model.requires_grad_(False).get_input_embeddings()(IDS).requires_grad


@needs_release_5
def test_checkpointing_with_offloaded_activations_comes_back():
    """The original cannot run without an accelerator, so plain checkpointing is the measure."""
    model = build("GPT2LMHeadModel")
    model.activation_checkpointing_enable(offload=True)
    loaded = recordable.loads(recordable.dumps(model))
    model.activation_checkpointing_enable()
    case = hugging_face.CASES["GPT2LMHeadModel"]
    assert outcome(case, loaded) == outcome(case, model)


def test_resized_embeddings_do_not_fit_a_model_of_the_old_size(tmp_path):
    model = build("GPT2LMHeadModel")
    model.resize_token_embeddings(50, mean_resizing=False)
    recordable.save(model, tmp_path)
    with pytest.raises(recordable.MismatchError, match=r"wte/weight: stored with shape \[50, 16\]"):
        recordable.restore(build("GPT2LMHeadModel"), tmp_path)


@needs_release_5
def test_a_config_whose_sizes_vary_by_layer_comes_back():
    config = transformers.LlamaConfig(num_hidden_layers=2, per_layer_config={1: {"intermediate_size": 8}})
    assert recordable.loads(recordable.dumps(config)).per_layer_config[1].intermediate_size == 8


def test_a_loaded_model_never_fetches_kernels():
    model = build("LlamaForCausalLM")
    model._use_kernels = True
    assert model.use_kernels
    assert not recordable.loads(recordable.dumps(model)).use_kernels


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: peft.get_peft_model(model, peft.LoraConfig())]
)
def test_offloaded_weights_fail_the_save(wrap):
    model = wrap(build("LlamaForCausalLM"))
    pytest.importorskip("accelerate").cpu_offload(model, "cpu")
    with pytest.raises(recordable.UnsupportedError, match="offloaded"):
        recordable.dumps(model)


@pytest.mark.parametrize(
    "name",
    [
        "transformers.models.auto.modeling_auto.AutoModel",
        "transformers.models.bert.modeling_bert.BertModel.from_pretrained",
        "transformers.models.rag.retrieval_rag.RagRetriever",
        "transformers.models.marian.tokenization_marian.MarianTokenizer",
        "transformers.dynamic_module_utils.get_class_from_dynamic_module",
        "transformers.pipelines.pipeline",
        "transformers.trainer.Trainer",
        "transformers_modules.someone.modeling.Model",
        "tokenizers.Tokenizer.from_pretrained",
        "peft.peft_model.PeftModel.from_pretrained",
        "peft.auto.AutoPeftModel",
        "timm.models._factory.create_model",
        "timm.models.resnet.resnet18",
        "torchvision.models.resnet.resnet18",
        "torchvision.models.resnet.ResNet18_Weights",
        "torchmetrics.image.fid.FrechetInceptionDistance",
    ],
)
def test_nothing_that_downloads_or_opens_a_file_is_allowlisted(name):
    assert not is_allowlisted(name)


def test_code_from_a_hub_needs_trust_even_when_it_is_imported(tmp_path, monkeypatch):
    """transformers puts such code in a cache folder on `sys.path`, where it could pass for the user's own."""
    (package := tmp_path / "modules" / "transformers_modules").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "remote.py").write_text("import torch\nclass Layer(torch.nn.Identity): pass\n")
    monkeypatch.syspath_prepend(package.parent)
    try:
        stream = recordable.dumps(importlib.import_module("transformers_modules.remote").Layer())
        with pytest.raises(recordable.UntrustedError, match="transformers_modules"):
            recordable.loads(stream)
        assert type(recordable.loads(stream, trusted=["transformers_modules"])).__name__ == "Layer"
    finally:
        for name in ("transformers_modules.remote", "transformers_modules"):
            sys.modules.pop(name, None)


def test_without_transformers_a_checkpoint_is_still_verified_and_the_error_says_what_to_install(tmp_path):
    state = {"model": build("GPT2LMHeadModel"), "tokenizer": wordpiece(), "step": 3}
    recordable.save(state, tmp_path)
    code = """
        import sys
        import recordable

        class Absent:
            def find_spec(name, path, target=None):
                if name in ("transformers", "tokenizers"):
                    raise ModuleNotFoundError(f"No module named {name!r}")

        sys.meta_path.insert(0, Absent)
        recordable.verify(sys.argv[1])
        recordable.inspect(sys.argv[1])
        assert recordable.load(sys.argv[1], at="step") == 3
        try:
            recordable.load(sys.argv[1], at="model")
        except recordable.RebuildError as error:
            print(error)
    """
    assert transformers.__version__ in processes.run_code(code, tmp_path)


def test_a_model_that_was_built_the_same_way_restores_with_an_empty_report(tmp_path):
    model = checkpointing("LlamaForCausalLM")
    used(model)
    recordable.save(model, tmp_path)
    report = recordable.restore(checkpointing("LlamaForCausalLM"), tmp_path)
    assert (report.missing, report.unexpected, report.different) == ([], [], [])


def test_a_trainer_is_refused_when_it_is_saved(tmp_path):
    trainer = transformers.Trainer(
        build("GPT2LMHeadModel"), transformers.TrainingArguments(tmp_path, use_cpu=True)
    )
    with pytest.raises(recordable.UnsupportedError, match="use CheckpointMixin"):
        recordable.dumps({"trainer": trainer})


@pytest.mark.skipif(not os.environ.get("RECORDABLE_TEST_THOROUGH"), reason="it takes minutes")
def test_every_architecture_loads_with_default_trust():
    printed = processes.run(
        "-m", "tests.integrations.models.catalogue", timeout=3600, HF_HUB_OFFLINE="1"
    ).stdout
    assert int(printed.splitlines()[-1].split()[0]) > 500


def test_a_generative_model_resumes_in_a_new_process_with_nothing_to_report(tmp_path):
    code = """
        import sys, recordable, transformers
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1))
        print(recordable.restore(model, sys.argv[1]).different)
    """
    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1)
    recordable.save(transformers.GPT2LMHeadModel(config), tmp_path)
    assert processes.run_code(code, tmp_path).strip() == "[]"
