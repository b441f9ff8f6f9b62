"""Let a live object take on the state of its twin, which its own `load` has built.

The two are walked side by side. Parts of one class are paired, and the live one is filled. Whatever has no such
counterpart is taken over from the twin. Afterwards nothing may refer to a part of the twin that was paired.
"""

from __future__ import annotations

import argparse
import gc
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from recordable.codecs.python.container_match import base_of, new_immutable, refill_from
from recordable.codecs.python.entries import match_unsaved
from recordable.codecs.python.generators import GeneratorCodec
from recordable.codecs.python.identity import is_of_the_process, says_who
from recordable.codecs.python.state import attributes_of, native_base, set_attributes
from recordable.engine.codec import ArrayCodec, Codec, Matcher
from recordable.engine.elements import Elements
from recordable.engine.live import (
    are_equal,
    is_array,
    is_state,
    is_trained,
    is_unchanged,
    reachable,
)
from recordable.engine.placement import Moves, device_of
from recordable.engine.plan import Assemble, Entries, Keep, Overwrite, TakeOver, Turn, Update, Value
from recordable.engine.registry import codec_by_type, codec_for
from recordable.errors import raise_if_out_of_memory
from recordable.format.nodes import PLAIN
from recordable.format.tags import Kind
from recordable.names import package_of
from recordable.paths import TreePath

_CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class _Disagreement(Exception):
    """The live object cannot become like its twin."""


@dataclass(eq=False)
class _Pair:
    live: Any
    twin: Any
    path: TreePath
    outer: _Pair | None
    updates: list[Update] = field(default_factory=list)


def adopt(
    live: Any,
    twin: Any,
    path: TreePath,
    matcher: Matcher,
    is_wanted: Callable[[Any, Any], bool] = lambda live, twin: True,
) -> bool:
    """Add the operations that make the wanted parts of `live` like `twin`, or return False if none can."""
    try:
        pairs = _Adoption(matcher.adopted).run(live, twin, path)
    except Exception as error:  # The objects' own code may fail too, as a lazy weight's shape does.
        raise_if_out_of_memory(error)
        return False
    matcher.adopted.update((_identity(each.live), each.twin) for each in pairs)
    matcher.defer(_add_updates, pairs, is_wanted, matcher)
    return True


def _add_updates(pairs: list[_Pair], is_wanted: Callable[[Any, Any], bool], matcher: Matcher) -> None:
    """A part that is also an entry of its own is restored as that: the twin's may be a mere new one."""
    skipped, wanted = set[_Pair](), set[_Pair]()
    for pair in pairs:
        if pair.outer and (pair.outer in skipped or matcher.is_spoken_for(pair.live)):
            skipped.add(pair)
        elif pair.outer in wanted or is_wanted(pair.live, pair.twin):
            wanted.add(pair)
            for update in pair.updates:
                matcher.add(update)
            match_unsaved(pair.live, _only_live(pair, matcher), pair.path, matcher)


def _only_live(pair: _Pair, matcher: Matcher) -> list[str]:
    """Libraries mark modules, optimizers and tensors with flags of their own, so there only state counts."""
    codec, live = _codec_of(pair.live), attributes_of(pair.live)
    return [
        name
        for name in sorted(live.keys() - attributes_of(pair.twin).keys())
        if not codec.is_bookkeeping(pair.live, name)
        and (codec.tag == "object" or matcher.holds.state(live[name]))
    ]


