"""Libraries that replace a layer's `forward` for one call, and then put the method back as an attribute."""

from __future__ import annotations

from types import MethodType
from typing import Any


def without_undone_patch(module: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Such an attribute changes nothing, but it would need trust, and a new layer would differ by it."""
    forward = state.get("forward")
    is_undone = isinstance(forward, MethodType) and forward == MethodType(type(module).forward, module)
    return {name: value for name, value in state.items() if not (is_undone and name == "forward")}
