"""`inspect`, which imports no stored class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from recordable.api.open import read
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.where import locate
from recordable.engine.collector import uncollected
from recordable.format import layout
from recordable.format.manifest import Provenance
from recordable.logs import human_size
from recordable.outline.build import outline
from recordable.outline.draw import Line, counted, draw, labelled
from recordable.outline.items import Item
from recordable.outline.literals import number, printable, shortened
from recordable.outline.lookup import item_at
from recordable.paths import Selector
from recordable.settings import Where, resolve
from recordable.tracebacks import short_traceback
from recordable.trust.preview import needing_trust

_LONGEST_VALUE = 200


@dataclass(frozen=True, repr=False)
class Description:
    """What a checkpoint holds. It prints as the tree that `recordable show` prints."""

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
    provenance: Mapping[str, Any]
    """`commit`, `dirty`, `script` and `python`, each None if it is not known."""
    external: list[str]
    """The paths of the values that depend on files outside the checkpoint."""
    _text: str = field(default="", compare=False)

    def __repr__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Overview:
    """All that `inspect` and `recordable show` tell."""

    description: Description
    root: Item
    tree: Sequence[Line]
    notes: Sequence[tuple[str, str]]
    """Below the tree: a label, or none to continue the one before, and printable text."""
    needs_trust: Sequence[str]
    ranks: int


def overview(checkpoint: Checkpoint, at: str = "") -> Overview:
    """`at` chooses the root of the tree. The rest is always about the whole checkpoint."""
    manifest, files = checkpoint.manifest, checkpoint.files
    root = item_at(outline(checkpoint), Selector.parse(at))
    tree = draw(root)
    untrusted = needing_trust(manifest, checkpoint.local_folder)
    ranks = len(layout.rank_records(files.listing)) or 1
    packages = {each.distribution: each.version for each in manifest.packages.values()}
    notes = [
        ("" if index else label, printable(text))
        for label, texts in _notes(checkpoint, ranks, packages, untrusted)
        for index, text in enumerate(filter(None, texts))
    ]
    description = Description(
        created=manifest.created,
        size=manifest.size,
        metadata=manifest.metadata,
        step=manifest.run.step if manifest.run else None,
        metrics=manifest.run.metrics if manifest.run else {},
        classes=list(manifest.classes),
        packages=packages,
        gaps=list(manifest.gaps),
        pickled=list(manifest.pickled),
        files={path: info.size for path, info in manifest.files.items()},
        provenance=(manifest.provenance or Provenance())._asdict(),
        external=list(manifest.external),
        _text="\n".join([*map(str, tree), "", *(labelled(label) + text for label, text in notes)]),
    )
    return Overview(description, root, tree, notes, untrusted, ranks)


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def _notes(
    checkpoint: Checkpoint, ranks: int, packages: Mapping[str, str], untrusted: Sequence[str]
) -> Iterator[tuple[str, Sequence[str]]]:
    manifest = checkpoint.manifest
    saved = [
        local_time(manifest.created),
        f"{human_size(manifest.size)} in {counted(len(manifest.files), 'file')}",
    ]
    yield "saved", [", ".join(saved + [f"by {ranks} ranks"] * (ranks > 1))]
    if run := manifest.run:
        metrics = (f"{name} {number(value)}" for name, value in run.metrics.items())
        yield "step", [", ".join([str(run.step), *metrics])]
    described = (f"{key}: {value!r}" for key, value in manifest.metadata.items())
    yield "metadata", [shortened(each, _LONGEST_VALUE) for each in described]
    yield "program", [_program(manifest.provenance or Provenance())]
    if manifest.code:
        modules = sum(path.startswith(f"{layout.CODE}/") and path.endswith(".py") for path in manifest.files)
        lacks = [f"without {name}" for name in manifest.code.without]
        yield "code", [f"{counted(modules, 'module')} in {layout.CODE}/", *lacks]
    yield "packages", [", ".join(f"{name} {version}" for name, version in packages.items())]
    yield "gaps", manifest.gaps
    yield "pickled", manifest.pickled
    yield "external", manifest.external
    yield "needs trust", untrusted


def _program(provenance: Provenance) -> str:
    commit, dirty, script, python = provenance
    at = commit and f"commit {commit[:12]}" + " with uncommitted changes" * bool(dirty)
    return ", ".join(filter(None, [script, at, python and f"Python {python}"]))


@short_traceback
def inspect(where: Where, *, storage_options: Mapping[str, Any] | None = None) -> Description:
    """Describe a checkpoint, or the latest step of a run, without reading tensors or importing a stored class.

    Args:
        where: A local path or an fsspec URL, such as "gs://bucket/exp".
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        A description with `created`, `size`, `files`, `metadata`, `step`, `metrics`, `classes`, `packages`,
        `gaps`, `pickled`, `provenance` and `external`. It prints as the tree that `recordable show` prints.

    Raises:
        NotFoundError: The folder holds no checkpoint.
        CorruptError: The manifest or a record is missing or damaged.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save(torch.nn.Linear(4, 2), "exp", metadata={"commit": "4f2a"})
        >>> description = recordable.inspect("exp")
        >>> description.metadata, description.classes
        ({'commit': '4f2a'}, ['torch.nn.modules.linear.Linear'])
    """
    location = locate(where, resolve(storage_options=storage_options).storage_options)
    with uncollected():
        return read(location, overview).description