class _Adoption:
    def __init__(self, adopted: Mapping[Hashable, Any]) -> None:
        self._adopted = adopted
        """The twins that other objects' parts take on, since this one may share some."""
        self._by_elements: dict[Elements, Elements] = {}
        self._by_twin: dict[int, _Pair] = {}
        self._by_live: dict[int, _Pair] = {}
        self._taken: list[Any] = []
        self._displaced: list[Any] = []

    def run(self, live: Any, twin: Any, path: TreePath) -> list[_Pair]:
        queue = deque([_Pair(live, twin, path, None)])
        while queue:
            if self._accepts(pair := queue.popleft()):
                self._by_twin[id(pair.twin)] = self._by_live[id(pair.live)] = pair
            elif not (isinstance(pair.twin, tuple) and isinstance(pair.live, tuple)):
                continue
            for inner in _inside(pair):  # A module's names say more than an optimizer's positions.
                (queue.appendleft if _is_in_module(inner) else queue.append)(inner)
        if id(twin) not in self._by_twin:
            raise _Disagreement
        moves = _moves_among(pairs := list(self._by_live.values()))
        for pair in pairs:
            count = len(self._taken)
            pair.updates += self._updates(pair)
            pair.updates += self._moving(self._taken[count:], pair, moves)
        if self._refers_to_twin() or any(map(self._loses_weights, self._displaced)):
            raise _Disagreement
        return pairs

    def _accepts(self, pair: _Pair) -> bool:
        live, twin = pair.live, pair.twin
        if live is twin or id(twin) in self._by_twin or _class_of(live) is not _class_of(twin):
            return False
        if earlier := self._by_live.get(id(live)):  # A `load` that forgets a tie gives two equal weights.
            if is_array(live) and are_equal(earlier.twin, twin):
                self._by_twin[id(twin)] = earlier
            return False
        if (other := self._adopted.get(_identity(live))) is not None and not is_unchanged(other, twin):
            return False
        if not isinstance(_codec_of(live), ArrayCodec):
            return _can_be_filled(twin)
        if _form(live) != _form(twin) and live.ndim and 0 not in live.shape:
            raise _Disagreement
        return _form(live) == _form(twin) and self._can_hold(live, twin)

    def _can_hold(self, live: Any, twin: Any) -> bool:
        """An expanded array cannot, nor a second one over the same memory, as in an uncopied `state_dict`."""
        if not getattr(getattr(live, "flags", None), "writeable", True):
            return False
        if not ((ours := _elements(live)) and (theirs := _elements(twin))):
            return True
        is_expanded = 0 in ours.layout.strides and ours.layout.strides != theirs.layout.strides
        return not is_expanded and self._by_elements.setdefault(ours, theirs) == theirs

    def _updates(self, pair: _Pair) -> Iterator[Update]:
        live, twin, path, codec = pair.live, pair.twin, pair.path, _codec_of(pair.live)
        if isinstance(codec, GeneratorCodec):
            yield Update(path, live, codec.set, (codec.get(twin),))
            return
        if isinstance(codec, ArrayCodec):
            yield Overwrite(path, live, codec.copy_into, (twin,), elements=_elements(live))
        elif isinstance(live, _CONTAINERS):
            yield Update(path, live, _refill, (self._entries(_items(live), _items(twin), path), twin))
        current, attributes = attributes_of(live), _attributes(twin)
        if attributes and not codec.is_generator:
            current = {name: value for name, value in current.items() if name in attributes}
            yield Update(path, live, set_attributes, (self._entries(current, attributes, path),))

    def _moving(self, taken: list[Any], pair: _Pair, moves: Moves) -> Iterator[Update]:
        """The twin may be on other devices. What is taken over from it follows its neighbours from there."""
        if all(old == new for old, new in moves.all):
            return
        parts = [each for each in reachable(taken, enters_state=True) if id(each) not in self._by_live]
        destinations = [
            (each, new)
            for each in filter(is_array, parts)
            if (old := device_of(each)) and (new := moves.near(old, (None, *pair.path)))
        ]
        if destinations and isinstance(codec := _codec_of(destinations[0][0]), ArrayCodec):
            holders = [*parts, *(each.live for each in _outwards(pair))]
            yield Update(pair.path, holders, codec.move, (destinations,), Turn.COMPLETE)

    def _entries(self, current: dict[Any, Any], loaded: dict[Any, Any], path: TreePath) -> Entries:
        values = {}
        for key, twin in loaded.items():
            key = self._by_twin[id(key)].live if id(key) in self._by_twin else self._take(key)
            old = None if is_array(key) else current.get(key)
            values[key] = self._value(old, twin, (*path, key))
        self._displaced += [value for key, value in current.items() if key not in values]
        return Entries(values)

    def _value(self, old: Any, twin: Any, path: TreePath) -> Value:
        if twin is old or (type(twin) in PLAIN and type(old) in PLAIN):
            return Keep(twin)
        if type(twin) is type(old) and (_codec_of(old).tag == "torch.device" or is_of_the_process(old)):
            return Keep(old)
        if pair := self._by_twin.get(id(_unwrapped(twin))):
            if pair.live is _unwrapped(old):
                return Keep(old)
            new = pair.live
        elif isinstance(twin, tuple) and not attributes_of(twin):
            items = self._entries(_items(old) if isinstance(old, tuple) else {}, _items(twin), path)
            return Assemble(_tuple_like, (twin, items))
        elif type(twin) is types.MethodType and (pair := self._by_twin.get(id(twin.__self__))):
            return Keep(types.MethodType(twin.__func__, pair.live))
        elif type(twin) is weakref.ref and (pair := self._by_twin.get(id(twin()))):
            return Keep(weakref.ref(pair.live))
        else:
            new = self._take(twin)
        self._displaced.append(old)
        return TakeOver(new, path, old)

    def _take(self, twin: Any) -> Any:
        self._taken.append(twin)
        return twin

    def _refers_to_twin(self) -> bool:
        stack, seen = list(self._taken), set[int]()
        while stack:
            value = stack.pop()
            if type(value) in PLAIN or id(value) in seen or isinstance(value, type | types.ModuleType):
                continue
            if id(value) in self._by_twin:
                return True
            seen.add(id(value))
            if isinstance(value, types.FunctionType):  # Its globals are no more the twin's than ours.
                stack += value.__closure__, value.__defaults__, value.__kwdefaults__
            elif id(value) not in self._by_live:
                stack += [value()] if isinstance(value, weakref.ref) else gc.get_referents(value)
        return False

    def _loses_weights(self, old: Any) -> bool:
        lost = (each for each in reachable(old) if id(_unwrapped(each)) not in self._by_live)
        return any(is_trained(each) or is_state(each, counts_arrays=False) for each in lost)


