"""How a plugin loads what an earlier version of its library saved, where the stored structure no longer fits."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from recordable.engine.codec import Decoder
from recordable.engine.context import LoadContext
from recordable.format.records import Node, Tagged
from recordable.format.scan import Requirements
from recordable.plugins import load_plugin
from recordable.trust.origins import installed


@dataclass(frozen=True)
class Upgrade:
    """Another way to build one node's object. The stored tree stays as it is."""

    parts: Sequence[Node]
    """All that `build` decodes. These are checked and read, instead of what the node holds."""
    build: Callable[[], Any]


Upgrader: TypeAlias = Callable[[Sequence[Tagged], Decoder], Mapping[int, Upgrade]]
"""Takes the nodes that name a class or a function, and gives the upgrades by the ids of their nodes."""

_upgraders: dict[str, Upgrader] = {}


def add_upgrader(package: str, upgrader: Upgrader) -> None:
    _upgraders[package] = upgrader


def upgrades_for(needs: Requirements, decoder: Decoder) -> dict[int, Upgrade]:
    """Ask the plugin of each package that is newer now. Where the versions are equal, no node is looked at."""
    upgraders = [_upgraders[package] for package in upgraded_among(needs.packages, decoder.context)]
    return {key: each for upgrader in upgraders for key, each in upgrader(needs.named, decoder).items()}


def upgraded_among(packages: Iterable[str], context: LoadContext) -> list[str]:
    """Those that are newer now, and whose models are known to change with the version."""
    found = []
    for package in sorted(packages):
        with suppress(ImportError):  # Whatever needs the package says what to install.
            if earlier_version(package, context) and load_plugin(package) and package in _upgraders:
                found.append(package)
    return found


def earlier_version(package: str, context: LoadContext) -> tuple[int, ...] | None:
    """Return the major and minor version that saved the checkpoint, if a later one is installed."""
    if (saved := context.packages.get(package)) is None or (present := installed(package)) is None:
        return None
    then, now = (tuple(map(int, re.findall(r"\d+", each.version)[:2])) for each in (saved, present))
    return then if then < now else None


def amended(node: Tagged, decoder: Decoder, amend: Callable[[Any], None], **changes: Node) -> Upgrade:
    """Load the node as usual but for some fields, and then amend its object."""
    changed = node.with_fields(**changes)

    def build() -> Any:
        amend(obj := decoder.decode(changed))
        return obj

    return Upgrade([changed], build)
