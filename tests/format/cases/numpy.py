"""NumPy's types."""

import numpy as np


def build(shift):
    def ramp(dtype, *shape):
        return (np.arange(np.prod(shape)) + shift).reshape(shape).astype(dtype)

    base = ramp("<f8", 3, 4)
    row = np.dtype([("id", "<i2"), ("position", "<f4", (2,))], align=True)
    return {
        "arrays": {
            name: ramp(name, 2, 3) for name in ("?", "u1", "<i8", ">i4", "<f2", "<c16", "<U2", "<M8[s]")
        },
        "fortran": np.asfortranarray(ramp("<i2", 2, 3)),
        "base": base,
        "views": [base[::-1, 1], base.T],
        "rows": np.array([(shift, (1, 2))], row),
        "objects": np.array([["a", shift], [None, 1.5]], object),
        "rows_of_objects": np.array([(shift, "a")], [("id", "<i4"), ("label", "O")]),
        "masked": np.ma.MaskedArray(ramp("<f4", 3), [False, True, False], fill_value=-1),
        "scalars": [np.float32(0.5 + shift), np.bool_(True), np.complex64(1j), np.datetime64("2024-02-29")],
        "dtypes": [np.dtype("<f4"), row],
        "generator": np.random.Generator(np.random.PCG64(7 + shift)),
        "bits": np.random.Philox(7 + shift),
        "random_state": np.random.RandomState(7 + shift),
        "seeds": np.random.SeedSequence(7 + shift),
    }


def facts(state):
    masked = state["masked"]
    return state | {
        "aliased": [np.shares_memory(view, state["base"]) for view in state["views"]],
        "masked": [masked.data, masked.mask, masked.fill_value],
        "generator": state["generator"].bit_generator.random_raw(2),
        "bits": state["bits"].spawn(1)[0].random_raw(2),
        "random_state": state["random_state"].bytes(8),
        "seeds": state["seeds"].generate_state(2),
    }
