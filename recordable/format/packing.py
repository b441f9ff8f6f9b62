"""The bulk of a record, kept in a binary file beside it: long lists of numbers, and strings that recur.

It is the last step in writing a record and the first in reading one, so nothing else ever meets a `packed` node.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from recordable.format.strict_json import conforms, size_of_text

PACKED = "packed"
MANY_ITEMS = 1000
"""A shorter list stays readable JSON."""
WORTH_SHARING = 256 << 10
"""Until their repeats take this many bytes, strings stay readable too."""

_LONG_TEXT = 100
"""A shorter string takes little more room than a mention of it would."""
_TEXT = "utf-8"
_NUMBERS = ("<f8", "<i4", "<i8")
_STORED = {"file": str, "as": str, "bytes": [int, int]}


class Packer:
    """Changes a record's JSON in place, and collects the bytes for its file."""

    def __init__(self, file: str) -> None:
        self.parts: list[memoryview] = []
        self.size = 0
        self.text_bytes = 0
        """What the mentions of the packed strings would have taken."""
        self.is_used = False
        self._file = file
        self._mentions = defaultdict[str, list[tuple[Any, Any]]](list)
        self._long_keys: set[str] = set()

    def pack(self, document: dict[str, Any]) -> None:
        waiting: list[Any] = [document]
        while waiting:
            waiting += self._pack_inside(waiting.pop())
        repeated = {text: places for text, places in self._mentions.items() if len(places) > 1}
        if sum(size_of_text(text) * (len(places) - 1) for text, places in repeated.items()) < WORTH_SHARING:
            return
        for text, places in repeated.items():
            node = self._stored(_TEXT, data := memoryview(text.encode(errors="surrogatepass")))
            self.text_bytes += len(data) * len(places)
            for holder, key in places:
                holder[key] = node

    def _pack_inside(self, holder: Any) -> list[Any]:
        """Return the lists and dicts that are still to be looked into."""
        if type(holder) is dict and "$" not in holder and self._repeats_a_key(holder):
            pairs = [[key, holder.pop(key)] for key in list(holder) if key != "$id"]
            holder |= {"$": PACKED, "pairs": pairs}
            self.is_used = True
            return pairs
        inside = []
        for key, value in holder.items() if type(holder) is dict else enumerate(holder):
            kind = type(value)
            if kind is str and len(value) >= _LONG_TEXT:
                self._mentions[value].append((holder, key))
            elif kind is list and len(value) >= MANY_ITEMS and (node := self._numbers(value)):
                holder[key] = node
                inside += node.get("others", ())
            elif kind is list or kind is dict:
                inside.append(value)
        return inside

    def _repeats_a_key(self, fields: dict[str, Any]) -> bool:
        long_keys = {key for key in fields if len(key) >= _LONG_TEXT}
        repeats = not self._long_keys.isdisjoint(long_keys)
        self._long_keys |= long_keys
        return repeats

    def _numbers(self, items: list[Any]) -> dict[str, Any] | None:
        """A few items may be of another kind, as a NaN is among losses."""
        kinds = set(map(type, items))
        if not kinds & {int, float}:
            return None
        kind, others = kinds.pop(), []
        if kinds:
            ((kind, count),) = Counter(map(type, items)).most_common(1)
            if kind not in (int, float) or count < 0.9 * len(items):
                return None
            others = [[index, item] for index, item in enumerate(items) if type(item) is not kind]
            items = [item if type(item) is kind else 0 for item in items]
        import numpy as np

        numbers = np.fromiter(items, "<f8" if kind is float else "<i8", len(items))
        if kind is int and numbers.min() >= -(1 << 31) and numbers.max() < 1 << 31:
            numbers = numbers.astype("<i4")
        node = self._stored(numbers.dtype.str, numbers.view(np.uint8).data)
        return node | {"others": others} if others else node

    def _stored(self, form: str, data: memoryview) -> dict[str, Any]:
        node = {"$": PACKED, "file": self._file, "as": form, "bytes": [self.size, len(data)]}
        self.parts.append(data)
        self.size, self.is_used = self.size + len(data), True
        return node


class Unpacker:
    """For the time that one record is being parsed. Raises `ValueError` for any fault of the data."""

    def __init__(self, read: Callable[[str], bytearray]) -> None:
        self._read = read
        self.files: dict[str, memoryview] = {}
        self._unclaimed: dict[str, int] = {}
        self._texts: dict[tuple[str, int, int], str] = {}

    def unpack(self, fields: dict[str, Any]) -> Any:
        """Return the list, string or dict that a node stands for; None if this release does not know its form."""
        if conforms(fields, {"pairs": [[str, object]]}):
            return dict(fields["pairs"])
        if not conforms(fields, _STORED) or fields["as"] not in (_TEXT, *_NUMBERS):
            return None
        place = (fields["file"], *fields["bytes"])
        if fields["as"] != _TEXT:
            return _numbers(self._claim(*place), fields["as"], fields.get("others", []))
        if place not in self._texts:
            self._texts[place] = str(self._claim(*place), _TEXT, "surrogatepass")
        return self._texts[place]

    def _claim(self, file: str, offset: int, size: int) -> memoryview:
        """No more is unpacked than the file holds, so a small checkpoint cannot fill the memory."""
        if file not in self.files:
            self.files[file] = memoryview(self._read(file))
            self._unclaimed[file] = len(self.files[file])
        self._unclaimed[file] -= size
        if min(offset, size, self._unclaimed[file], len(self.files[file]) - offset - size) < 0:
            raise ValueError(f"it claims bytes that {file} does not have")
        return self.files[file][offset : offset + size]


def _numbers(data: memoryview, dtype: str, others: Any) -> list[Any]:
    import numpy as np

    items: list[Any] = np.frombuffer(data, dtype).tolist()
    if not (conforms(others, [[int, object]]) and all(0 <= index < len(items) for index, _ in others)):
        raise ValueError("an item lies outside its packed list")
    for index, node in others:
        items[index] = node
    return items
