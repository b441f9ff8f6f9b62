"""A strict comparison that shares no code with the library: types, order, bits and identity."""

import array
import collections
import enum
import functools
import struct
import types

import numpy as np
import torch

import recordable
from tests.codecs import kinds

NOTHING_TO_REPORT = recordable.RestoreReport()


def copy_of(value, **keywords):
    return recordable.loads(recordable.dumps(value), **keywords)


def restored(target, value, folder, **keywords):
    """Save `value`, restore it into `target`, and return the report."""
    recordable.save(value, folder, replace=True)
    return recordable.restore(target, folder, **keywords)


def bits(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.itemsize == 1:
        tensor = tensor.view(torch.uint8)
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor)
    return dense.view(torch.uint8).numpy().tobytes()


def assert_same(expected, actual):
    _Comparison().check(expected, actual, "")


class _Comparison:
    def __init__(self):
        self._forward, self._backward = {}, {}

    def check(self, a, b, path):
        assert type(a) is type(b), f"{path}: {type(a)} became {type(b)}"
        if self._was_met(a, b, path):
            return
        left, right = _parts(a), _parts(b)
        if left is None:
            assert _value(a) == _value(b), f"{path}: {a!r} became {b!r}"
            return
        assert list(left) == list(right), f"{path}: {list(left)} became {list(right)}"
        for name in left:
            self.check(left[name], right[name], f"{path}/{name}")

    def _was_met(self, a, b, path):
        """Mutable objects must correspond one to one."""
        is_mutable = isinstance(a, list | dict | set | bytearray | collections.deque | np.ndarray)
        is_mutable |= hasattr(a, "__dict__") or isinstance(a, kinds.Slotted)
        if not is_mutable or isinstance(a, tuple | enum.Enum | types.MethodType | kinds.Frozen):
            return False
        if id(a) in self._forward:
            assert self._forward[id(a)][1] is b, f"{path}: a shared object was split"
            return True
        assert id(b) not in self._backward, f"{path}: two objects were merged"
        self._forward[id(a)] = self._backward[id(b)] = a, b
        return False


def _parts(value):
    if isinstance(value, type | types.FunctionType | enum.Enum):
        return None
    parts = {f".{name}": each for name, each in sorted(getattr(value, "__dict__", {}).items())}
    if isinstance(value, torch.Tensor):
        facts = value.dtype, tuple(value.shape), value.requires_grad, value.device
        return parts | {"facts": facts, "bits": bits(value)}
    if isinstance(value, np.ndarray):
        content = tuple(value.ravel().tolist()) if value.dtype.hasobject else _elements(value)
        return {"facts": (value.dtype, value.shape, np.isfortran(value)), "content": content}
    if isinstance(value, dict):
        parts["factory"] = getattr(value, "default_factory", None)
        for index, (key, item) in enumerate(value.items()):
            parts |= {f"key {index}": key, f"value {index}": item}
        return parts
    if isinstance(value, set | frozenset):
        return parts | dict(enumerate(sorted(value, key=repr)))
    if isinstance(value, list | tuple | collections.deque):
        return parts | dict(enumerate(value)) | {"maxlen": getattr(value, "maxlen", None)}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    slots = {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if name[0] != "_"}
    if isinstance(value, str | int | float):
        slots["value"] = repr(value) if parts else None
    return {name: each for name, each in (parts | slots).items() if parts or each is not None} or None


def _elements(array):
    """The padding of a structured dtype or of a long double holds no value."""
    return repr(array.tolist()) if array.dtype.names or array.dtype.char in "gG" else array.tobytes()


def _value(value):
    if type(value) is float:
        return struct.pack("d", value)
    if isinstance(value, np.dtype):
        return value, value.isalignedstruct
    if isinstance(value, np.generic):
        return value.dtype, _elements(np.asarray(value))
    if type(value) is int or isinstance(value, array.array):
        return value, getattr(value, "typecode", None)
    has_own_repr = type(value).__repr__ is not object.__repr__
    return repr(value) if has_own_repr else None
