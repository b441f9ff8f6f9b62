"""Which names a load would refuse, for display, without importing torch or any stored class.

A package's allowlist comes with its codecs, which import the package. So the save notes which names
are on no list. That note decides nothing: loading checks every name for itself.
"""

from __future__ import annotations

from pathlib import Path

from recordable.errors import RebuildError
from recordable.format.manifest import Manifest
from recordable.names import package_of
from recordable.settings import resolve
from recordable.trust.allowlist import is_allowlisted
from recordable.trust.importer import Importer


def is_off_the_allowlist(name: str) -> bool:
    """Whether the name belongs in the manifest's note."""
    try:
        return not is_allowlisted(name)
    except ImportError:  # A list that cannot be loaded allows nothing.
        return True


def needing_trust(manifest: Manifest, folder: Path | None = None) -> list[str]:
    """The names that this program would have to pass as `trusted`. `folder` is the checkpoint's, if local."""
    importer = Importer(resolve(), manifest.packages, folder)

    def needs_trust(name: str) -> bool:
        try:
            return not importer.is_trusted(name)
        except RebuildError:  # It is not here. What came from no distribution was the saver's own code.
            return package_of(name) in manifest.packages

    return list(filter(needs_trust, manifest.unvetted))
