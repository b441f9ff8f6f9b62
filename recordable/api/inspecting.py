"""`inspect` and `verify`, which import no stored class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from recordable.checkpoint import reader
from recordable.checkpoint.reader import Checkpoint, location_of
from recordable.checkpoint.verifying import verify_location
from recordable.settings import Where, options


@dataclass(frozen=True)
class Description:
    """What a checkpoint holds."""

    root_class: str
    created: datetime
    size: int
    """In bytes."""
    metadata: Mapping[str, Any]
    step: int | None
    metrics: Mapping[str, float]
    classes: list[str]
    """The names that loading all of it would import."""
    packages: Mapping[str, str]
    """The version of each distribution that they came from."""
    gaps: list[str]
    pickled: list[str]
    files: Mapping[str, int]
    """The size of each file."""


def describe(checkpoint: Checkpoint) -> Description:
    manifest = checkpoint.manifest
    return Description(
        root_class=manifest.root_class,
        created=manifest.created,
        size=manifest.size,
        metadata=manifest.metadata,
        step=manifest.run.step if manifest.run else None,
        metrics=manifest.run.metrics if manifest.run else {},
        classes=list(manifest.classes),
        packages={each.distribution: each.version for each in manifest.packages.values()},
        gaps=list(manifest.gaps),
        pickled=list(manifest.pickled),
        files={path: info.size for path, info in manifest.files.items()},
    )


def inspect(where: Where, *, storage_options: Mapping[str, Any] | None = None) -> Description:
    """Describe a checkpoint, or the latest step of a run, without reading its tensors."""
    with options(storage_options=storage_options):
        return reader.read(location_of(where), describe)


def verify(where: Where, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Check every byte of a checkpoint, or of all steps of a run. One `CorruptError` names all damaged files."""
    with options(storage_options=storage_options):
        verify_location(location_of(where))
