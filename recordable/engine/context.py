"""What all the work of one call shares, the calls that a user's own `save` or `load` makes included."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.plan import DeviceReader
from recordable.format import layout
from recordable.format.manifest import Package
from recordable.format.records import Node, Tagged
from recordable.logs import listed, warn
from recordable.paths import TreePath
from recordable.provenance.digests import changed_among
from recordable.settings import Device, Options
from recordable.trust.importer import Importer
from recordable.trust.stored_code import StoredCode
from stores import Entry


@dataclass
class SaveContext:
    options: Options
    scratch: Callable[[], Path]
    """Makes an empty local folder that lasts as long as the save."""
    is_collective: bool = False
    rank: int = 0
    classes: dict[str, object] = field(default_factory=dict)
    """The classes and functions that loading will import, by name."""
    namesakes: dict[int, tuple[str, object]] = field(default_factory=dict)
    """Others that have one of those names."""
    restored_classes: dict[str, None] = field(default_factory=dict)
    """The names of those that a restore will import too, unless the target holds them."""
    registered_types: dict[str, type] = field(default_factory=dict)
    """Loading imports none of these, but their modules may be what registers them."""
    packages: set[str] = field(default_factory=set)
    gaps: dict[str, str] = field(default_factory=dict)
    gaps_for_pickle: dict[str, bool] = field(default_factory=dict)
    """The places of the gaps that `pickle_fallback` might avoid, each with whether it holds a function."""
    cautions: list[str] = field(default_factory=list)
    """Clauses about state that a resume will not get back, although it leaves no gap."""
    pickled: list[str] = field(default_factory=list)
    external: dict[str, None] = field(default_factory=dict)
    """The places of the objects that depend on files outside the checkpoint."""
    code_shortfalls: list[str] = field(default_factory=list)
    """Clauses about what the stored code lacks."""
    ties: dict[Hashable, tuple[int, object]] = field(default_factory=dict)
    """Numbers for the objects that nested saves wrote a copy of, so that loading can unite them."""
    readers: dict[Hashable, DeviceReader] = field(default_factory=dict, init=False)
    """By device. A nested save has its own, since it may be called on another stream."""

    @property
    def tables(self) -> tuple[dict[Any, Any] | list[Any], ...]:
        """Those that describe what is stored, and so are rolled back when a value becomes a gap."""
        names = self.classes, self.namesakes, self.restored_classes
        return *names, self.gaps, self.gaps_for_pickle, self.cautions, self.pickled, self.external


class Placer(Protocol):
    """What a codec may ask about the devices of a restore's target. `Placement` says what each method does."""

    def note(self, live: object, node: Node, path: TreePath) -> None: ...
    def note_now(self, live: object, node: Node, path: TreePath) -> None: ...
    def counterpart(self, node: Tagged) -> str | None: ...
    def followed(self, saved: str, node: Tagged) -> str | None: ...
    def in_use(self, device: str) -> Device: ...
    def tensor_moves(self) -> set[tuple[str, str]]: ...
    def uses_only_others(self, device: str) -> bool: ...


@dataclass
class LoadContext:
    checkpoint: Checkpoint
    options: Options
    packages: Mapping[str, Package]
    at: TreePath = ()
    outer: LoadContext | None = None
    """The call whose user-written `load` made this one."""
    ties: dict[int, tuple[object, set[str]]] = field(default_factory=dict)
    """Objects that nested saves wrote several times, with the records that they were loaded from."""
    placement: Placer | None = None
    """In a restore, this chooses the devices of new tensors."""
    has_other_ranks: bool = False
    """Whether this is a restore by one process of several."""
    warned: set[str] = field(default_factory=set)

    def nested(self, checkpoint: Checkpoint, options: Options) -> LoadContext:
        return dataclasses.replace(self, checkpoint=checkpoint, options=options, at=(), outer=self)

    @functools.cached_property
    def importer(self) -> Importer:
        if self.outer:
            return self.outer.importer.renewed(self.options)
        folder = self.checkpoint.local_folder
        # What came with a step of a run is as foreign as what lies in it.
        if folder and layout.step_numbers([Entry(folder.name, True)]):
            folder = folder.parent
        files, code = self.checkpoint.files, self.checkpoint.manifest.code
        importer = Importer(self.options, self.packages, folder, code and StoredCode(files, code))
        if any(path.endswith(layout.RECORD_SUFFIX) for path in files.listing):
            importer.expected = self.checkpoint.manifest.classes
        return importer

    def about_changed_code(self) -> str:
        """Name the classes in use whose source is not what saved them. Empty if there are none."""
        manifest = self.checkpoint.manifest
        if not (changed := changed_among(self.importer.found, manifest.sources)):
            return ""
        commit = manifest.provenance and manifest.provenance.commit
        saved = f"this was saved, at commit {commit[:12]}" if commit else "this was saved"
        return f"The code of {listed(changed)} has changed since {saved}, so results may differ."

    def release(self) -> None:
        """At the end of a call, after which no node can be used."""
        if self.outer is None:
            self.placement = None
            self.checkpoint.records.release()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warn(message)
