"""The names that load unasked, although they are not the user's own code."""

from __future__ import annotations

import re

from recordable.families import load_family
from recordable.names import package_of

_patterns: dict[str, list[re.Pattern[str]]] = {}


def vet(package: str, *patterns: str) -> None:
    """Allow the names below a top-level package that a regular expression matches in full.

    Keep each to a narrow family whose members cannot unpickle, run code, or reach files or the network.
    """
    _patterns.setdefault(package, []).extend(re.compile(rf"{package}\.(?:{each})") for each in patterns)


def is_vetted(name: str) -> bool:
    load_family(package_of(name))
    return any(pattern.fullmatch(name) for pattern in _patterns.get(package_of(name), ()))


vet(
    "builtins",
    "object|bool|int|float|complex|str|bytes|list|tuple|dict|set|frozenset",
    "abs|all|any|len|max|min|pow|round|sorted|sum",
    r"str\.(lower|upper|casefold|split|strip)",
)
vet("collections", "OrderedDict|defaultdict|Counter|deque|ChainMap|UserDict|UserList")
vet("types", "SimpleNamespace")
vet("argparse", "Namespace")
vet("uuid", "UUID|SafeUUID")
vet("math", r"[a-z]\w*")
vet("_operator", "add|sub|mul|matmul|truediv|floordiv|mod|pow|neg|abs|lt|le|eq|ne|ge|gt|getitem")
vet("recordable", r"[A-Z]\w*")
