"""scikit-learn and SciPy."""

import json
import operator

import numpy as np
import pytest
from torch import nn

import recordable
from tests.processes import run_code

pytest.importorskip("skops")

import skops.io
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from recordable.integrations.sklearn import estimators
from tests.integrations import sklearn_parts as parts
from tests.integrations.sklearn_parts import LABELS, TEXTS, X


def copied(obj, **keywords):
    return recordable.loads(recordable.dumps(obj), **keywords)


def pipeline(*steps):
    return make_pipeline(StandardScaler(), *steps, LogisticRegression())


@pytest.mark.filterwarnings("ignore")
def test_every_stock_estimator_answers_the_same_in_a_new_process(gcs_place, tmp_path):
    stock = parts.stock_estimators()
    module = nn.Linear(1, 1)
    module.head = stock["Pipeline"]
    recordable.save(stock, tmp_path / "stock")
    recordable.save(stock["Pipeline"], tmp_path / "root")
    recordable.save(module, gcs_place.url, storage_options=gcs_place.options)
    recordable.save({name: parts.answers(name, each) for name, each in stock.items()}, tmp_path / "answers")
    code = """
        import json, sys, numpy, recordable
        stock, root, expected = (recordable.load(f"{sys.argv[1]}/{name}") for name in ("stock", "root", "answers"))
        module = recordable.load(sys.argv[2], storage_options=json.loads(sys.argv[3]))
        from tests.integrations.sklearn_parts import answers
        for name, estimator in [*stock.items(), ("Pipeline", root), ("Pipeline", module.head)]:
            numpy.testing.assert_equal(answers(name, estimator), expected[name], name)
        print(len(stock))
    """
    assert int(run_code(code, tmp_path, gcs_place.url, json.dumps(gcs_place.options))) == len(stock) > 200
    whole = {path.parent.parent.name for path in tmp_path.glob("stock/*/*/*/record.json") if is_skops(path)}
    assert stock.keys() - whole == {
        *("Birch", "HalvingRandomSearchCV", "IncrementalPCA", "RFECV", "RandomizedSearchCV", "TruncatedSVD")
    }


def is_skops(record):
    return json.loads(record.read_text())["value"]["$"] == "sklearn.skops"


def test_skops_itself_reads_the_file(tmp_path):
    saved = pipeline().fit(X, LABELS)
    recordable.save(saved, tmp_path)
    read = skops.io.load(next(tmp_path.rglob("estimator.skops")))
    np.testing.assert_array_equal(read.predict_proba(X), saved.predict_proba(X))


@pytest.mark.parametrize(
    "estimator",
    [
        pipeline(parts.Shift(), FunctionTransformer(parts.double)),
        pipeline(FunctionTransformer(np.tanh)),
        LogisticRegression(class_weight={False: 1, True: 3}),
        KNeighborsClassifier(algorithm="ball_tree", metric="manhattan"),
        RandomForestClassifier(3, random_state=np.random.RandomState(0)),
        GridSearchCV(
            pipeline(), {"logisticregression__C": [1]}, scoring=make_scorer(f1_score), cv=StratifiedKFold(2)
        ),
    ],
)
def test_own_parts_and_unusual_settings_come_back(estimator):
    loaded = copied(estimator.fit(X, LABELS.astype(bool)))
    np.testing.assert_array_equal(loaded.predict_proba(X), estimator.predict_proba(X))
    assert repr(loaded).split(" at 0x")[0] == repr(estimator).split(" at 0x")[0]


def test_a_pipeline_that_was_fitted_on_a_frame_comes_back():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": X[:, 0], "kind": pd.Categorical(TEXTS)})
    encoder = (OneHotEncoder(sparse_output=False), make_column_selector(dtype_include="category"))
    columns = make_column_transformer(encoder, remainder="passthrough").set_output(transform="pandas")
    saved = [make_pipeline(columns, LogisticRegression()), HistGradientBoostingClassifier(max_iter=2)]
    for one, other in zip(saved, copied([each.fit(frame, LABELS) for each in saved]), strict=True):
        np.testing.assert_array_equal(one.predict_proba(frame), other.predict_proba(frame))


def test_a_large_vocabulary_takes_little_room():
    words = [f"word{number}" for number in range(11_000)]
    saved = make_pipeline(TfidfVectorizer()).fit(words)
    data = recordable.dumps(saved)
    assert len(data) < 100 * len(words)
    assert (recordable.loads(data).transform(words) != saved.transform(words)).nnz == 0


