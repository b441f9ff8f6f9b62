import numpy as np
from scipy import sparse, stats


def build(shift):
    dense = np.array([[0, 1 + shift], [2, 0]], np.float32)
    kinds = ("csr_array", "coo_matrix", "dia_array", "lil_array")
    return {
        "sparse": [getattr(sparse, kind)(dense) for kind in kinds],
        "range": stats.uniform(shift, scale=2),
    }


def facts(state):
    return [[[type(each), each.toarray()] for each in state["sparse"]], state["range"].support()]
