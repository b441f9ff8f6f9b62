"""Every stock estimator, fitted on a little data of the kind that it takes, and what each one answers."""

import copy
import warnings

import numpy as np
from scipy import sparse, stats
from sklearn.base import BaseEstimator, TransformerMixin, is_regressor
from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators

X = np.random.default_rng(0).uniform(0.1, 3, (40, 4))
LABELS = (X[:, 0] + X[:, 1] > 3).astype(int)
TARGETS = X @ [1.0, 2.0, 0.5, 0.1]
TEXTS = ["the cat sat", "a dog ran far", "the dog sat", "cats and dogs"] * 10
RECORDS = [{"a": 1, "b": "x"}, {"c": 2.0}] * 20
METHODS = ("predict", "predict_proba", "decision_function", "transform", "score_samples", "mahalanobis")
SMALL = {"n_estimators": 3, "max_iter": 5, "n_components": 2, "n_clusters": 2, "random_state": 0, "cv": 2}


class Shift(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.mean_ = X.mean(0)
        return self

    def transform(self, X):
        return X - self.mean_


def double(X):
    return 2 * X


def _arguments(name):
    classifier, regressor = {"estimator": LogisticRegression()}, {"estimator": Ridge()}
    classifiers, regressors = {"estimators": [("a", LogisticRegression())]}, {"estimators": [("a", Ridge())]}
    grid, draws = {"C": [0.1, 1]}, {"C": stats.loguniform(0.1, 10)}
    return {
        "ColumnTransformer": {"transformers": [("a", StandardScaler(), [0, 1])], "remainder": "passthrough"},
        "FeatureUnion": {"transformer_list": [("a", StandardScaler())]},
        "Pipeline": {"steps": [("a", StandardScaler()), ("b", LogisticRegression())]},
        "FrozenEstimator": {"estimator": LogisticRegression().fit(X, LABELS)},
        "SparseCoder": {"dictionary": X[:3]},
        "LinearDiscriminantAnalysis": {"n_components": 1},
        "OrthogonalMatchingPursuitCV": {"max_iter": 3},
        "SpectralBiclustering": {"n_best": 2},
        "SelectKBest": {"k": 2},
        "TSNE": {"perplexity": 3, "max_iter": 250},
        "RANSACRegressor": regressor | {"min_samples": 5},
        "GridSearchCV": classifier | {"param_grid": grid},
        "HalvingGridSearchCV": classifier | {"param_grid": grid},
        "RandomizedSearchCV": classifier | {"param_distributions": draws, "n_iter": 2},
        "HalvingRandomSearchCV": classifier | {"param_distributions": draws},
        **dict.fromkeys(("MultiOutputRegressor", "RegressorChain"), regressor),
        **dict.fromkeys(("StackingRegressor", "VotingRegressor"), regressors),
        **dict.fromkeys(("StackingClassifier", "VotingClassifier"), classifiers),
        **dict.fromkeys(
            (
                *("ClassifierChain", "FixedThresholdClassifier", "MultiOutputClassifier", "RFE", "RFECV"),
                *("OneVsOneClassifier", "OneVsRestClassifier", "OutputCodeClassifier", "SelectFromModel"),
                *("SelfTrainingClassifier", "SequentialFeatureSelector", "TunedThresholdClassifierCV"),
            ),
            classifier,
        ),
    }.get(name, {})


def inputs(name):
    return {
        **dict.fromkeys(("CountVectorizer", "HashingVectorizer", "TfidfVectorizer"), TEXTS),
        **dict.fromkeys(("DictVectorizer", "FeatureHasher"), RECORDS),
        **dict.fromkeys(("LabelBinarizer", "LabelEncoder"), LABELS),
        "MultiLabelBinarizer": [["a", "b"], ["c"]],
        "IsotonicRegression": X[:, 0],
        "KernelCenterer": X @ X.T,
        "PatchExtractor": X.reshape(1, 10, 16),
    }.get(name, X)


def fitted(name, cls):
    arguments = _arguments(name)
    estimator = cls(**arguments)
    if name != "FrozenEstimator":
        known = estimator.get_params(deep=False)
        estimator.set_params(**{k: v for k, v in SMALL.items() if k in known and k not in arguments})
    if name in ("LabelBinarizer", "LabelEncoder", "MultiLabelBinarizer"):
        return estimator.fit(inputs(name))
    y = TARGETS if is_regressor(estimator) else LABELS
    if name.startswith(("Multi", "PLS", "CCA")) or name.endswith("Chain"):
        y = y if name == "MultinomialNB" else np.stack([y, y[::-1]], axis=1)
    return estimator.fit(inputs(name), y)


def stock_estimators():
    with warnings.catch_warnings(action="ignore"):
        return {name: fitted(name, cls) for name, cls in all_estimators()}


def answers(name, estimator):
    """What its methods return, and its fitted arrays, which are all that some have to show."""
    found = {
        key: value.copy()
        for key, value in vars(estimator).items()
        if key.endswith("_") and type(value) is np.ndarray and value.dtype.kind in "iuf"
    }
    with warnings.catch_warnings(action="ignore"):
        for method in METHODS:
            if hasattr(estimator, method):
                # A copy, because some take a shortcut for the very array that they were fitted on.
                result = getattr(estimator, method)(copy.copy(inputs(name)))
                is_sparse = sparse.issparse(result)
                found[method] = np.array(
                    [*result.tocoo().coords, result.tocoo().data] if is_sparse else result
                )
    return found
