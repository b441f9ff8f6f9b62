"""Datasets with each kind of element."""

import tensorflow as tf

Dataset = tf.data.Dataset


def datasets():
    nested = ({"x": tf.ones((5, 2), tf.bfloat16), "text": ["a", "", "é", "b\0", "c"]}, tf.range(5))
    return {
        "nested": Dataset.from_tensor_slices(nested).batch(2),
        "growing": Dataset.range(70).map(tf.range),
        "ragged": Dataset.range(4).map(tf.range).ragged_batch(3),
        "sparse": Dataset.from_tensors(tf.sparse.eye(2)),
        "unknown length": Dataset.from_generator(lambda: iter([1, 2]), tf.int8),
        "one in a tuple": Dataset.zip((Dataset.range(2),)),
        "empty": Dataset.range(0),
    }


def elements(dataset):
    flat = (tf.nest.flatten(each, expand_composites=True) for each in dataset)
    return dataset.element_spec, [
        [part.numpy().tolist() if part.shape else part.numpy() for part in each] for each in flat
    ]
