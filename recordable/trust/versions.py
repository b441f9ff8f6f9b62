"""When a package has changed too much since a save to be relied on without a word."""

from __future__ import annotations

from recordable.format.manifest import Package
from recordable.trust.origins import installed

_significant: dict[str, int] = {}


def watch_version(package: str, parts: int) -> None:
    """Warn when the first `parts` numbers of the version differ, rather than the major one alone."""
    _significant[package] = parts


def version_warning(package: str, saved: Package | None) -> str | None:
    if saved is None or package == "recordable" or (present := installed(package)) is None:
        return None
    parts = _significant.get(package, 1)
    if saved.version.split(".")[:parts] == present.version.split(".")[:parts]:
        return None
    return (
        f"This was saved with {saved.distribution} {saved.version}, and {present.version} is installed. "
        "Check the loaded objects' results, or install the version that saved them."
    )