def _moves_among(pairs: list[_Pair]) -> Moves:
    """Scalars tell nothing, since they may stay on the CPU. The paths get a first step, as all have one owner."""
    moves = Moves()
    for pair in (each for each in pairs if is_array(each.live) and each.live.ndim):
        if (old := device_of(pair.twin)) and (new := device_of(pair.live)):
            moves.note(old, new, (None, *pair.path))
    return moves


def _outwards(pair: _Pair | None) -> Iterator[_Pair]:
    while pair:
        yield pair
        pair = pair.outer


def _inside(pair: _Pair) -> Iterator[_Pair]:
    live, twin = pair.live, pair.twin
    if _codec_of(live).tag == "numpy.generator":
        yield _Pair(live.bit_generator, twin.bit_generator, pair.path, pair)
    outer = pair.outer if isinstance(twin, tuple) else pair
    for current, loaded in ((_items(live), _items(twin)), (attributes_of(live), _attributes(twin))):
        for key, value in loaded.items():
            if type(value) not in PLAIN and key in current:
                yield _Pair(_unwrapped(current[key]), _unwrapped(value), (*pair.path, key), outer)


def _is_in_module(pair: _Pair | None) -> bool:
    """Whether it is a module, one of its tables, or a weight in those."""
    for _ in range(3):
        if pair is None:
            return False
        if _codec_of(pair.live).declared.kind is Kind.MODULE:
            return True
        pair = pair.outer
    return False


def _can_be_filled(twin: Any) -> bool:
    """Whether all its state is in its attributes and items, and stays good when the twin itself is freed."""
    cls: Any = type(twin)
    codec = _codec_of(twin)
    if codec.is_generator or cls in (*_CONTAINERS, *_NAMESPACES):
        return True
    is_python = native_base(cls) in (object, *_CONTAINERS, *_NAMESPACES)
    is_ordinary = codec.declared.kind in (Kind.OBJECT, Kind.MODULE, Kind.CONTAINER)
    has_finalizer = hasattr(cls, "__del__") or any(
        getattr(each, "__callback__", None).__class__ is weakref.finalize
        for each in weakref.getweakrefs(twin)
    )
    is_standard = package_of(getattr(cls, "__module__", "")) in sys.stdlib_module_names - {"__main__"}
    return (
        is_python
        and is_ordinary
        and cls.__hash__ in (None, object.__hash__)
        and not (has_finalizer or is_standard)
    )


def _codec_of(value: Any) -> Codec:
    codec = codec_for(type(value))
    return codec_by_type(type(value)) if codec.declared.kind is Kind.CUSTOM_SAVE else codec


def _class_of(value: Any) -> type:
    return _codec_of(value).stored_class(value)


def _unwrapped(value: Any) -> Any:
    return codec_for(type(value)).unwrap(value)


def _elements(value: Any) -> Elements | None:
    return codec.elements_of(value) if isinstance(codec := _codec_of(value), ArrayCodec) else None


def _identity(value: Any) -> Hashable:
    return _elements(value) or id(value)


def _form(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, getattr(array, "is_meta", None), getattr(array, "layout", None)


def _items(value: Any) -> dict[Any, Any]:
    if not isinstance(value, (*_CONTAINERS, tuple)):
        return {}
    if isinstance(value, set):
        return dict.fromkeys(value)
    base = base_of(type(value))
    return dict(base.items(value) if isinstance(value, dict) else enumerate(base.__iter__(value)))


def _attributes(twin: Any) -> dict[str, Any]:
    """The live hooks stay, with their handles: they are code, and the twin's are bound to the twin.

    So does whatever says who this process is.
    """
    codec, attributes = _codec_of(twin), attributes_of(twin)
    return {
        name: each for name, each in attributes.items() if not (codec.is_hook(name) or says_who(twin, name))
    }


def _refill(live: Any, items: dict[Any, Any], twin: Any) -> None:
    limit = twin.maxlen if isinstance(twin, deque) else None
    refill_from(live, items if isinstance(live, dict | set) else items.values(), limit)


def _tuple_like(twin: Any, items: dict[int, Any]) -> Any:
    return new_immutable(type(twin), list(items.values()))
