"""What `fit` returns, without the model that it points to."""

from __future__ import annotations

from typing import Any

import keras

from recordable.engine.registry import codec
from recordable.integrations._contents import Contents

_FIELDS = ("history", "epoch", "params")


@codec
class HistoryCodec(Contents):
    tag = "keras.history"
    types = (keras.callbacks.History,)

    def to_data(self, obj: Any) -> Any:
        return {name: getattr(obj, name) for name in _FIELDS if hasattr(obj, name)}

    def from_data(self, data: Any, version: int) -> Any:
        history = keras.callbacks.History()
        vars(history).update({name: data[name] for name in _FIELDS if name in data})
        return history

    def refill(self, live: Any, loaded: Any) -> None:
        vars(live).update(self.to_data(loaded))

    def are_equal(self, live: Any, loaded: Any) -> bool:
        return repr(self.to_data(live)) == repr(self.to_data(loaded))
