"""Which tensors a piece of code computes from each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Lineage(TorchFunctionMode):
    """Inside its block, all tensors that meet in an operation, as arguments or results, join one family."""

    def __init__(self) -> None:
        super().__init__()
        self._elders: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        founders = list({self._founder(each): None for each in _tensors_in([args, kwargs, result])})
        self._elders.update((each, founders[0]) for each in founders[1:])
        return result

    def founder(self, tensor: torch.Tensor) -> int:
        """A number that all members of a family have in common."""
        return id(self._founder(tensor))

    def _founder(self, tensor: torch.Tensor) -> torch.Tensor:
        while tensor in self._elders:
            tensor = self._elders[tensor]
        return tensor


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)
