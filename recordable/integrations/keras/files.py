"""Keras's own files, which it only reads and writes by their paths."""

from __future__ import annotations

import json
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from recordable.codecs.python.registered import Attachment
from recordable.format import layout
from recordable.integrations.keras import configs, private

_MODEL, _WEIGHTS = "model.keras", "model.weights.h5"
_SKIPPED_OPTIMIZER = "Skipping variable loading for optimizer"


def write(layer: Any, folder: Path, *, with_config: bool) -> Attachment:
    path = folder / (_MODEL if with_config else _WEIGHTS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        (keras.saving.save_model if with_config else keras.saving.save_weights)(layer, path)
    return Attachment(path.name, path.read_bytes())


@contextmanager
def _on_disk(file: Attachment) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, _MODEL if file.name == _MODEL else _WEIGHTS)
        path.write_bytes(file.data)
        yield path


def read(file: Attachment, custom: Mapping[str, Any], record: str, *, has_stepped: bool) -> Any:
    with _on_disk(file) as path, warnings.catch_warnings():
        with zipfile.ZipFile(path) as archive:
            configs.check(json.loads(archive.read("config.json")), custom, record)
        if not has_stepped:  # Keras builds the optimizer, and then misses the state that it never had.
            warnings.filterwarnings("ignore", _SKIPPED_OPTIMIZER)
        return keras.saving.load_model(path, custom_objects=dict(custom), safe_mode=True)


def read_into(layer: Any, file: Attachment) -> None:
    with _on_disk(file) as path, warnings.catch_warnings():
        warnings.filterwarnings("error", _SKIPPED_OPTIMIZER)
        keras.saving.load_weights(layer, path)


def assets_of(layer: Any, folder: Path) -> dict[int, dict[str, bytes]]:
    """Return the layers' extra files, such as vocabularies, by the layer's position. `load_weights` skips them."""
    assets = {}
    for position, each in enumerate(private.all_layers(layer)):
        if hasattr(each, "save_assets"):
            (place := folder / str(position)).mkdir()
            each.save_assets(str(place))
            files = (path for path in sorted(place.rglob("*")) if path.is_file())
            assets[position] = {path.relative_to(place).as_posix(): path.read_bytes() for path in files}
    return {position: files for position, files in assets.items() if files}


def load_assets(layer: Any, assets: Mapping[int, Mapping[str, bytes]]) -> None:
    layers = private.all_layers(layer)
    for position, files in assets.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                if not layout.is_safe_path(name):
                    raise ValueError(f"{name!r} is not the name of an asset")
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(data)
            layers[position].load_assets(folder)
