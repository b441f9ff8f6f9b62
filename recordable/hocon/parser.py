"""pyhocon's parser, with every include handed to the caller. All use of its internals is here."""

from __future__ import annotations

import codecs
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

from pyhocon import ConfigFactory, ConfigParser, ConfigTree, config_parser
from pyparsing import ParseBaseException, ParserElement

from recordable.errors import CorruptError, NotFoundError, RecordableError

# pyhocon changes pyparsing's process-wide idea of white space while it runs.
_LOCK = threading.RLock()


def parse_hocon(
    text: str,
    name: str,
    *,
    find: Callable[[str], list[Path]],
    load: Callable[[Path], Any],
    refuse: Callable[[str], NoReturn] | None,
    resolve: bool,
) -> Any:
    """Parse one file into a tree or a list.

    `find` gives the files that an include means, and `load` parses one of them. `refuse` is called for
    a URL or package include; without it, pyhocon follows these.
    """

    def include(target: str | Path, required: bool, **_: object) -> Any:
        paths = [target] if isinstance(target, Path) else find(target)  # A Path is a match of a glob.
        if required and not paths:
            raise NotFoundError(
                f"{name} requires {target!r}, which does not exist.", file=name, remedy="Check that include."
            )
        return load(paths[0]) if paths else []

    class Parser(ConfigParser):  # type: ignore[misc]
        @classmethod
        def resolve_package_path(cls, target: str) -> Any:
            return refuse(target) if refuse else super().resolve_package_path(target)

    def fetch(url: str, **options: Any) -> Any:
        return refuse(url) if refuse else ConfigFactory.parse_URL(url, **options)

    # pyhocon has no hook for includes, and patching its module would affect its other users. So run its
    # code with a private copy of its globals, in which the names that reach files and URLs are ours.
    original = ConfigParser.parse.__func__
    names = vars(config_parser) | {
        "ConfigFactory": SimpleNamespace(parse_file=include, parse_URL=fetch),
        "glob": lambda pattern, **_: find(pattern) or [pattern],  # pyhocon crashes on an empty list.
    }
    parse = FunctionType(original.__code__, names, argdefs=original.__defaults__)

    with _LOCK, parse_errors(name):
        white_space = ParserElement.DEFAULT_WHITE_CHARS
        try:
            return parse(Parser, text, resolve=resolve)
        finally:
            ParserElement.set_default_whitespace_chars(white_space)  # pyhocon skips this on an error.


def require_tree(parsed: Any, name: str) -> ConfigTree:
    if not isinstance(parsed, ConfigTree):
        raise CorruptError(
            f"Cannot use {name} as a config: it holds a list.", file=name, remedy="Put the list under a key."
        )
    return parsed


@contextmanager
def parse_errors(name: str) -> Iterator[None]:
    try:
        yield
    except RecordableError:
        raise
    except Exception as error:  # Bad input makes pyhocon raise nearly any built-in error.
        raise CorruptError(f"Cannot parse {name}: {_cause(error)}.", file=name) from error


def decode(data: bytes, name: str) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with parse_errors(name):
        text = data.decode("utf-16" if wide else "utf-8-sig")
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def _cause(error: Exception) -> str:
    if isinstance(error, ParseBaseException):
        # Its own message can spell out pages of grammar.
        found = error.line[error.column - 1 :][:30]
        where = f"line {error.lineno}, column {error.column}"
        return f"invalid HOCON at {where}, " + (f"near {found!r}" if found else "where the line ends")
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return f"line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8"
    if isinstance(error, RecursionError):
        return "its values, includes or substitutions are nested too deeply"
    return f"{type(error).__name__}: {error}".rstrip(".")
