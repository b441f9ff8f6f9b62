import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler

from tests.format import parts


def build(shift):
    rows = np.array([[0.0, 2], [4, 10]]) + shift
    return {
        "stock": MinMaxScaler().fit(rows),
        "with_own_code": make_pipeline(FunctionTransformer(parts.double), MinMaxScaler()).fit(rows),
    }


def facts(state):
    return {name: [type(each), each.transform(np.array([[1.0, 3]]))] for name, each in state.items()}
