"""The layout in a bucket, where the data stays under `save-<rank>/`. It is the second save, of bare entries."""

import fsspec

import recordable
from tests.format.making import ramp


def build(shift):
    return {
        "progress": recordable.DictRecordable({"epoch": shift, "weight": ramp(2, start=shift)}),
        "seed": shift,
    }


def facts(state):
    return state


def write(folder):
    for shift in (1, 0):
        recordable.save_recordable_mapping("memory://golden", build(shift))
    fsspec.filesystem("memory").get("/golden/", str(folder), recursive=True)
