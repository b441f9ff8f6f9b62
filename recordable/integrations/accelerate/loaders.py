"""A prepared loader, as its position: the epoch, its own generators, and whatever torchdata keeps for it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from torch.utils.data import IterableDataset, SequentialSampler

from recordable.codecs.python.stateful import match_state_dict
from recordable.data.hugging_face import state_loses_samples
from recordable.distributed.collective import world_size
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Folder, Matcher
from recordable.engine.plan import AsStored, LoadState, Turn, Value
from recordable.engine.registry import codec
from recordable.format.nodes import has_field, has_tag
from recordable.format.records import Node, Tagged
from recordable.integrations._order import generators_of, samplers_of
from recordable.logs import warn
from recordable.paths import TreePath, show

_LOST, _STREAM, _WORKERS = "position in the epoch", "state of the stream", "persistent workers"
_CAUTIONS = {
    _LOST: "is in the middle of an epoch, which will start again (save at the end of an epoch, or use a "
    "recordable.ResumableLoader; for most data it is enough to set use_stateful_dataloader=True and "
    "use_seedable_sampler=True, and with workers to call loader.load_state_dict({}) after `prepare`)",
    _STREAM: "reads a stream with no `state_dict`, so samples will repeat or be missed if that stream shuffles "
    "with the global generators (use a recordable.ResumableLoader)",
    _WORKERS: "has persistent workers, which draw a random number when they start again (turn them off)",
}
"""What a restore reports as different, and what the save says of it beforehand."""


@codec
class PreparedLoaderCodec(Codec):
    """`load` gives the position as a dict, since the dataset is not stored."""

    tag = "accelerate.loader"
    types = (DataLoaderShard, DataLoaderDispatcher)

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        position = _position(obj)
        name = (
            f"the prepared loader at {show(tuple(encoder.path))}" if encoder.path else "the prepared loader"
        )
        encoder.context.cautions += [f"{name} {_CAUTIONS[each]}" for each in _shortfalls(obj, position)]
        with encoder.scope(allows_gaps=False, splits_records=False):
            node["data"] = encoder.encode_here(position)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return decoder.decode(node["data"])

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if live.use_stateful_dataloader and has_field(node, "state_dict"):  # As release 1.0 stored one.
            return match_state_dict(live, node, path, matcher)
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        (position,) = matcher.load(node["data"])
        for each in _shortfalls(live, position):
            matcher.different((*path, each))
        return matcher.add(LoadState(path, live, _go_to, (AsStored(node),), Turn.LOAD))


def _shortfalls(loader: Any, position: dict[str, Any]) -> Iterator[str]:
    """Yield what keeps this loader from resuming exactly at that position."""
    if position["is_lost"] or (position["within"] and not loader.use_stateful_dataloader):
        yield _LOST
    elif position["within"] and _has_stateless_stream(loader):
        yield _STREAM
    if loader.persistent_workers:
        yield _WORKERS


def _has_stateless_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset) and not hasattr(loader.dataset, "state_dict")


def _seedable(loader: Any) -> Any:
    return next((each for each in samplers_of(loader) if isinstance(each, SeedableRandomSampler)), None)


def _repeats_its_order(loader: Any) -> bool:
    """torchdata skips through the sampler, so that has to give the epoch's order again."""
    if seedable := _seedable(loader):
        return not loader.num_workers or _workers_follow(seedable, loader)
    innermost = [each for each in samplers_of(loader) if not any(samplers_of(each))]
    return all(
        isinstance(each, SequentialSampler) or hasattr(each, "set_epoch") or not hasattr(each, "__len__")
        for each in innermost
    )


def _workers_follow(seedable: Any, loader: Any) -> bool:
    """`prepare` starts the first pass's workers before it puts the seedable sampler in, which then lies unused."""
    if loader.generator is not None and not loader.iteration:  # The user may have given it the same seed.
        return False
    seed = seedable.initial_seed + loader.iteration
    return seedable.generator is not None and bool(seedable.generator.initial_seed() == seed)


def _state_is_right(loader: Any) -> bool:
    """Older releases of accelerate take one batch off a rank's count for each other rank."""
    miscounts = type(loader) is DataLoaderShard and "adjust_state_dict_for_prefetch" not in vars(
        DataLoaderShard
    )
    return not ((miscounts and world_size() > 1) or state_loses_samples(loader.dataset))


def _position(loader: Any) -> dict[str, Any]:
    is_being_read = any(each is loader for each in loader.gradient_state.dataloader_references)
    is_at_last_batch = is_being_read and loader.end_of_dataloader
    within = loader.state_dict() if loader.use_stateful_dataloader else None
    is_within = (
        not within.get("_iterator_finished", True) if within else is_being_read and not is_at_last_batch
    )
    can_continue = bool(within) and _repeats_its_order(loader) and _state_is_right(loader)
    seedable = _seedable(loader)
    return {
        "epoch": loader.iteration + is_at_last_batch,
        "seed": seedable.initial_seed if seedable else None,
        "generators": {role: each.get_state() for role, each in generators_of(loader).items()},
        "within": within if is_within and can_continue else None,
        "is_lost": is_within and not can_continue,
    }


def _go_to(loader: Any, position: dict[str, Any]) -> None:
    if (seedable := _seedable(loader)) and position["seed"] is not None:
        seedable.initial_seed = position["seed"]
    if loader.use_stateful_dataloader:
        loader.load_state_dict(dict(position["within"] or {}))
        loader.dl_state_dict = position["within"] or {}
    loader.set_epoch(position["epoch"])
    if loader.use_stateful_dataloader and position["within"]:
        _prepare_resumed_pass(loader, position["within"])
    for role, generator in generators_of(loader).items():
        if role in position["generators"] and not (seedable and generator is seedable.generator):
            generator.set_state(position["generators"][role])


def _prepare_resumed_pass(loader: Any, within: dict[str, Any]) -> None:
    # This makes the iterator now. It draws a random number, and the generators are set after that.
    loader.base_dataloader.state_dict()
    if _has_stateless_stream(loader):
        # torchdata counts the batches that it skips a second time, so the next resume would skip too many.
        loader.base_dataloader._iterator._num_yielded = (
            within["_snapshot"]["_snapshot_step"] + within["_steps_since_snapshot"]
            if "_snapshot" in within
            else within["_num_yielded"]
        )
    loader.set_epoch = functools.partial(_set_epoch_after_restore, loader, loader.iteration)


def _set_epoch_after_restore(loader: Any, restored: int, epoch: int) -> None:
    """Replaces `set_epoch` until the resumed pass has begun, since a position fits only its own epoch's order."""
    if not loader.base_dataloader._initial_iter_for_state_dict:
        vars(loader).pop("set_epoch", None)
    elif epoch > restored:
        loader.load_state_dict({})
        loader.dl_state_dict = {}
    elif epoch < restored:
        warn(
            f"Ignored set_epoch({epoch}), since the prepared loader was restored in the middle of epoch "
            f"{restored}. A loop that counts from 0 again will repeat the order of earlier epochs. Count from "
            "`loader.iteration` instead."
        )
        epoch = restored
    type(loader).set_epoch(loader, epoch)
