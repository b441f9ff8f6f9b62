"""The last resort, on request only: cloudpickle."""

from __future__ import annotations

import io
import pickle
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Unstorable, has_state_dict
from recordable.engine.registry import codec
from recordable.errors import UnsupportedError, needs_pickle, raise_if_out_of_memory
from recordable.format.records import Tagged


@codec
class PickleCodec(Codec):
    """Modules and tensors inside a pickled value are stored as usual, so that they keep their identity."""

    tag = "pickle"

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        try:
            import cloudpickle
        except ImportError as error:
            raise UnsupportedError(
                "pickle_fallback=True needs cloudpickle.", remedy="Run `pip install cloudpickle`."
            ) from error
        outside: list[object] = []

        def persistent_id(value: object) -> int | None:
            is_torchs = type(value).__module__ in ("torch", "torch.nn.parameter")
            is_tensor = is_torchs and hasattr(value, "data_ptr")
            is_stored = encoder.node_of(value) is not None and has_state_dict(value)
            if value is obj or not (is_tensor or is_stored):
                return None
            outside.append(value)
            return len(outside) - 1

        data = io.BytesIO()
        pickler = cloudpickle.Pickler(data)
        pickler.persistent_id = persistent_id
        try:
            pickler.dump(obj)
        except Exception as error:
            raise_if_out_of_memory(error)
            raise Unstorable(f"it cannot be pickled ({error})") from error
        node["path"] = [str(key) for key in encoder.path]
        node["data"] = encoder.encode(data.getvalue(), "pickle")
        node["outside"] = encoder.encode_items(outside)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        if not decoder.context.options.allow_pickle:
            raise needs_pickle(
                f"{node.record.path} holds a pickle, which can run any code.", file=node.record
            )

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return decoder.decode(node["outside"][index])

        return Unpickler(io.BytesIO(decoder.decode(node["data"]))).load()
