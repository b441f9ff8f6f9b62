"""Subclasses of tensors and arrays, each of which keeps its state in another way."""

from tests.codecs import subclasses


def build(shift):
    jobs = {kind: subclasses.job(kind, 2.0 + shift) for kind in ("slots", "getstate", "register", "flatten")}
    return {"jobs": jobs, "array": subclasses.Quantity([1.0, 2 + shift], f"{1 + shift} m")}


def facts(state):
    array = state["array"]
    jobs = {kind: subclasses.facts(kind, job) for kind, job in state["jobs"].items()}
    return [jobs, type(array), array.tolist(), array.unit]
