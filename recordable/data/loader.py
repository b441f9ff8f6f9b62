"""A data loader that can stop at any batch and carry on from there in another process."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from torch.utils.data import DataLoader, IterableDataset

from recordable.codecs.python.stateful import stored_as_state
from recordable.data.cautions import warn_if_stream_is_skipped
from recordable.data.indexed import IndexedSource
from recordable.data.iteration import Iteration
from recordable.data.order import order_of
from recordable.data.position import Position, Split
from recordable.data.progress import Progress
from recordable.data.samplers import epoch_set_on
from recordable.data.source import NoSource, Source
from recordable.data.streamed import StreamedSource
from recordable.data.trainers import is_fabric_setting_up
from recordable.data.views import BatchSamplerView, SamplerView, batch_sampler_view, sampler_view
from recordable.errors import MismatchError
from recordable.logs import warn
from recordable.tracebacks import short_traceback

_POSITION_KEYS = tuple(field.name for field in fields(Position))


if TYPE_CHECKING:
    _Base = DataLoader[Any]  # So that code which is annotated for one, as Fabric's is, accepts this.
else:
    _Base = object


class _Arguments(TypedDict, total=False):
    """The keywords of `DataLoader`, for type checkers."""

    batch_size: int | None
    shuffle: bool | None
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Any] | None
    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    pin_memory: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], object] | None
    multiprocessing_context: Any
    generator: Any
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory_device: str
    in_order: bool


class _Setting:
    """Reads as the `DataLoader`'s attribute of that name. Unlike a property, it lets a subclass set its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: ResumableLoader | None, owner: type) -> Any:
        return self if loader is None else getattr(loader._plain, self._name)


