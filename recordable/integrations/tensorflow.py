"""A finite `tf.data.Dataset`, as the elements of one pass over it."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from recordable.codecs.python.registered import Converter
from recordable.engine.codec import Matcher, Unstorable
from recordable.engine.plan import Keep, Value
from recordable.engine.registry import codec
from recordable.format.nodes import has_tag
from recordable.format.records import Node
from recordable.integrations._values import value
from recordable.paths import TreePath

__all__: list[str] = []

_MOST_ELEMENTS, _MOST_BYTES = 1_000_000, 1 << 30
"""Where reading stops if TensorFlow cannot tell whether the dataset ends."""
_BATCH = 64


def _write_spec(spec: Any) -> Any:
    data = {"dtype": spec.dtype.name, "shape": None if spec.shape.rank is None else spec.shape.as_list()}
    if isinstance(spec, tf.RaggedTensorSpec):
        ragged = {"ragged_rank": spec.ragged_rank, "row_splits_dtype": spec.row_splits_dtype.name}
        return {"kind": "ragged"} | data | ragged
    return {"kind": "sparse" if isinstance(spec, tf.SparseTensorSpec) else "dense"} | data


def _read_spec(data: Any) -> Any:
    if data["kind"] == "ragged":
        return tf.RaggedTensorSpec(
            data["shape"], data["dtype"], data["ragged_rank"], data["row_splits_dtype"]
        )
    return {"dense": tf.TensorSpec, "sparse": tf.SparseTensorSpec}[data["kind"]](data["shape"], data["dtype"])


_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)
value("tensorflow.spec", *_SPECS, write=_write_spec, read=_read_spec)


def _serialized(*element: Any) -> Any:
    parts = tf.nest.flatten(element, expand_composites=True)
    return tf.stack([tf.io.serialize_tensor(each) for each in parts])


@codec
class DatasetCodec(Converter):
    tag = "tensorflow.dataset"
    types = (tf.data.Dataset,)
    takes_subclasses = True

    def to_data(self, obj: Any) -> Any:
        size = int(obj.cardinality())
        if size == tf.data.INFINITE_CARDINALITY:
            raise Unstorable("it is an infinite dataset; store a finite part, such as `dataset.take(n)`")
        if not all(isinstance(spec, _SPECS) for spec in tf.nest.flatten(obj.element_spec)):
            raise Unstorable("its elements hold more than dense, ragged and sparse tensors")
        tensors, sizes = bytearray(), []
        for batch in obj.map(_serialized).batch(_BATCH).as_numpy_iterator():
            tensors += b"".join(batch.flat)
            sizes += [list(map(len, element)) for element in batch]
            is_too_long = len(sizes) > _MOST_ELEMENTS or len(tensors) > _MOST_BYTES
            if size == tf.data.UNKNOWN_CARDINALITY and is_too_long:
                raise Unstorable(
                    f"it may be an infinite dataset, as it has not ended after {len(sizes):,} elements; if it "
                    "is finite, declare its length with `tf.data.experimental.assert_cardinality`"
                )
        return {"spec": obj.element_spec, "sizes": np.array(sizes, np.int64), "tensors": tensors}

    def from_data(self, data: Any, version: int) -> Any:
        spec, sizes, tensors = data["spec"], data["sizes"], memoryview(data["tensors"])
        components = tf.nest.flatten(spec, expand_composites=True)
        ends = np.cumsum(sizes).tolist()
        pieces = [bytes(tensors[start:end]) for start, end in zip([0, *ends], ends, strict=False)]

        def parsed(row: Any) -> Any:
            parts = [
                tf.ensure_shape(tf.io.parse_tensor(row[at], each.dtype), each.shape)
                for at, each in enumerate(components)
            ]
            return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)

        rows = tf.constant(pieces, tf.string, (len(sizes), len(components)))
        return tf.data.Dataset.from_tensor_slices(rows).map(parsed)

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        """The live pipeline stays. One stored pass in its place would freeze its shuffling and augmentation."""
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        matcher.supply(live.element_spec, deeply=True)
        return Keep(live)

    def are_equal(self, live: Any, loaded: Any) -> bool:
        """A pass over the live one would advance its shuffling, so its elements are not looked at."""
        lengths = (int(loaded.cardinality()), tf.data.UNKNOWN_CARDINALITY)
        return bool(loaded.element_spec == live.element_spec and int(live.cardinality()) in lengths)
