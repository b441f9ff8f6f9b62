"""Hugging Face transformers: models, configs, tokenizers, processors and schedulers.

Nothing goes through `from_pretrained`, which forgets later edits and may contact a hub. A constructor runs only
in `upgrade`, for what an earlier version saved, and in `export`, to see what `from_pretrained` will build.
"""

from typing import TYPE_CHECKING, Any

from recordable.integrations.transformers import (  # noqa: F401
    allowlist,
    arguments,
    closures,
    export,
    models,
    preprocessors,
    trainer,
    upgrade,
)

if TYPE_CHECKING:
    from recordable.integrations.transformers.training.mixin import CheckpointMixin

__all__ = ["CheckpointMixin"]


def __getattr__(name: str) -> Any:
    """Importing `Trainer` is slow and needs accelerate, and a program that only saves a model has no use for it."""
    if name != "CheckpointMixin":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from recordable.integrations.transformers.training import mixin

    return mixin.CheckpointMixin
