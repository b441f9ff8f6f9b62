"""Keep the cloud clients off Python's global random generator.

They draw from it for the pause before a retry. The training draws from it too, so an outage would change the result
of a seeded job, and a resumed job would differ from an unbroken one.
"""

from __future__ import annotations

import functools
import importlib.util
import random
import sys
from types import ModuleType

_CLIENTS = (
    "aiohttp.",
    "azure.",
    "botocore.",
    "gcsfs.",
    "google.api_core.",
    "google.auth.",
    "urllib3.",
)


def leave_global_generator_alone() -> None:
    """For the clients that are imported by now."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_CLIENTS) and getattr(module, "__dict__", {}).get("random") is random:
            vars(module)["random"] = _second_random()
    if standard := sys.modules.get("botocore.retries.standard"):  # it has the function as a default argument
        init = standard.ExponentialBackoff.__init__
        init.__defaults__ = tuple(
            _second_random().random if each is random.random else each for each in init.__defaults__
        )


@functools.cache
def _second_random() -> ModuleType:
    """The `random` module once more, with a generator of its own."""
    spec = random.__spec__
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
