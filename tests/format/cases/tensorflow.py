import tensorflow as tf


def build(shift):
    """`restore` keeps a live dataset, so only the spec varies."""
    dataset = tf.data.Dataset.from_tensor_slices(
        {"id": [1, 2], "words": tf.ragged.constant([[["a"]], [["b", "c"], []]])}
    )
    return {"dataset": dataset, "spec": tf.TensorSpec([None, 2 + shift], tf.float16)}


def facts(state):
    elements = [{name: each.numpy().tolist() for name, each in row.items()} for row in state["dataset"]]
    return [elements, repr(state["dataset"].element_spec), repr(state["spec"])]
