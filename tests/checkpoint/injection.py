"""A store that goes wrong at a chosen operation."""

import errno
from contextlib import nullcontext, suppress

from stores import Location

READING = {"list", "list_trees", "stat", "peek", "read"}
NEEDING_ROOM = {"write", "publish", "duplicate", "make_folder"}
CHANGING = NEEDING_ROOM | {"delete", "delete_file", "delete_tree", "move"}
OPERATIONS = READING | CHANGING | {"sync", "lock", "cancel_uploads"}


class Crash(BaseException):
    """The process is gone: no later operation of its own reaches the store."""


class WatchedStore:
    """Passes each operation to `around(name, call, arguments)`, one at a time so that they can be numbered."""

    threads = 1

    def __init__(self, inner, around):
        self._inner, self._around = inner, around

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        return (lambda *arguments: self._around(name, member, arguments)) if name in OPERATIONS else member


def watched(location, around):
    return Location(WatchedStore(location.store, around), location.path)


def logged(location):
    """The location, and the list that will hold each operation on it with its arguments."""
    log = []

    def around(name, call, arguments):
        log.append((name, *arguments))
        return call(*arguments)

    return watched(location, around), log


def without_locks(location):
    """As on a network mount."""
    return watched(
        location, lambda name, call, arguments: nullcontext(False) if name == "lock" else call(*arguments)
    )


def faulty(location, fault, at):
    """The location, with one of the faults below at the operation of that number."""
    count, has_crashed = -1, False

    def around(name, call, arguments):
        nonlocal count, has_crashed
        count += 1
        if has_crashed:
            raise Crash
        if fault is full_disk and count >= at and name in NEEDING_ROOM:
            raise OSError(errno.ENOSPC, "No space left on device")
        if count != at or fault is full_disk:
            return call(*arguments)
        try:
            return fault(name, call, arguments, location.store)
        except Crash:
            has_crashed = True
            raise

    return watched(location, around)


def crash_before(name, call, arguments, store):
    raise Crash


def crash_after(name, call, arguments, store):
    call(*arguments)
    raise Crash


def crash_within(name, call, arguments, store):
    """Leave half of what an operation that is not atomic does."""
    path = arguments[0]
    if name == "write":
        store.write(path, 3, [memoryview(b"cut")])
    elif name == "publish" and store.local_path(path):
        store.write(f"{path}.tmp", 3, [memoryview(b"cut")])
    elif name == "delete_tree":
        for entry in [entry for entry in Location(store, path).walk() if not entry.is_folder][::2]:
            store.delete(f"{path}/{entry.name}")
    raise Crash


def failure(name, call, arguments, store):
    raise OSError(errno.EIO, "Input/output error")


def false_failure(name, call, arguments, store):
    """The operation takes effect, but its answer is lost."""
    call(*arguments)
    raise OSError(errno.EIO, "Input/output error")


def interruption(name, call, arguments, store):
    with suppress(OSError):
        call(*arguments)
    raise KeyboardInterrupt


def full_disk(name, call, arguments, store):
    """From this operation on, whatever needs room fails."""


def short_read(name, call, arguments, store):
    raise EOFError(f"{arguments[0]} ends early")


APPLIES_TO = {
    crash_before: OPERATIONS,
    crash_after: OPERATIONS,
    crash_within: {"write", "publish", "delete_tree"},
    failure: OPERATIONS,
    false_failure: CHANGING,
    interruption: CHANGING,
    full_disk: NEEDING_ROOM,
    short_read: {"read"},
}
