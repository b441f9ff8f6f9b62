"""The one table of dtypes: what torch, NumPy and safetensors call each, and its size."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple


class DType(NamedTuple):
    code: str
    """Its name in safetensors."""
    bits: int
    torch: str | None
    numpy: str | None = None
    packed: int = 1
    """How many values of safetensors make one element of torch."""


_TABLE = (
    DType("BOOL", 8, "bool", "|b1"),
    DType("F4", 4, "float4_e2m1fn_x2", packed=2),
    DType("F6_E2M3", 6, None),
    DType("F6_E3M2", 6, None),
    DType("F8_E4M3", 8, "float8_e4m3fn"),
    DType("F8_E4M3FNUZ", 8, "float8_e4m3fnuz"),
    DType("F8_E5M2", 8, "float8_e5m2"),
    DType("F8_E5M2FNUZ", 8, "float8_e5m2fnuz"),
    DType("F8_E8M0", 8, "float8_e8m0fnu"),
    DType("BF16", 16, "bfloat16"),
    DType("C64", 64, "complex64", "<c8"),
    *(DType(f"F{bits}", bits, f"float{bits}", f"<f{bits // 8}") for bits in (16, 32, 64)),
    *(
        DType(
            f"{kind[0].upper()}{bits}",
            bits,
            f"{kind}{bits}",
            f"{'|' if bits == 8 else '<'}{kind[0]}{bits // 8}",
        )
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    ),
)

BY_CODE = {each.code: each for each in _TABLE}
BY_NAME = {name: each for each in _TABLE for name in (each.torch, each.numpy) if name}
"""By torch's name, and by NumPy's type string."""

_NUMPY = re.compile(r"([<>|=])([a-zA-Z])([0-9]{1,18})(\[\w+\])?")
_NUMPY_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


def display_name(dtype: Any) -> str:
    """Return torch's name for a stored dtype, also for those of NumPy that have one."""
    if not isinstance(dtype, str):
        return "structured"
    if (match := _NUMPY.fullmatch(dtype)) and match[1] != ">" and match[2] in _NUMPY_KINDS:
        return f"{_NUMPY_KINDS[match[2]]}{int(match[3]) * 8}"
    return "bool" if dtype == "|b1" else dtype


@functools.lru_cache(maxsize=256)
def itemsize(dtype: str) -> int:
    """Return the bytes of one element. The dtypes that safetensors lacks have their size in their name."""
    if known := BY_NAME.get(dtype):
        return known.bits * known.packed // 8
    if match := _NUMPY.fullmatch(dtype):
        return int(match[3]) * (4 if match[2] == "U" else 1)
    bits = re.search(r"[0-9]{1,3}", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
