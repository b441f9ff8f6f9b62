"""What `save_pretrained` writes for a model or a PEFT adapter, and what the hub's cache holds of one."""

from __future__ import annotations

from typing import Any

from recordable.errors import damaged
from recordable.format import strict_json
from recordable.tools.convert.files import read_file
from recordable.tools.convert.source import Source

INDEX = ".index.json"

_CONFIG, _GENERATION_CONFIG, _ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = (*(name + ending for name in _FILES for ending in ("", INDEX)), *_ADAPTERS)
"""In the order in which `from_pretrained` prefers them."""

_SHARD = r"(.+)-\d{5}-of-\d{5}(\.safetensors|\.bin)"

WEIGHTS_ALONE = "Copy the whole folder. To convert the weights alone, name their file or their index."


def is_model(source: Source) -> bool:
    return bool(source.first_of(_CONFIG, _ADAPTER_CONFIG) or has_weights(source))


def has_weights(source: Source) -> bool:
    return bool(source.first_of(*_WEIGHTS) or source.matching(_SHARD))


def read_model(source: Source, *, needs_config: bool = True) -> dict[str, Any]:
    """Return the weights under their hub keys. The configs go into the metadata."""
    read_configs(source)
    chosen = source.metadata.get(_CONFIG, {}).get("transformers_weights")
    name = str(chosen or source.first_of(*_WEIGHTS) or _expected(source))
    source.require([name], listed_in=_CONFIG)
    if name in _ADAPTERS:
        source.require([_ADAPTER_CONFIG], remedy=WEIGHTS_ALONE)
        source.metadata[_ADAPTER_CONFIG] = source.json(_ADAPTER_CONFIG)
    elif needs_config:
        source.require([_CONFIG], remedy=WEIGHTS_ALONE)
    return read_weights(source, name)


def read_configs(source: Source) -> None:
    for name in (_CONFIG, _GENERATION_CONFIG):
        if name in source.names:
            source.metadata[name] = source.json(name)


def _expected(source: Source) -> str:
    """The file that a folder with no weights, or with shards but no index, should have had."""
    if shards := source.matching(_SHARD):
        return shards[0].expand(rf"\1\2{INDEX}")
    return _ADAPTERS[0] if _ADAPTER_CONFIG in source.names else _FILES[0]


def read_weights(source: Source, name: str) -> dict[str, Any]:
    """Read one file of weights, or all the shards of an index."""
    if not name.endswith(INDEX):
        return _read_shard(source, name)
    homes: Any = source.json(name).get("weight_map")
    if not (homes and strict_json.conforms(homes, {str: str})):
        raise damaged(source.folder / name, "has no weight_map")
    source.require(shards := sorted(set(homes.values())), listed_in=name)
    weights: dict[str, Any] = {}
    for shard in shards:
        held = _read_shard(source, shard)
        if lacking := [key for key, home in homes.items() if home == shard and key not in held]:
            raise damaged(source.folder / shard, f"lacks {lacking[0]}, which {name} says that it has")
        if repeated := weights.keys() & held.keys():
            raise damaged(source.folder / shard, f"holds {min(repeated)}, which another shard holds too")
        weights |= held
    return weights


def _read_shard(source: Source, name: str) -> dict[str, Any]:
    _, weights, metadata = read_file(source, name)
    if not isinstance(weights, dict):
        raise damaged(source.folder / name, "holds no dict of weights")
    if metadata and metadata != {"format": "pt"}:
        source.metadata[name] = metadata
    return weights
