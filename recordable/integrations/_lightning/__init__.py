"""Lightning ships the same code as `lightning.pytorch` and as `pytorch_lightning`. This serves both."""

from __future__ import annotations

from typing import Any

from recordable.engine.registry import add
from recordable.integrations._lightning.parts import LightningModuleCodec, PartCodec
from recordable.integrations._lightning.patches import patch
from recordable.integrations._lightning.trainer import TrainerCodec
from recordable.trust.allowlist import allow

_CALLBACKS = (
    "callback|device_stats_monitor|early_stopping|finetuning|gradient_accumulation_scheduler|lambda_function"
    "|lr_monitor|model_checkpoint|model_summary|on_exception_checkpoint|rich_model_summary"
    r"|stochastic_weight_avg|timer|weight_averaging|progress\.\w+"
)
_ALLOWLIST = (
    rf"callbacks\.({_CALLBACKS})\.[A-Z]\w*",
    r"callbacks\.stochastic_weight_avg\.StochasticWeightAveraging\.avg_fn",
    r"callbacks\.finetuning\.multiplicative",
    r"loggers\.(csv_logs\.CSVLogger|tensorboard\.TensorBoardLogger|logger\.DummyLogger)",
    r"plugins\.io\.async_plugin\.AsyncCheckpointIO",
    r"trainer\.states\.(RunningStage|TrainerFn)",
    r"utilities\.enums\.GradClipAlgorithmType",
)


def install(pl: Any, connector: type, plugin: type) -> None:
    """Add the codecs, allowlisted names and patches for one of the packages, given the classes made for it."""
    package, _, inner = pl.__name__.partition(".")
    add(LightningModuleCodec(f"{package}.module", pl.LightningModule))
    add(PartCodec(pl))
    add(TrainerCodec(pl, connector, plugin))
    allow(package, *(rf"{inner}\.{each}" if inner else each for each in _ALLOWLIST))
    patch(pl)
