"""JSON that every parser accepts: writing it, reading it, and checking that it has the expected form."""

from __future__ import annotations

import itertools
import json
import math
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

from recordable.errors import UnsupportedError

MAX_BYTES = 1 << 30
"""The largest manifest or record description that is written or read."""

MAX_DEPTH = 100
"""How deeply objects may nest."""

Form: TypeAlias = Any
"""What a JSON value has to be: of a type, or `object` for any; one of a tuple of forms; `[form]` for a list of
those, or `[first, second, ...]` for exactly these items; `{str: form}` for an object of those, or
`{"name": form, ...}` for one with at least these fields."""

_DEEPEST = 6 * MAX_DEPTH  # No object takes more levels of JSON than that.
_BRACKETS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_LARGEST_INDENTED = 100_000  # Indenting is several times slower, and nobody reads a longer file by eye.


def dumps(value: object, name: str) -> bytes:
    text = json.dumps(value, allow_nan=False, ensure_ascii=False, check_circular=False, separators=(",", ":"))
    check_size(len(text), name)
    if len(text) <= _LARGEST_INDENTED:
        text = _indent(value, "\n")
    data = text.encode(errors="backslashreplace") + b"\n"  # For a lone surrogate, that is JSON's own escape.
    check_size(len(data), name)
    return data


def check_size(at_least: int, name: str) -> None:
    if at_least > MAX_BYTES:
        raise UnsupportedError(
            f"{name} would pass 1 GiB of JSON.", file=name, remedy="Keep bulk data in tensors or arrays."
        )


_one_line = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def _indent(value: object, newline: str) -> str:
    """Like `indent=1`, but what fits on a line stays on it."""
    text = _one_line(value)
    if len(text) <= 120:
        return text
    inner = newline + " "
    if isinstance(value, dict):
        lines = [f"{_one_line(key)}: {_indent(item, inner)}" for key, item in value.items()]
        return "{" + inner + f",{inner}".join(lines) + newline + "}"
    if isinstance(value, list) and isinstance(value[0], dict | list):
        return "[" + inner + f",{inner}".join([_indent(item, inner) for item in value]) + newline + "]"
    return text


def loads(data: bytes | bytearray, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Raises `ValueError` for any fault of the data. A `RecursionError` means that the caller's stack is full."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(data.decode(), object_hook=object_hook, parse_constant=refuse)
    except RecursionError:
        steps = (_BRACKETS.get(byte, 0) for byte in _STRING.sub(b"", data))
        if all(depth <= _DEEPEST for depth in itertools.accumulate(steps)):
            raise
        raise ValueError("it nests too deeply") from None


def conforms(value: Any, form: Form) -> bool:
    kind = type(form)
    if kind is type:
        return type(value) is form or form is object
    if kind is tuple:
        return any(conforms(value, each) for each in form)
    if type(value) is not kind:
        return False
    if kind is list:
        forms = form * len(value) if len(form) == 1 else form
        return len(forms) == len(value) and all(map(conforms, value, forms))
    if str in form:
        return all(conforms(item, form[str]) for item in value.values())
    return all(name in value and conforms(value[name], each) for name, each in form.items())


def from_plain(value: object, place: str, depth: int = 0) -> Any:
    """Metadata and metrics as JSON, which anyone can read without importing anything."""
    if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and is_text(value):
        return value
    if isinstance(value, numbers.Integral) and int(value).bit_length() < 1024:  # Others read it as a float.
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$": "float", "value": repr(float(value))}
    if depth < MAX_DEPTH and isinstance(value, list | tuple):
        return [from_plain(item, f"{place}/{index}", depth + 1) for index, item in enumerate(value)]
    if depth < MAX_DEPTH and isinstance(value, Mapping) and all(map(is_plain_key, value)):
        return {key: from_plain(item, f"{place}/{key}", depth + 1) for key, item in value.items()}
    raise UnsupportedError(
        f"{place} is a {type(value).__name__} that JSON cannot hold.",
        path=place,
        remedy="Use numbers, strings, lists and dicts with string keys here, and save anything else as part of "
        "the state.",
    )


def to_plain(node: Any, depth: int = 0) -> Any:
    """The inverse of `from_plain`. Raises only `ValueError`."""
    if depth > MAX_DEPTH:
        raise ValueError("it nests too deeply")
    if isinstance(node, list):
        return [to_plain(item, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: to_plain(item, depth + 1) for key, item in node.items()}
    if node.get("value") not in ("nan", "inf", "-inf"):
        raise ValueError("a key starts with $")
    return float(node["value"])


def is_text(string: str) -> bool:
    """False for the lone surrogates that `os.fsdecode` can leave, which UTF-8 cannot hold."""
    try:
        return string.isascii() or bool(string.encode())
    except UnicodeEncodeError:
        return False


def size_of_text(string: str) -> int:
    return len(string if string.isascii() else string.encode(errors="surrogatepass"))


def is_plain_key(key: object) -> bool:
    return type(key) is str and key[:1] != "$" and (key.isascii() or is_text(key))
