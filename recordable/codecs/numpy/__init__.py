"""NumPy's types."""

import numpy as np

from recordable.codecs.numpy import arrays, dtypes, generators
from recordable.codecs.python.callables import GlobalCodec
from recordable.engine.codec import add
from recordable.trust.vetted import vet

__all__ = ["arrays", "dtypes", "generators"]

vet(
    "numpy",
    "|".join(kind.__name__ for kind in np.sctypeDict.values()),
    "|".join(name for name, value in vars(np).items() if isinstance(value, np.ufunc)),
    "mean|median|sum|prod|min|max|std|var|clip|round",
)
add(GlobalCodec(), when=lambda cls: cls in (np.ufunc, type(np.mean)))  # Its functions are not Python's kind.
