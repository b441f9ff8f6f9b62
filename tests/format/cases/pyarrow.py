import pyarrow as pa


def build(shift):
    table = pa.table({"id": pa.array([shift, None], pa.int16()), "when": pa.array([1, 2], pa.timestamp("s"))})
    return {
        "table": table,
        "array": pa.chunked_array([["a"], [None, str(shift)]]),
        "schema": table.schema,
        "type": pa.list_(pa.float32()),
    }


def facts(state):
    return {name: [type(each), str(each)] for name, each in state.items()}
