from functools import partial

import pytest

pytest.importorskip("sentence_transformers")
pytest.importorskip("peft")

import sentence_transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder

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


def test_a_template_of_the_users_own_is_kept(tmp_path):
    model = encoder()
    model.model_card_data.template_path = tmp_path / "card.md"
    assert recordable.loads(recordable.dumps(model)).model_card_data.template_path == tmp_path / "card.md"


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
