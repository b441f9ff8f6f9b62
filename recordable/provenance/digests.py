"""A digest of the source of a class or function, which comments, formatting and Python's version do not change."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

from recordable.format.manifest import checksum
from recordable.names import MAIN
from recordable.provenance.drift import behaviour, edited_functions, functions_of, with_bases
from recordable.provenance.running import own_file, source_in
from recordable.provenance.source import Definition, Source


def digests_of(named: Mapping[str, object]) -> dict[str, str]:
    """For those that are the user's own, and have a source."""
    return {name: digest for name, obj in sorted(named.items()) if (digest := _digest(obj))}


def changed_among(named: Mapping[str, object], saved: Mapping[str, str]) -> list[str]:
    now = digests_of({name: obj for name, obj in named.items() if name in saved})
    return [name for name, digest in now.items() if digest != saved[name]]


def _digest(obj: Any) -> str | None:
    """That of a class covers the user's own base classes too."""
    own, *inherited = map(_own_digest, with_bases(obj))
    return own and _hashed([own, *filter(None, inherited)])


def _own_digest(obj: Any) -> str | None:
    module = sys.modules.get(getattr(obj, "__module__", ""))
    file = own_file(module)
    if module is None or not (file or module.__name__ in MAIN) or not hasattr(obj, "__qualname__"):
        return None
    codes = tuple(each.__code__ for each in functions_of(obj))
    source = source_in(file, module) if file else _cell(codes[0].co_filename) if codes else None
    if source and file and edited_functions(source, module, obj):
        # The source that it runs is lost. No source has this digest, so a later load warns.
        return _hashed(repr(behaviour(code)) for code in codes)
    return _of_definition(source, obj.__qualname__, codes) if source else None


def _cell(name: str) -> Source:
    """A notebook leaves the text of each cell with `linecache`."""
    return _source("".join(linecache.getlines(name)).encode())


_source = functools.lru_cache(maxsize=256)(Source)


@functools.lru_cache(maxsize=4096)
def _of_definition(source: Source, name: str, codes: Sequence[CodeType]) -> str | None:
    if not (written := source.definitions.get(name)):
        return None
    around = (each for each in written if any(_holds(each, code) for code in codes))
    try:
        return _hashed([repr(_meaning(next(around, written[-1]), without="name"))])
    except RecursionError:  # Hundreds of `elif`s or terms in a row.
        return None


def _holds(definition: Definition, code: CodeType) -> bool:
    first = min(each.lineno for each in (definition, *definition.decorator_list))
    return first <= code.co_firstlineno <= (definition.end_lineno or 0)


def _meaning(node: object, without: str = "") -> object:
    """A tree as lists. Empty fields are left out, since each Python adds some, and so are docstrings."""
    if isinstance(node, list):
        return [_meaning(each) for each in node if not _says_nothing(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 puts empty strings between the parts.
        return ["f", *(_meaning(each) for each in node.values if getattr(each, "value", None) != "")]
    if isinstance(node, ast.AST):
        fields = ((name, _meaning(value)) for name, value in ast.iter_fields(node) if name != without)
        return [type(node).__name__, *(field for field in sorted(fields) if field[1] not in (None, []))]
    return node


def _says_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _hashed(texts: Iterable[str]) -> str:
    return checksum(text.encode() for text in texts)
