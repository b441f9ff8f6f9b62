"""What `dumps` returned, kept as it is."""

from tests.format import parts
from tests.format.making import ramp


def build(shift):
    return {"weight": ramp(2, 3, start=shift), "note": parts.Note(f"note {shift}")}


def facts(state):
    return state
