import pyarrow as pa
import pyarrow.dataset as ds


def build(shift):
    """`restore` keeps a live dataset, so only the number varies."""
    table = pa.table({"id": pa.array([1, None], pa.int16()), "when": pa.array([1, 2], pa.timestamp("s"))})
    return {"dataset": ds.dataset(table), "empty": ds.dataset(table[:0]), "number": shift}


def facts(state):
    tables = [state[name].to_table() for name in ("dataset", "empty")]
    return [[[str(each.schema), each.to_pylist()] for each in tables], state["number"]]
