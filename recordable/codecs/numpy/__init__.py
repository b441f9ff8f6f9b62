"""NumPy's types."""

from __future__ import annotations

import numpy as np

from recordable.codecs.numpy import arrays, dtypes, generators, subclasses
from recordable.codecs.python.callables import GlobalCodec
from recordable.engine.registry import Priority, route
from recordable.trust.allowlist import allow

allow(
    "numpy",
    "|".join(kind.__name__ for kind in np.sctypeDict.values()),
    "|".join(name for name, value in vars(np).items() if isinstance(value, np.ufunc)),
    "mean|median|sum|prod|min|max|std|var|clip|round",
)
# Its functions are not Python's kind.
route(GlobalCodec(), when=lambda cls: cls in (np.ufunc, type(np.mean)), priority=Priority.RULE)
