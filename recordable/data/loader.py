"""A data loader that can stop at any batch and carry on from there in another process."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NoReturn, Protocol, Self

from torch.utils.data import IterableDataset

from recordable.codecs.python.stateful import stored_as_state
from recordable.data.indexed import IndexedSource
from recordable.data.position import Position, Split
from recordable.data.streamed import StreamedSource
from recordable.errors import MismatchError, RebuildError

# The DataLoader arguments that say what is in a batch. The others say how it is loaded.
_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "collate_fn")
_POSITION_KEYS = tuple(field.name for field in fields(Position))


@stored_as_state
class ResumableLoader:
    """Like `DataLoader`, but iterating continues from a position that can be saved and restored.

    The order derives from (seed, epoch), and each sample's Python, NumPy and torch randomness from
    (seed, epoch, index). The global RNG state is left as it was found.

    Args:
        dataset: A map-style dataset, or an iterable one if torchdata is installed.
        seed: The same on every rank. A restored state brings its own.
        split: `(rank, world_size)`, the share of each epoch to read. The default is this process's
            rank in the default process group, if there is one; `(0, 1)` reads everything.
        **arguments: As for `DataLoader`.

    Raises:
        ValueError: `split` names no rank, or `in_order` is false.
        UnsupportedError: The dataset is iterable and torchdata is not installed, or it is an `IterDataPipe`.

    Example:
        >>> loader = recordable.ResumableLoader(range(6), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> recordable.save(loader, "exp")
        >>> loader = recordable.ResumableLoader(range(6), batch_size=2)
        >>> report = recordable.restore(loader, "exp")
        >>> list(loader)
        [tensor([2, 3]), tensor([4, 5])]
    """

    def __init__(
        self, dataset: Any, *, seed: int = 0, split: tuple[int, int] | None = None, **arguments: Any
    ) -> None:
        if split is not None and not 0 <= split[0] < split[1]:
            raise ValueError(f"split is (rank, world_size), with 0 <= rank < world_size, but got {split}")
        if not arguments.pop("in_order", True):
            raise ValueError("in_order=False makes the order depend on timing, so it cannot be resumed")
        if (generator := arguments.pop("generator", None)) is not None:
            seed += generator.initial_seed()
        batching = {name: arguments.pop(name) for name in _BATCHING if name in arguments}
        source = StreamedSource if isinstance(dataset, IterableDataset) else IndexedSource

        self.dataset = dataset
        self._source: _Batches = source(dataset, Split(*split) if split else None, batching, arguments)
        self._move_to(Position(operator.index(seed)))

    @classmethod
    def _holding(cls, state: Mapping[str, Any]) -> Self:
        """A loader that has the position in `state`, but no dataset to read."""
        holder = cls.__new__(cls)
        holder.dataset = None
        holder._source = _NoSource(state["order"], state["dataset_length"])
        holder.load_state_dict(state)
        return holder

    @property
    def epoch(self) -> int:
        """How many iterations have been exhausted. Handing out the last batch doesn't yet count."""
        return self._position.epoch

    def __len__(self) -> int:
        """This rank's number of batches in a whole epoch, wherever the position is."""
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        return _Iteration(self)

    def state_dict(self) -> dict[str, Any]:
        """Give the position after the last batch that was handed out.

        Returns:
            A dict of the position, and of what is needed to check that it still applies.

        Example:
            >>> loader = recordable.ResumableLoader(range(6), batch_size=2)
            >>> batches = list(loader)
            >>> loader.state_dict()["epoch"]
            1
        """
        source = self._source
        return {**asdict(self._position), "order": source.order, "dataset_length": source.dataset_length}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a position. Iterators that are under way follow.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The dataset has another length, or the position is within an epoch of another order.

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
        self._move_to(Position(**{key: state[key] for key in _POSITION_KEYS}))

    def _differences(self, state: Mapping[str, Any]) -> list[str]:
        """Why `load_state_dict` would refuse `state`; empty if it wouldn't."""
        if missing := [key for key in (*_POSITION_KEYS, "order", "dataset_length") if key not in state]:
            return [f"the state lacks {', '.join(missing)}, so it is not a ResumableLoader's"]
        source, found = self._source, []
        if state["dataset_length"] != source.dataset_length:
            found.append(f"the dataset's length was {state['dataset_length']} and is {source.dataset_length}")
        if state["offset"] and state["order"] != source.order:
            found.append(f"it is within an epoch, whose order was {state['order']!r} and is {source.order!r}")
        return found

    def _move_to(self, position: Position) -> None:
        self._position = position
        # Identifies the one iteration whose prefetched batches follow on from the position.
        self._turn: object = None


class _Iteration:
    """Always yields the batch at the loader's position, whatever has moved that since the last one."""

    def __init__(self, loader: ResumableLoader) -> None:
        self._loader = loader
        self._batches: Iterator[tuple[Any, Position]] | None = self._start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader = self._loader
        if self._batches is None:
            raise StopIteration
        if loader._turn is not self._turn:
            self._batches = self._start()
        try:
            batch, loader._position = next(self._batches)
        except StopIteration:
            # Only now, not with the last batch: a run saved on that batch has yet to leave its inner
            # loop, and must come back to the same epoch to do whatever follows that loop.
            self._batches = None
            loader._move_to(loader._position.next_epoch())
            raise
        return batch

    def _start(self) -> Iterator[tuple[Any, Position]]:
        batches = self._loader._source.read(self._loader._position)
        self._turn = self._loader._turn = object()
        return batches


class _Batches(Protocol):
    @property
    def order(self) -> str:
        """Names what an offset counts. A position within an epoch holds only under the same name."""

    @property
    def dataset_length(self) -> int | None: ...

    def __len__(self) -> int: ...

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        """Each batch from `start` to the end of its epoch, with the position after it."""


@dataclass(frozen=True)
class _NoSource:
    order: str
    dataset_length: int | None

    def __len__(self) -> int:
        self.read(Position(seed=0))

    def read(self, start: Position) -> NoReturn:
        raise RebuildError(
            "This ResumableLoader was loaded from a checkpoint, which holds its position but not its dataset.",
            remedy="Build one over the dataset, then fill it with recordable.restore or with "
            "new.load_state_dict(loaded.state_dict()).",
        )
