"""A pickle, and a tensor that lies outside it."""

from tests.format import parts
from tests.format.making import ramp

SAVE_OPTIONS = {"pickle_fallback": True}


def load_options():
    return {"allow_pickle": True}


def build(shift):
    tensor = ramp(2, start=shift)
    return {"tensor": tensor, "opaque": parts.Opaque(f"label {shift}", tensor)}


def facts(state):
    return [state["opaque"].label, state["opaque"].tensor, state["tensor"]]
