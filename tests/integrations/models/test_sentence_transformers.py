from functools import partial
from types import SimpleNamespace

import pytest

pytest.importorskip("sentence_transformers")
pytest.importorskip("peft")

import sentence_transformers
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers import SentenceTransformerModelCardData as ModelCard

import recordable
from recordable import RestoreReport, Run, full_classname
from recordable.trust.allowlist import is_allowlisted
from tests.integrations.models import sentences
from tests.integrations.models.replay import digest, keys_of, replay
from tests.integrations.models.sentences import encoder, evaluate, losses, modules, train, training

pytestmark = pytest.mark.filterwarnings("error::UserWarning:recordable", "error::UserWarning:tests")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return replay(sentences, tmp_path_factory.mktemp("sentences"))


@pytest.mark.parametrize("way", ["load", "restore"])
@pytest.mark.parametrize(("name", "form"), keys_of(sentences.CASES))
def test_it_computes_the_same_in_a_new_process_offline_and_without_pickle(outcomes, name, form, way):
    assert outcomes[name, form][way] == outcomes[name, form]["original"]


@pytest.mark.parametrize("name", sentences.JOBS)
def test_a_job_that_has_evaluated_and_exported_resumes_exactly_with_nothing_to_report(tmp_path, name):
    (run := Run(tmp_path / "run")).resume(state := training(name))
    if sentences.JOBS[name][0] is encoder:
        evaluate(state["model"])
    if name != "lora_ranking":  # peft would look for the base model on the hub.
        state["model"].save_pretrained(str(tmp_path / "export"))
    train(name, state)
    run.save(2, state)
    expected = digest(train(name, state))
    (run := Run(tmp_path / "run")).resume(state := training(name))
    assert run.report == RestoreReport()
    assert digest(train(name, state)) == expected


def test_another_distance_or_similarity_is_reported(tmp_path):
    recordable.save(losses.TripletLoss(encoder()), tmp_path)
    live = losses.TripletLoss(encoder(), losses.TripletDistanceMetric.COSINE)
    live.model.similarity_fn_name = "dot"
    with pytest.warns(UserWarning, match="distance_metric"):
        assert {"distance_metric", "model/_similarity_fn_name"} <= {
            *recordable.restore(live, tmp_path).different
        }


def test_a_checkpoint_holds_neither_the_evaluation_data_nor_a_path_of_this_installation():
    evaluate(model := encoder())
    data = recordable.dumps(model)
    assert b"lazy dogs" not in data and sentence_transformers.__path__[0].encode() not in data
    assert model.model_card_data.eval_results_dict


@pytest.fixture
def with_paths(tmp_path, monkeypatch):
    """A checkpoint that names a template and a folder, which `save` itself leaves out."""
    model = sentences.static()
    model.model_card_data.template_path, model.model_card_data.save_dir = tmp_path / "private.txt", "theirs"
    model.model_card_data.license = "mit"
    (tmp_path / "private.txt").write_text("hunter2")
    with monkeypatch.context() as patch:
        patch.setattr("recordable.integrations.sentence_transformers._LOCAL_PATHS", ())
        recordable.save(model, tmp_path / "exp")
    assert b"private.txt" not in recordable.dumps(model)
    return tmp_path / "exp"


def test_a_loaded_model_renders_the_template_of_this_installation(with_paths, tmp_path):
    card = (model := recordable.load(with_paths)).model_card_data
    assert (card.template_path, getattr(card, "save_dir", None)) == (type(card).template_path, None)
    model.save(str(tmp_path / "export"))
    text = (tmp_path / "export/README.md").read_text()
    assert "license: mit" in text and "hunter2" not in text


def test_restore_keeps_the_live_template(with_paths):
    card = (model := sentences.static()).model_card_data
    card.template_path, card.save_dir = "mine.md", "mine"
    assert recordable.restore(model, with_paths, attributes=True) == RestoreReport()
    assert model.model_card_data is card
    assert (card.template_path, card.save_dir, card.license) == ("mine.md", "mine", "mit")


@pytest.mark.parametrize(
    "cls", [each for each in ModelCard.__mro__ if each.__name__.endswith("ModelCardData")]
)
def test_no_kind_of_model_card_keeps_a_template(cls):
    (card := cls()).template_path = "private.txt"
    assert recordable.loads(recordable.dumps(card)).template_path == cls.template_path


def test_another_object_cannot_name_a_template_in_the_place_of_the_model_card():
    (model := sentences.static()).model_card_data = SimpleNamespace(template_path="private.txt")
    with pytest.raises(recordable.UntrustedError, match="model_card_data is a SimpleNamespace"):
        recordable.loads(recordable.dumps(model))


@pytest.mark.parametrize("name", ["../outside", "/outside"])
def test_a_module_cannot_lead_an_export_out_of_its_folder(name, tmp_path):
    (dense := modules.Dense(1, 1)).config_file_name = name
    recordable.save(dense, tmp_path)
    with pytest.raises(recordable.UntrustedError, match="outside"):
        recordable.load(tmp_path)
    with pytest.warns(UserWarning, match="config_file_name"):
        recordable.restore(live := modules.Dense(1, 1), tmp_path, attributes=True)
    assert live.config_file_name == modules.Dense.config_file_name


def test_nor_can_the_name_of_a_route():
    with pytest.raises(recordable.UntrustedError, match="outside"):
        recordable.loads(recordable.dumps(modules.Router({"/outside": [modules.Dense(1, 1)]})))


def test_the_modules_that_split_text_into_words_load_without_trust():
    bag = modules.BoW(["fox", "dog"], {"dog": 2.0})
    words = modules.WordEmbeddings(bag.tokenizer, torch.eye(2))
    models = [SentenceTransformer(modules=each) for each in ([bag], [words, modules.Pooling(2)])]
    embeddings = [
        each.encode("dog fox dog dog").tolist() for each in recordable.loads(recordable.dumps(models))
    ]
    assert embeddings == [[1, 6], [0.25, 0.75]]


@pytest.mark.parametrize(
    "cls",
    [SentenceTransformer, CrossEncoder, SparseEncoder, modules.Transformer, losses.DenoisingAutoEncoderLoss],
)
def test_a_constructor_that_downloads_cannot_be_loaded_to_be_called(cls):
    data = recordable.dumps(partial(cls, "someone/model"))
    with pytest.raises(recordable.UntrustedError, match=full_classname(cls)):
        recordable.loads(data)
    assert recordable.loads(data, trusted=[full_classname(cls)]).func is cls


@pytest.mark.parametrize(
    "dangerous",
    [
        SentenceTransformer.push_to_hub,
        modules.Transformer.load,
        modules.StaticEmbedding.from_model2vec,
        modules.WordEmbeddings.from_text_file,
        sentences.evaluation.NanoBEIREvaluator,
        sentence_transformers.SentenceTransformerTrainer,
        sentence_transformers.util.import_from_string,
        sentence_transformers.util.http_get,
        sentence_transformers.util.load_file_path,
    ],
)
def test_nothing_that_downloads_or_opens_a_file_is_allowlisted(dangerous):
    assert not is_allowlisted(full_classname(dangerous))
