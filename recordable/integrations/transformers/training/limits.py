"""What the mixin refuses, since a resume would lose part of its state, or has never been tested with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from recordable.errors import UnsupportedError
from recordable.names import package_of

_ONLY_WRITE_A_MODEL_CARD = (
    "SFTTrainer",
    "DPOTrainer",
    "KTOTrainer",
    "RewardTrainer",
    "GRPOTrainer",
    "RLOOTrainer",
)
"""That is all that these trainers of TRL add to a checkpoint."""

_SWITCHES = (
    *("auto_find_batch_size", "enable_jit_checkpoint", "parallelism_config", "save_on_each_node"),
    *("use_adaptive_entropy", "use_vllm"),
)


def refuse_unsupported(trainer: Any, trial: object, overriding: Iterable[tuple[type, str]]) -> None:
    """`overriding` has the classes with a way of saving of their own, which the mixin would pass over."""
    found = [*_unsupported(trainer), *["a hyperparameter search"] * (trial is not None)]
    found += [
        f"{cls.__name__}, which has its own `{method}`"
        for cls, method in overriding
        if not (package_of(cls.__module__) == "trl" and cls.__name__ in _ONLY_WRITE_A_MODEL_CARD)
    ]
    if found:
        raise UnsupportedError(
            f"CheckpointMixin does not support {'; '.join(found)}.",
            remedy="Turn that off, or use the trainer without the mixin.",
        )


def _unsupported(trainer: Any) -> Iterator[str]:
    args, kind = trainer.args, trainer.accelerator.distributed_type.value
    if trainer.is_deepspeed_enabled:
        yield "DeepSpeed"
    elif trainer.is_fsdp_enabled or args.fsdp:
        yield "FSDP"
    elif kind not in ("NO", "MULTI_CPU", "MULTI_GPU"):
        yield f"accelerate's {kind}"
    elif args.parallel_mode.value == "sagemaker_model_parallel":
        yield "SageMaker's model parallelism"
    elif args.device.type not in ("cpu", "cuda", "mps"):
        yield f"{args.device.type} devices"
    elif trainer.model and any(hasattr(each, "placements") for each in trainer.model.parameters()):
        yield "tensor parallelism, or a model that is sharded in another way"
    yield from (f"`{name}`" for name in _SWITCHES if getattr(args, name, None))
    if getattr(trainer.model, "is_quantized", False):
        yield "quantized models"
    if any(word in args.optim for word in ("layerwise", "lomo")):
        yield f"the optimizer {args.optim.value}, which keeps its state out of sight"
    if args.push_to_hub and args.hub_strategy != "end":
        yield "`push_to_hub` at each save (hub_strategy='end' works)"
