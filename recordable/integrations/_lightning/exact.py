"""The *note*: what an exact resume needs beyond Lightning's own checkpoint dict, in which it is one more key."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from recordable.integrations._lightning import continuation, loops, monitors
from recordable.integrations._lightning.generators import read_generators, set_generators
from recordable.logs import warn

KEY = "recordable"
"""A hook may set it to None in a loaded checkpoint. The fit then resumes as in Lightning, with the live seeds."""

_unused: WeakKeyDictionary[Any, dict[str, Any] | None] = WeakKeyDictionary()
"""The note that each trainer has loaded, until it trains. A fit with nothing left to do passes it on."""


def with_note(
    checkpoint: dict[str, Any], trainer: Any, *, on_all_ranks: bool, is_in_handler: bool = False
) -> dict[str, Any]:
    """Add the note, at the moment of the save. Without `on_all_ranks`, it has only this rank's RNG state."""
    if KEY in checkpoint or "optimizer_states" not in checkpoint or not loops.has_trained(trainer):
        return checkpoint
    return checkpoint | {KEY: _unused.get(trainer) or _note(trainer, on_all_ranks, is_in_handler)}


def _note(trainer: Any, on_all_ranks: bool, is_in_handler: bool) -> dict[str, Any]:
    # After a signal or an exception, the other ranks may be anywhere. To wait for them could cost the checkpoint.
    are_in_step = on_all_ranks and not (is_in_handler or trainer.interrupted)
    gathers = are_in_step and trainer.world_size > 1 and dist.is_initialized()
    place = None if is_in_handler else loops.place_of(trainer)
    metrics = loops.metrics_of(trainer, may_reduce=bool(place) and (gathers or trainer.world_size == 1))
    ranks: list[Any] = [None] * trainer.world_size
    ranks[trainer.global_rank] = own = {
        "generators": read_generators(loops.training_loaders(trainer)),
        "seed": _chosen_seed(),
        "metrics": {
            name: each.detach().cpu().clone() for name, each in metrics.items() if type(each) is Tensor
        },
    }
    if gathers:
        dist.all_gather_object(ranks, own)
    return {
        "step": trainer.global_step,
        "place": place,
        "ranks": ranks,
        "unranked": monitors.unranked(trainer, place, metrics) if place else [],
        "stopped_early": monitors.has_stopped_early(trainer),
    }


def _chosen_seed() -> str | None:
    """What `seed_everything` was given."""
    return os.environ.get("PL_GLOBAL_SEED")


def expect_resume(trainer: Any, checkpoint: dict[str, Any], *, should_have_note: bool) -> None:
    """A fit has loaded this checkpoint, which is empty if it starts afresh."""
    _unused.pop(trainer, None)
    if KEY in checkpoint:
        _unused[trainer] = checkpoint[KEY]
    elif should_have_note and checkpoint.get("global_step"):
        warn(
            "This checkpoint has no RNG state, so dropout and shuffling will differ from those of an unbroken "
            "fit. The checkpoints that recordable writes from now on have it."
        )


def resuming(trainer: Any, pl: Any) -> AbstractContextManager[None]:
    """Around a fit's loop, once Lightning has restored all that it knows of."""
    note = _unused.pop(trainer, None)
    # The steps differ if a hook has dropped the progress, so as to start anew.
    if not note or note["step"] != trainer.global_step:
        return nullcontext()
    monitors.warn_of_unranked(note.get("unranked", []))
    place = note["place"]
    if place and continuation.has_nothing_left(trainer, place):
        _unused[trainer] = note
        _warn_if_weights_are_not_averaged(trainer)
        return nullcontext()
    own, rest = _own_part(note["ranks"], trainer), None
    _warn_of_a_new_seed(own or {})
    if place:
        metrics = (own or next(filter(None, note["ranks"])))["metrics"]
        rest = continuation.Continuation(trainer, place, metrics, pl)
        rest.prepare()
    else:
        warn(
            "This fit will differ from an unbroken one. Its checkpoint was not saved at the end of a batch, a "
            "validation or an epoch, or it is of a fit that stopped within an epoch without a ResumableLoader. "
            "To resume exactly, use a checkpoint from the end of an epoch."
        )

    def go_on() -> None:
        if note.get("stopped_early"):
            monitors.warn_if_it_trains_on(trainer)
        if rest:
            rest.enter()
        if own:
            set_generators(own["generators"], loops.training_loaders(trainer))
        if rest:
            rest.finish()

    return continuation.after_train_start(trainer, go_on, even_at_max_steps=bool(rest))


def _warn_if_weights_are_not_averaged(trainer: Any) -> None:
    """Lightning's callbacks put the average in the module in `on_train_end`, which such a fit does not call."""
    kinds = {cls.__name__ for each in trainer.callbacks for cls in type(each).__mro__}
    if kinds & {"WeightAveraging", "StochasticWeightAveraging"}:
        warn(
            "This fit has nothing left to do, so the module may not get the averaged weights that an unbroken one "
            "ends with. Resume from an earlier checkpoint."
        )


def _warn_of_a_new_seed(own: dict[str, Any]) -> None:
    if (seed := _chosen_seed()) and seed != own.get("seed", seed):
        warn(
            f"The checkpoint's RNG state replaces that of seed_everything({seed}). To go on with the new seed, "
            f"set checkpoint[{KEY!r}] = None in on_load_checkpoint."
        )


def _own_part(ranks: list[Any], trainer: Any) -> Any:
    """A rank that has none keeps its live generators, since a copy of another's would repeat that one's draws."""
    if (saved := sum(map(bool, ranks))) != trainer.world_size or len(ranks) != trainer.world_size:
        warn(
            f"The checkpoint has the RNG state of {saved} of {len(ranks)} rank(s), and this fit has "
            f"{trainer.world_size}. Its random numbers will differ from those of an unbroken fit."
        )
    return ranks[trainer.global_rank] if trainer.global_rank < len(ranks) else None
