"""The functions of torch that load unasked. Its classes are listed in `trust.vetted`."""

from __future__ import annotations

from recordable.codecs.torch import private
from recordable.trust.vetted import vet

_FUNCTIONS = set(private.tensor_function_names()) - {"from_file", "frombuffer"}

vet(
    "torch",
    "|".join(sorted(_FUNCTIONS)),
    rf"functional\.({'|'.join(sorted(_FUNCTIONS))})",
    rf"(_C\.TensorBase|Tensor)\.({'|'.join(sorted(_FUNCTIONS))})",
    r"_C\._(nn|linalg|special|fft)\.[a-z]\w*",
    r"nn\.(functional|init)\.\w+",
    r"utils\.data\._utils\.collate\.default_(collate|convert)",
    r"utils\.checkpoint\.checkpoint",
)