def test_a_lambda_is_a_gap_that_restore_keeps_and_load_asks_for(tmp_path):
    def new():
        return TfidfVectorizer(tokenizer=lambda text: text.split(), token_pattern=None)

    with pytest.warns(UserWarning, match="text/tokenizer"):
        recordable.save({"text": (saved := new().fit(TEXTS))}, tmp_path)
    with pytest.raises(recordable.RebuildError, match="text/tokenizer"):
        recordable.load(tmp_path)
    recordable.restore({"text": (live := new())}, tmp_path)
    loaded = recordable.load(tmp_path, provide={"text/tokenizer": str.split})["text"]
    for vectorizer in (live, loaded):
        assert (vectorizer.transform(TEXTS) != saved.transform(TEXTS)).nnz == 0


def test_a_function_of_another_library_needs_trust():
    saved = FunctionTransformer(np.loadtxt)
    with pytest.raises(recordable.UntrustedError, match=r"numpy\.loadtxt"):
        copied(saved)
    assert copied(saved, trusted=["numpy.loadtxt"]).func is np.loadtxt


def test_a_skops_file_with_a_name_that_is_not_allowlisted_is_refused(monkeypatch):
    monkeypatch.setattr(estimators, "_exact_file", lambda obj, encoder: skops.io.dumps(obj))
    with pytest.raises(recordable.UntrustedError, match="attrgetter"):
        copied(FunctionTransformer(operator.attrgetter("T")))


def test_a_generator_that_is_also_an_entry_stays_one_object():
    generator = np.random.RandomState(0)
    loaded = copied({"model": SGDClassifier(random_state=generator), "generator": generator})
    assert loaded["model"].random_state is loaded["generator"]


def test_a_step_that_is_also_an_entry_stays_one_object():
    saved = pipeline().fit(X, LABELS)
    loaded = copied({"pipeline": saved, "scaler": saved[0]})
    assert loaded["pipeline"][0] is loaded["scaler"]


@pytest.mark.parametrize("steps", [(), (parts.Shift(),)])
def test_restore_fits_the_callers_pipeline_and_its_steps(steps, tmp_path):
    live = clone(pipeline(*steps))
    scaler, saved = live[0], clone(live).fit(X, LABELS)
    recordable.save(saved, tmp_path)
    recordable.restore(live, tmp_path)
    np.testing.assert_array_equal(live.predict_proba(X), saved.predict_proba(X))
    np.testing.assert_array_equal(scaler.transform(X), saved[0].transform(X))


@pytest.mark.parametrize("kind", [SGDClassifier, MLPClassifier])
def test_incremental_fitting_continues_exactly_after_resume(kind, tmp_path):
    unbroken, resumed = kind(random_state=0), kind(random_state=1)
    recordable.Run(tmp_path).save(1, {"model": unbroken.partial_fit(X, LABELS, classes=[0, 1])})
    recordable.Run(tmp_path).resume({"model": resumed})
    answers = [parts.answers("", each.partial_fit(X, LABELS)) for each in (unbroken, resumed)]
    np.testing.assert_equal(*answers)


def test_restore_reports_a_modules_estimator_only_if_it_differs(tmp_path):
    module = nn.Linear(1, 1)
    module.scaler = StandardScaler().fit(X)
    recordable.save(module, tmp_path)
    assert recordable.restore(module, tmp_path).different == []
    module.scaler = StandardScaler()
    assert recordable.restore(module, tmp_path).different == ["scaler"]


@pytest.mark.parametrize("flavour", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_a_sparse_matrix_loads_and_restores_in_place(layout, flavour, tmp_path):
    cls, dense = getattr(sparse, f"{layout}_{flavour}"), np.triu(X[:3]).astype("f4")
    recordable.save(cls(dense), tmp_path)
    recordable.restore(live := cls(np.eye(2)), tmp_path)
    for each in (live, recordable.load(tmp_path)):
        assert type(each) is cls
        np.testing.assert_array_equal(each.toarray(), dense, strict=True)


def test_a_sparse_matrix_keeps_its_duplicates_zeros_and_index_type():
    saved = sparse.csr_array(([1, 0, 2], np.array([1, 0, 1]), np.array([0, 3])), shape=(1, 2))
    for each in (copied(saved), saved):
        assert (each.data.tolist(), each.indices.tolist()) == ([1, 0, 2], [1, 0, 1])
        assert each.indices.dtype == np.int64


def test_a_frozen_distribution_draws_the_same():
    saved = stats.loguniform(0.1, 10)
    assert copied(saved).rvs(random_state=0) == saved.rvs(random_state=0)