@stored_as_state
class ResumableLoader(_Base):
    """Like `DataLoader`, but iterating continues from a position that can be saved and restored.

    Pass your experiment's seed as `seed`. Unlike a `DataLoader`, this loader ignores `torch.manual_seed`, so
    all runs that leave `seed` out get the same shuffling and the same augmentations.

    The order depends only on the seed and the epoch. The Python, NumPy and torch random numbers that a sample
    draws depend only on those and on its index. Reading leaves the global RNG state unchanged. A `DataLoader`'s
    settings, such as `batch_size` and `sampler`, can be read as attributes.

    Args:
        dataset: A map-style dataset, or an iterable one if torchdata is installed.
        *positional: As for `DataLoader`, starting with `batch_size` and `shuffle`.
        seed: Sets the shuffling and each sample's randomness. Use the same one on every rank. A restore
            replaces it with the saved one.
        split: `(rank, world_size)`, the share of each epoch to read. The default is this process's
            rank in the default process group, if there is one; `(0, 1)` reads everything.
        **arguments: As for `DataLoader`.

    Raises:
        ValueError: `split` names no rank, or `in_order` is false.
        UnsupportedError: The dataset is iterable and torchdata is not installed, or it is an `IterDataPipe`.

    Example:
        >>> loader = recordable.ResumableLoader(range(6), batch_size=2, shuffle=True, seed=7)
        >>> next(iter(loader))
        tensor([1, 2])
        >>> recordable.save(loader, "exp")
        >>> loader = recordable.ResumableLoader(range(6), batch_size=2, shuffle=True, seed=7)
        >>> report = recordable.restore(loader, "exp")
        >>> list(loader)
        [tensor([4, 3]), tensor([5, 0])]
    """

    # transformers.Trainer builds a `DataLoader` from these to resume, with a default for any that is missing.
    batch_size = _Setting()
    collate_fn = _Setting()
    drop_last = _Setting()
    multiprocessing_context = _Setting()
    num_workers = _Setting()
    persistent_workers = _Setting()
    pin_memory = _Setting()
    prefetch_factor = _Setting()
    timeout = _Setting()
    worker_init_fn = _Setting()

    @short_traceback
    def __init__(
        self,
        dataset: Any,
        *positional: Any,
        seed: int = 0,
        split: tuple[int, int] | None = None,
        **arguments: Unpack[_Arguments],
    ) -> None:
        if split is not None and not 0 <= split[0] < split[1]:
            raise ValueError(f"split is (rank, world_size), with 0 <= rank < world_size, but got {split}")
        given = inspect.signature(DataLoader).bind(dataset, *positional, **arguments).arguments
        if not given.get("in_order", True):
            raise ValueError("in_order=False makes the order depend on timing, so it cannot be resumed")
        if is_stream := isinstance(dataset, IterableDataset):
            # Each epoch starts new workers: they must learn its number, and begin as a resumed run's would.
            given["persistent_workers"] = False
        # It is never iterated. It checks the arguments, and fills in their defaults.
        self._plain = plain = DataLoader(**given)
        if plain.generator is not None:
            seed += plain.generator.initial_seed()
        share, shuffle = Split(*split) if split else None, bool(given.get("shuffle"))

        self._dataset = vars(self)["dataset"] = dataset  # Fabric's wrapper copies what is in `vars`.
        self._progress = Progress(operator.index(seed))
        self._order = order = None if is_stream else order_of(plain, shuffle=shuffle, split=share)
        self._source: Source = StreamedSource(plain, share) if order is None else IndexedSource(plain, order)

    @classmethod
    def _holding(cls, state: Mapping[str, Any]) -> Self:
        """A loader that has the position in `state`, but no dataset to read."""
        holder = cls.__new__(cls)
        holder._dataset = None
        holder._progress = Progress(seed=0)
        holder._source = NoSource(state["order"], state["dataset_length"])
        holder.load_state_dict(state)
        return holder

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Fabric takes only a `DataLoader`. Other frameworks must not see one, or they would rebuild it."""
        return DataLoader if is_fabric_setting_up() else type(self)

    @property
    def dataset(self) -> Any:
        """The dataset that was passed to the constructor."""
        if isinstance(self._dataset, IterableDataset):
            warn_if_stream_is_skipped()
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._dataset = vars(self)["dataset"] = dataset

    @cached_property
    def sampler(self) -> SamplerView:  # type: ignore[override]
        """A sampler that yields this rank's indices in the loader's order. Its `set_epoch` is the loader's."""
        return sampler_view(self._plain, self._order, self._progress)

    @cached_property
    def batch_sampler(self) -> BatchSamplerView | None:  # type: ignore[override]
        """A sampler that yields this rank's batches of indices in the loader's order."""
        return batch_sampler_view(self._plain, self._order, self._progress)

    @property
    def epoch(self) -> int:
        """The current epoch. It advances when a loop over the loader ends by itself, and with `set_epoch`."""
        return self._progress.current.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration read this epoch from its start, even if the previous one stopped early.

        Trainers call this or `sampler.set_epoch`, which is the same. A loop that exhausts the loader needs
        neither. The first call after a restore keeps the restored position, unless it names a later epoch.

        Args:
            epoch: The number of the epoch. A loop that counts from 0 again after a restore is taken to count
                on from the restored epoch.

        Raises:
            TypeError: `epoch` is not an integer.

        Example:
            >>> loader = recordable.ResumableLoader(range(6), batch_size=2)
            >>> for epoch in range(2):
            ...     loader.set_epoch(epoch)
            ...     print(loader.epoch, next(iter(loader)))
            0 tensor([0, 1])
            1 tensor([0, 1])
        """
        self._progress.announce(epoch)

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch, wherever the position is."""
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """The rest of the current epoch."""
        return Iteration(self._source, self._progress, epoch_set_on(getattr(self, "_plain", None)))

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep attributes of its own under these names.
        if type(self) is ResumableLoader and name in inspect.signature(DataLoader).parameters:
            warn(f"Setting {name} has no effect on what a ResumableLoader reads. Pass it to the constructor.")
        super().__setattr__(name, value)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded. Prefetched batches do not count.

        Returns:
            A dict of the position, and of what is needed to check that it still applies.

        Example:
            >>> loader = recordable.ResumableLoader(range(6), batch_size=2)
            >>> batches = list(loader)
            >>> loader.state_dict()["epoch"]
            1
        """
        source, ahead_of = self._source, self._progress.ahead_of
        position = source.to_store(self._progress.current)
        state = {**asdict(position), "order": source.order, "dataset_length": source.dataset_length}
        return state if ahead_of is None else state | {"ahead_of": ahead_of}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. Existing iterators continue from there too.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The dataset has shrunk, or the position is within an epoch and the dataset has
                grown or the order is of another kind.

        Example:
            >>> loader = recordable.ResumableLoader(range(6), batch_size=2)
            >>> start, first = loader.state_dict(), next(iter(loader))
            >>> loader.load_state_dict(start)
            >>> next(iter(loader))
            tensor([0, 1])
        """
        if differences := self._differences(state):
            raise MismatchError(
                f"The loader cannot continue from this state: {'; '.join(differences)}.",
                remedy="Build it as it was when saved, or leave it out of the restore to start the data afresh.",
            )
        position = self._source.from_store(_position_in(state), state["order"], state["dataset_length"])
        self._progress.restore(position, state.get("ahead_of"))

    def _differences(self, state: Mapping[str, Any]) -> list[str]:
        """Why `load_state_dict` would refuse `state`; empty if it wouldn't."""
        if missing := [key for key in (*_POSITION_KEYS, "order", "dataset_length") if key not in state]:
            return [f"the state lacks {', '.join(missing)}, so it is not a ResumableLoader's"]
        source, position, found = self._source, _position_in(state), []
        was, now = state["dataset_length"], source.dataset_length
        has_grown = was is not None and now is not None and now > was
        if was != now and not has_grown:
            found.append(f"the dataset's length was {was} and is {now}")
        if has_grown and position.offset and not source.has_used_up(position, was):
            found.append(f"it is within an epoch, and the dataset's length was {was} and is {now}")
        if position.offset and state["order"] != source.order:
            found.append(f"it is within an epoch, whose order was {state['order']!r} and is {source.order!r}")
        return found

    @property
    def _iterator(self) -> Any:
        """A `DataLoader`'s name for its persistent workers, by which Lightning stops them after a fit.

        A subclass may keep something of its own under that name.
        """
        if type(self) is ResumableLoader and isinstance(self._source, IndexedSource):
            return self._source.loader._iterator
        return vars(self).get("_iterator")

    @_iterator.setter
    def _iterator(self, iterator: Any) -> None:
        if type(self) is ResumableLoader and isinstance(self._source, IndexedSource):
            self._source.loader._iterator = iterator
        else:
            vars(self)["_iterator"] = iterator


def _position_in(state: Mapping[str, Any]) -> Position:
    return Position(**{key: state[key] for key in _POSITION_KEYS})
