import polars as pl


def build(shift):
    kind = pl.Series(["b", None], dtype=pl.Enum(["z", "b"]))
    return {"frame": pl.DataFrame({"id": pl.Series([shift, None], dtype=pl.Int16), "kind": kind})}


def facts(state):
    return [type(state["frame"]), str(state["frame"].schema), state["frame"].rows()]
