"""Run a command until it exits or standard input closes, then end every process that it started, and no other.

This file is a program of its own. So all of its children come from the command, and it still does its job if the
check is killed. It ends them with SIGKILL, since a script may answer a gentler signal by requeuing itself.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_TICK = 0.02
# These free the shared memory of the processes that they outlive, and then exit by themselves.
_CLEANERS = (b"resource_tracker", b"torch_shm_manager")
_SECONDS_FOR_CLEANERS = 5


def keep(command: Sequence[str]) -> int:
    """Return the command's exit status, as a shell would give it."""
    if sys.platform == "linux":  # Orphans become our children, also those in a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike SIG_IGN, the command does not inherit this.
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 126
    while process.poll() is None and not select.select([sys.stdin], [], [], _TICK)[0]:
        pass
    process.kill()
    status = process.wait()
    if sys.platform == "linux":
        _end_orphans()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    return status if status >= 0 else 128 - status


def _end_orphans() -> None:
    """Parents go first, so that no launcher restarts a worker. A child's id is ours until we have reaped it."""
    deadline = time.monotonic() + _SECONDS_FOR_CLEANERS
    while children := _children():
        for child, command_line in children.items():
            if time.monotonic() > deadline or not any(name in command_line for name in _CLEANERS):
                os.kill(child, signal.SIGKILL)
            os.waitpid(child, os.WNOHANG)
        time.sleep(_TICK)


def _children() -> dict[int, bytes]:
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just exited.
            _state, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found[int(folder.name)] = (folder / "cmdline").read_bytes()
    return found


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
