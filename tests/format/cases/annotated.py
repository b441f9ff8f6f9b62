"""What NumPy keeps beside the elements: the metadata of a dtype, and the class under a mask or of a row."""

import numpy as np


def build(shift):
    enum = np.dtype("i1", metadata={"enum": {"cat": 0, "dog": 1}})
    row = np.dtype([("id", "<i2"), ("labels", enum, (2,))])
    records = np.array([(shift, (0, 1))], row).view(np.recarray)
    return {
        "labels": np.array([shift, 1], enum),
        "names": np.array(["a" * shift], np.dtype("O", metadata={"vlen": str})),
        "dtype": row,
        "record": records[0],
        "masked": np.ma.MaskedArray(np.rec.array([(shift, 2.0)], "<i4,<f4"), [(False, True)]),
    }


def facts(state):
    rows = state["dtype"], state["record"].dtype
    dtypes = state["labels"].dtype, state["names"].dtype, *(each["labels"].base for each in rows)
    return {
        "metadata": [repr(each.metadata) for each in dtypes],
        "values": [state[name].tolist() for name in ("labels", "names", "masked")],
        "records": [int(state["record"].id), state["masked"].data.f0.tolist()],
    }
