"""One module's `state_dict` as a standard safetensors file. Only a module that saved itself has to be loaded."""

from __future__ import annotations

import io
from collections.abc import Mapping

from recordable.api.load import rebuild
from recordable.api.open import sole_root
from recordable.api.save import dumps
from recordable.checkpoint.files import Files
from recordable.checkpoint.stream import open_stream
from recordable.engine.context import LoadContext
from recordable.errors import MismatchError
from recordable.outline.build import outline
from recordable.outline.items import Item
from recordable.outline.weights import weights_at
from recordable.paths import Selector
from recordable.tools.export.target import write_file
from recordable.tools.export.weights import Exported, cast, stored_weights, tensor_file
from stores import Location


def export_file(
    context: LoadContext, root: Item, at: Selector, target: Location, dtype: str | None
) -> Exported:
    def write(items: Mapping[str, Item], files: Files) -> Exported:
        file = tensor_file(target.name, cast(stored_weights(items, files), dtype))
        write_file(file, target)
        return Exported(len(items), file.size)

    if (items := weights_at(root, at)) is not None:
        return write(items, context.checkpoint.files)
    with open_stream(io.BytesIO(dumps(_loaded_state(context, at)))) as stream:
        entries = outline(stream).children
        return write({str(name): each.resolved for name, each in entries.items()}, stream.files)


def _loaded_state(context: LoadContext, at: Selector) -> dict[str, object]:
    from torch import nn

    from recordable.codecs.torch.wrappers import Weights

    loaded = rebuild(sole_root(context), at)
    state = Weights(loaded).values if isinstance(loaded, nn.Module) else loaded
    if not isinstance(state, Mapping):
        raise MismatchError(
            f"There is a {type(loaded).__name__} at {at}.", path=str(at), remedy="Choose a module with `at`."
        )
    return dict(state)
