"""A loader's `sampler` and `batch_sampler`, through which programs announce epochs and read the order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from torch.utils.data import DataLoader, DistributedSampler

from recordable.data.cautions import warn_if_skipped_unannounced
from recordable.data.order import Order
from recordable.data.position import Position
from recordable.data.progress import Progress
from recordable.data.trainers import is_fabric_setting_up


class SamplerView:
    """Stands for a `DataLoader`'s sampler, but yields this rank's share of the loader's own order.

    Everything else goes to that sampler. So does `isinstance`, since programs often call `set_epoch` only
    on a `DistributedSampler`.
    """

    _sampler: Any
    _order: Order | None
    """`None` for a sampler that has no say in the order, such as that of an iterable dataset."""
    _progress: Progress

    def __init__(self, sampler: Any, order: Order | None, progress: Progress, /, **members: Any) -> None:
        vars(self).update(_sampler=sampler, _order=order, _progress=progress, **members)

    def set_epoch(self, epoch: int) -> None:
        """The same as the loader's `set_epoch`."""
        self._progress.announce(epoch)

    def __len__(self) -> int:
        return len(self._sampler if self._order is None else self._order)

    def __iter__(self) -> Iterator[Any]:
        """The whole epoch, wherever the position is in it. The position does not move."""
        if self._order is None:
            return cast(Iterator[Any], iter(self._sampler))
        warn_if_skipped_unannounced(self._progress)
        start = self._progress.upcoming
        return (self._item(step.indices) for step in self._order.steps(Position(start.seed, start.epoch)))

    def _item(self, indices: list[Any]) -> Any:
        return indices[0]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Fabric would build a new loader around any other sampler, but this loader splits itself.
        return DistributedSampler if is_fabric_setting_up() else type(self._sampler)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Such as `__setstate__`, which is looked up before there is a sampler.
            raise AttributeError(name)
        return getattr(self._sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._sampler, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)


class BatchSamplerView(SamplerView):
    def _item(self, indices: list[Any]) -> Any:
        return indices


def sampler_view(plain: DataLoader[Any], order: Order | None, progress: Progress) -> SamplerView:
    # Beside a batch sampler that it was given, a `DataLoader` has a sampler that it never reads.
    is_read = plain.batch_sampler is None or plain.batch_size is not None
    return SamplerView(plain.sampler, _unbatched(order) if is_read else None, progress)


def batch_sampler_view(
    plain: DataLoader[Any], order: Order | None, progress: Progress
) -> BatchSamplerView | None:
    if plain.batch_sampler is None:
        return None
    inner = getattr(plain.batch_sampler, "sampler", None)
    members = {} if inner is None else {"sampler": SamplerView(inner, _unbatched(order), progress)}
    return BatchSamplerView(plain.batch_sampler, order, progress, **members)


def _unbatched(order: Order | None) -> Order | None:
    return None if order is None or order.batched else replace(order, batch_size=1, drop_last=False)
