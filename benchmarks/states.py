"""What gets saved."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

Tensors = dict[str, torch.Tensor]


def gpt2(layers: int = 6, fill: Callable[..., torch.Tensor] = torch.rand) -> Tensors:
    """GPT-2's tensors with Adam's two moments: 0.98 GB at six layers, and 85 MB more for each further one."""
    width = 768
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in matrices.items():
            shapes[f"h.{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"h.{layer}.{name}.bias"] = (columns * width,)
        for name in ("ln_1.weight", "ln_1.bias", "ln_2.weight", "ln_2.bias"):
            shapes[f"h.{layer}.{name}"] = (width,)
    parts = ("model", "exp_avg", "exp_avg_sq")
    return {f"{part}.{name}": fill(shape) for part in parts for name, shape in shapes.items()}


def small(count: int = 20_000, fill: Callable[..., torch.Tensor] = torch.rand) -> Tensors:
    return {f"tensor.{number}": fill(1024) for number in range(count)}


def floats(count: int = 1_000_000) -> list[float]:
    draw = random.Random(0).random
    return [draw() for _ in range(count)]


def replay(count: int = 100_000) -> deque[tuple[Any, ...]]:
    """A DQN's memory: an observation, an action, a reward, the next observation, and whether that ends it."""
    draw = np.random.default_rng(0).random
    return deque((draw(4, np.float32), at % 4, draw(), draw(4, np.float32), False) for at in range(count))


@dataclass
class Transition:
    action: int
    reward: float


def transitions(count: int = 100_000) -> list[Transition]:
    return [Transition(at % 4, reward) for at, reward in enumerate(floats(count))]


def linked(count: int) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = [{"previous": None}]
    while len(items) < count:
        items.append({"previous": items[-1]})
    return items


def vocabulary(first_id: int = 0) -> dict[str, int]:
    return {f"word{number}": first_id + number for number in range(1_000_000)}


def windows(seed: int = 0) -> torch.Tensor:
    """3.2 GB of elements over 0.8 MB of memory."""
    return torch.rand(200_000, generator=torch.Generator().manual_seed(seed)).unfold(0, 4096, 1)


def encoder(layers: int = 12, width: int = 768) -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 12, 4 * width) for _ in range(layers)))


def with_adamw(model: nn.Module) -> dict[str, Any]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    state = {"model": model, "optimizer": torch.optim.AdamW(trained, foreach=False)}
    step(state)
    return state


def mostly_frozen() -> dict[str, Any]:
    """1 GB, of which the trained head and its moments are 5%."""
    return with_adamw(nn.Sequential(encoder(34).requires_grad_(False), nn.Linear(768, 5500)))


def step(state: dict[str, Any]) -> None:
    optimizer = state["optimizer"]
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.full_like(parameter, 0.1)
    optimizer.step()
    optimizer.zero_grad()


def state_dicts(state: dict[str, Any]) -> dict[str, Any]:
    """The form that the peers take."""
    return {name: each.state_dict() if hasattr(each, "state_dict") else each for name, each in state.items()}


def flat(value: Any, prefix: str = "") -> Tensors:
    """Only the tensors, which is all that safetensors takes."""
    if hasattr(value, "state_dict"):
        return flat(value.state_dict(), prefix)
    if isinstance(value, dict):
        return {name: each for key in value for name, each in flat(value[key], f"{prefix}{key}.").items()}
    return {prefix.removesuffix("."): value} if isinstance(value, torch.Tensor) else {}


def check(found: Any, expected: Any) -> None:
    found, expected = flat(found), flat(expected)
    if found.keys() != expected.keys() or not all(torch.equal(found[name], expected[name]) for name in found):
        raise AssertionError("What was loaded is not what was saved.")


def check_values(found: Any, expected: Any) -> None:
    """Of all that a state holds, where `check` looks only at its tensors."""
    if not _is_same(found, expected):
        raise AssertionError("What was loaded is not what was saved.")


def _is_same(found: Any, expected: Any) -> bool:
    if type(found) is not type(expected):
        return False
    if isinstance(found, dict):
        return list(found) == list(expected) and all(map(_is_same, found.values(), expected.values()))
    if isinstance(found, list | tuple | deque):
        return len(found) == len(expected) and all(map(_is_same, found, expected))
    if isinstance(found, np.ndarray):
        return (found.dtype, found.shape, found.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    return torch.equal(found, expected) if isinstance(found, torch.Tensor) else bool(found == expected)
