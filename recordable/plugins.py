"""Support for another package's types is one plugin, imported only when that package appears."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import PathFinder

_CORE = {
    "python": "recordable.codecs.python",
    "numpy": "recordable.codecs.numpy",
    "torch": "recordable.codecs.torch",
    "pyhocon": "recordable.codecs.pyhocon",
    "protocol": "recordable.protocol.records",
    "config": "recordable.protocol.configs",
}

_LANDMARKS = {
    "PIL": "ImageFile",
    "accelerate": "big_modeling",
    "bigframes": "core.blocks",
    "dateutil": "relativedelta",
    "diffusers": "configuration_utils",
    "einops": "_torch_specific",
    "gymnasium": "envs.registration",
    "keras": "src.api_export",
    "lightning": "fabric.fabric",
    "lightning_fabric": "fabric",
    "mujoco": "_structs",
    "omegaconf": "dictconfig",
    "pandas": "_libs.tslibs",
    "peft": "peft_model",
    "polars": "lazyframe.frame",
    "pyarrow": "ipc",
    "pytorch_lightning": "trainer.connectors",
    "scipy": "sparse.csgraph",
    "sentence_transformers": "cross_encoder",
    "sentencepiece": "_sentencepiece",
    "sklearn": "_config",
    "stable_baselines3": "common.base_class",
    "tensorflow": "python.framework",
    "timm": "models._registry",
    "tokenizers": "implementations.base_tokenizer",
    "torchao": "quantization.quant_api",
    "torchdata": "stateful_dataloader",
    "torchmetrics": "utilities.checks",
    "torchvision": "extension",
    "transformers": "modeling_rope_utils",
}
"""A module that each library has. Where it is installed says nothing, since it may be a clone of its source."""


@functools.cache
def _modules() -> dict[str, str]:
    found = pkgutil.iter_modules([os.path.join(os.path.dirname(__file__), "integrations")])
    names = (each.name for each in found if each.name[0] != "_")
    return {name: f"recordable.integrations.{name}" for name in names} | _CORE


def is_namesake(package: str) -> bool:
    """Whether importing a library's name gives something else, such as the user's own `tokenizers.py`."""
    if package not in _LANDMARKS:
        return False
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # A module that was made in memory.
        return True
    if spec is None:
        return False
    *packages, module = _LANDMARKS[package].split(".")
    folders = [os.path.join(folder, *packages) for folder in spec.submodule_search_locations or ()]
    return PathFinder.find_spec(module, folders) is None


def is_known_library(package: str) -> bool:
    return package in _LANDMARKS and not is_namesake(package)


def load_plugin(package: str) -> bool:
    """Let the plugin for a top-level package add its codecs and its allowlist. Return whether there is one."""
    module = _modules().get(package)
    if module is None or (module not in sys.modules and is_namesake(package)):
        return False
    importlib.import_module(module)
    return True


def load_core_plugins() -> None:
    """Those that nearly every save needs, for the packages that the program has imported."""
    for package in ("python", "numpy", "torch"):
        if package == "python" or package in sys.modules:
            load_plugin(package)
