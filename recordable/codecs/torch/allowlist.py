"""The functions of torch on the default allowlist. Its classes are listed in `trust.allowlist`."""

from __future__ import annotations

from recordable.codecs.torch import private
from recordable.trust.allowlist import allow

_FUNCTIONS = set(private.tensor_function_names()) - {"from_file", "frombuffer"}

allow(
    "torch",
    "|".join(sorted(_FUNCTIONS)),
    rf"functional\.({'|'.join(sorted(_FUNCTIONS))})",
    rf"(_C\.TensorBase|Tensor)\.({'|'.join(sorted(_FUNCTIONS))})",
    r"_C\._(nn|linalg|special|fft)\.[a-z]\w*",
    r"nn\.(functional|init)\.\w+",
    r"utils\.data\._utils\.collate\.default_(collate|convert)",
    r"utils\.checkpoint\.checkpoint",
)
