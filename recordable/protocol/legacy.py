"""Files that older programs wrote, in the style of the `codenets` project."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from recordable.errors import RecordableError, damaged, needs_pickle
from recordable.settings import resolve
from recordable.trust.importer import Importer


@contextmanager
def read_legacy(file: Path) -> Iterator[Path]:
    """With no checksums, damage shows only as some error of whatever parses the file."""
    if not file.is_file():
        raise damaged(file, "is missing")
    try:
        yield file
    except RecordableError:
        raise
    except Exception as error:
        raise damaged(file, f"cannot be read ({error})") from error


def load_pickled_module(file: Path) -> Any:
    import torch

    if not resolve().allow_pickle:
        raise needs_pickle(f"{file} is a pickle, which can run any code.", file=file)
    importer = Importer(resolve())

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return importer.aliased(f"{module}.{name}") or super().find_class(module, name)

    following_aliases = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    with read_legacy(file):
        device = resolve().device
        return torch.load(
            file, torch.device("cpu" if device is None else device), following_aliases, weights_only=False
        )
