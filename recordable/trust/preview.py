"""Which names a load would refuse, for display, without importing torch or any stored class.

A package's vetted list comes with its codecs, which import the package. So the save notes which names
are on no list. That note decides nothing: loading checks every name for itself.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from recordable.checkpoint.manifest import Manifest
from recordable.errors import RebuildError
from recordable.names import package_of
from recordable.trust.importer import Importer
from recordable.trust.vetted import is_vetted


def unvetted(names: Iterable[str]) -> list[str]:
    """The note for the manifest."""
    left = set(names)
    for name in sorted(left):
        with suppress(ImportError):  # A list that cannot be loaded vets nothing.
            if is_vetted(name):
                left.remove(name)
    return sorted(left)


def needing_trust(manifest: Manifest, folder: Path | None = None) -> list[str]:
    """The names that this program would have to pass as `trusted`. `folder` is the checkpoint's, if local."""
    importer = Importer(manifest.packages, folder)

    def needs_trust(name: str) -> bool:
        try:
            return not importer.is_trusted(name)
        except RebuildError:  # It is not here. What came from no distribution was the saver's own code.
            return package_of(name) in manifest.packages

    return list(filter(needs_trust, manifest.unvetted))
