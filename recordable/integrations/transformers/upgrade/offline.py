"""Run the library's constructors on stored values, which must not lead them to a hub, a file or other code."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants

from recordable.engine.global_rng import generators_preserved

_lock = threading.RLock()


@contextmanager
def offline() -> Iterator[None]:
    """Some constructors look up a backbone or fetch a kernel, and take no `local_files_only`."""
    with _lock, generators_preserved():
        was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
        try:
            yield
        finally:
            constants.HF_HUB_OFFLINE = was_offline
