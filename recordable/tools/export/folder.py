"""A folder that `from_pretrained` opens. The plugin of transformers says what goes in it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from recordable.api.load import rebuild
from recordable.checkpoint.plan import File, LocalFile
from recordable.engine.context import LoadContext
from recordable.errors import MismatchError, UnsupportedError, is_unexpected
from recordable.format.nodes import has_kind
from recordable.format.tags import Kind
from recordable.logs import warn
from recordable.outline.items import Item
from recordable.paths import Selector, TreePath
from recordable.plugins import load_plugin
from recordable.tools.export import finding
from recordable.tools.export.converted import converted_at
from recordable.tools.export.names import ADAPTER, CONFIG, MODEL, SUFFIX
from recordable.tools.export.target import write_folder
from recordable.tools.export.weights import FLOATING, Exported, Weight, cast, stored_weights, tensor_file
from stores import Location

if TYPE_CHECKING:
    from recordable.tools.export.hollow import Hollow

LARGEST_SHARD = 2_000_000_000

Contents: TypeAlias = Mapping[str, Mapping[str, Weight]]
"""The weights of a folder, by the path of their file before any sharding."""

Describer: TypeAlias = Callable[["Hollow", Sequence[Mapping[TreePath, object]], Path], Contents]
"""Takes a model and the preprocessors beside it, nearest first, and writes all but the weights to a folder."""

DESCRIBERS: dict[str, Describer] = {}
"""By the package whose plugin adds it."""


def fits_a_folder(context: LoadContext, root: Item, at: Selector) -> bool:
    """Told without importing anything."""
    return bool(converted_at(context.checkpoint, root, at)) or finding.is_pretrained(
        finding.model_at(root, at)[1]
    )


def export_folder(
    context: LoadContext, root: Item, at: Selector, target: Location, dtype: str | None
) -> Exported:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if converted := converted_at(context.checkpoint, root, at):
            for path, settings in converted.configs.items():
                (scratch / path).write_bytes(_as_json(settings))
            contents: Contents = {
                converted.weights_file: stored_weights(converted.weights, context.checkpoint.files)
            }
        else:
            contents = _describe_model(context, root, at, scratch)
            dtypes = sorted({each.dtype for each in contents.get(MODEL, {}).values()} & {*FLOATING})
            if len(dtypes) > 1 and not dtype:
                warn(
                    f"The weights are of {' and '.join(dtypes)}, and `from_pretrained` may cast them to one."
                )
        if dtype and (config := scratch / CONFIG).exists():
            config.write_bytes(_as_json(_with_dtype(json.loads(config.read_bytes()), dtype)))
        files = [*_files_in(scratch)]
        for path, weights in contents.items():
            files += _sharded(path, cast(weights, dtype))
        write_folder(files, target)
    return Exported(sum(map(len, contents.values())), sum(file.size for file in files))


def _describe_model(context: LoadContext, root: Item, at: Selector, folder: Path) -> Contents:
    from recordable.tools.export.hollow import load_hollow

    at, item = finding.model_at(root, at)
    if not (finding.is_pretrained(item) or has_kind(item.node, Kind.CUSTOM_SAVE)):
        raise finding.not_pretrained(root, at)
    hollow = load_hollow(context, at)
    preprocessors = [
        {path: rebuild(context, Selector(path, exact=True)) for path in paths}
        for paths in finding.preprocessors_near(root, item)
    ]
    if not any(base.__module__.startswith(("transformers.", "peft.")) for base in type(hollow.model).__mro__):
        raise finding.not_pretrained(root, at)
    load_plugin("transformers")
    try:
        return DESCRIBERS["transformers"](hollow, preprocessors, folder)
    except Exception as error:
        if not is_unexpected(error):
            raise
        raise UnsupportedError(
            f"The installed libraries cannot lay out {at} as a folder: {error!r}.",
            path=str(at),
            remedy=f"Export its weights to a file, such as {MODEL}.",
        ) from error


def _with_dtype(config: Any, dtype: str) -> Any:
    """The configs of a model's parts have a dtype too."""
    if not isinstance(config, dict):
        return config
    if config.get("quantization_config"):
        raise MismatchError(
            "The model is quantized, so its weights cannot be cast.", remedy="Leave out `dtype`."
        )
    return {
        key: dtype if key in ("dtype", "torch_dtype") and value in FLOATING else _with_dtype(value, dtype)
        for key, value in config.items()
    }


def _sharded(path: str, weights: Mapping[str, Weight]) -> list[File]:
    shards: list[dict[str, Weight]] = []
    room = 0
    for name, weight in weights.items():
        if not shards or weight.elements.nbytes > room:
            shards.append({})
            room = LARGEST_SHARD
        shards[-1][name] = weight
        room -= weight.elements.nbytes
    if len(shards) < 2 or path.endswith(ADAPTER):  # PEFT reads no index.
        return [tensor_file(path, weights)]
    stem = path.removesuffix(SUFFIX)
    named = {f"{stem}-{number:05}-of-{len(shards):05}{SUFFIX}": each for number, each in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(weight.elements.nbytes for weight in weights.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    return [*map(tensor_file, named, shards), File.of(f"{path}.index.json", _as_json(index))]


def _files_in(folder: Path) -> Iterator[File]:
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        part = LocalFile(path, path.stat().st_size)
        yield File(path.relative_to(folder).as_posix(), [part], part.nbytes)


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
