"""Eight `cuda` devices for a machine that has none. `device.cpp` says how they behave.

There is one stream, and no cuDNN, NCCL, autograd or pinned memory. Installing them cannot be undone, so it
happens only in a process whose environment names the library.
"""

import ctypes
import enum
import os
import types

import torch

VARIABLE = "RECORDABLE_TEST_STAND_IN"
DEVICES = range(8)

_USED, _PEAK, _LIMIT, _ALLOCATIONS, _COUNTERS = range(5)
_library = ctypes.CDLL(os.environ[VARIABLE]) if VARIABLE in os.environ else None
IS_INSTALLED = _library is not None


class Counter(enum.IntEnum):
    WAITS = 0
    """Synchronizations, and blocking copies to or from the host."""
    UNALIGNED = 1
    """Blocking copies to a host address that is no multiple of 4."""
    MOST_COPYING = 3
    """Threads in a blocking copy at one time."""
    PAUSE_MICROSECONDS = 4
    """Set it to make each of those take so long."""
    PENDING = 5
    """Non-blocking copies that nothing has waited for yet."""

    def get(self):
        return _library.get_number(_COUNTERS, self)

    def set(self, value):
        _library.set_number(_COUNTERS, self, value)


def reset():
    """Start all counts again."""
    for counter in Counter:
        counter.set(0)


def allocations(index):
    return _library.get_number(_ALLOCATIONS, index)


def limit_memory(nbytes):
    """Of the current device. 0 is no limit."""
    _library.set_number(_LIMIT, _library.current_device(), nbytes)


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _library.current_device() if index is None else index


def _install():
    _library.get_number.restype = ctypes.c_long
    _library.set_number.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_long

    def number(table):
        return lambda device=None: _library.get_number(table, _index(device))

    def current_stream(device=None):
        return types.SimpleNamespace(
            device=torch.device("cuda", _index(device)), synchronize=_library.synchronize
        )

    replacements = {
        "_initialized": True,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda call, **_: call(),
        "init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: len(DEVICES),
        "current_device": lambda: _index(None),
        "set_device": lambda device: _library.set_device(_index(device)),
        "current_stream": current_stream,
        "synchronize": lambda device=None: _library.synchronize(),
        "is_current_stream_capturing": lambda: False,
        "memory_allocated": number(_USED),
        "max_memory_allocated": number(_PEAK),
        "reset_peak_memory_stats": lambda: _library.set_number(_PEAK, _index(None), number(_USED)()),
        "default_generators": tuple(torch.Generator() for _ in DEVICES),
    }
    vars(torch.cuda).update(replacements)
    for name in replacements.keys() & vars(torch.cuda.random).keys():
        setattr(torch.cuda.random, name, replacements[name])
    torch.backends.cudnn.enabled = False
    _ignore_pinning()
    _copy_storages_as_tensors()


def _ignore_pinning():
    from torch.utils._device import _device_constructors

    _device_constructors()  # `with torch.device(...)` caches this set, which needs the real `torch.empty`.
    empty = torch.empty
    torch.empty = lambda *sizes, pin_memory=False, **keywords: empty(*sizes, **keywords)


def _copy_storages_as_tensors():
    """For `deepcopy` and `torch.load`, where torch would ask for the real CUDA allocator."""
    clone = torch.UntypedStorage.clone

    def copied(storage, device):
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.to(device, copy=True).untyped_storage()

    torch.UntypedStorage.clone = lambda self: copied(self, self.device) if self.is_cuda else clone(self)
    torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: copied(self, device)


if IS_INSTALLED:
    _install()
