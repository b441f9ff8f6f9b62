"""A trainer has no optimizers until `fit` runs, so a loaded one holds its checkpoint until then."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from recordable.codecs.python.registered import Attachment
from recordable.integrations._lightning import logs, weights

if TYPE_CHECKING:
    _Connector: Any
else:
    _Connector = object

PAUSED = "recordable_paused"
"""In the checkpoint of a trainer saved during a validation: the modules that were in eval mode only for that."""


@dataclass
class Held:
    checkpoint: dict[str, Any] | None = None
    """Lightning's own checkpoint dict."""
    module: object = None
    """The module that has the checkpoint's weights already."""
    logs: list[tuple[str, list[Attachment]]] = field(default_factory=list)
    """For each local logger, its kind and its files."""


class Resuming(_Connector):  # type: ignore[misc]
    """Mixed into Lightning's `_CheckpointConnector`: the first `fit` acts as if it had a `ckpt_path`."""

    def __init__(self, trainer: Any, held: Held) -> None:
        super().__init__(trainer)
        self.held = held

    def resume_start(self, checkpoint_path: Any = None, *args: Any, **keywords: Any) -> None:
        super().resume_start(checkpoint_path, *args, **keywords)
        trainer, held = self.trainer, self.held
        self._continue_logs()
        if trainer.state.fn == "fit":
            if held.checkpoint and not checkpoint_path:
                self._loaded_checkpoint = weights.unlinked(held.checkpoint, trainer.lightning_module)
                paused = held.checkpoint.get(PAUSED, ()) if held.module is trainer.lightning_module else ()
                for name, module in trainer.lightning_module.named_modules():
                    module.training |= name in paused
            self.held = Held()
        elif held.checkpoint and held.module is None and not checkpoint_path:
            held.module = module = trainer.lightning_module
            trainer.strategy.load_model_state_dict(held.checkpoint, strict=module.strict_loading)

    def dump_checkpoint(self, weights_only: bool | None = None) -> Any:
        """Saving again before `fit` must not lose the optimizers."""
        if self.held.checkpoint and not weights_only:
            return self.held.checkpoint
        return super().dump_checkpoint(weights_only)

    def _continue_logs(self) -> None:
        waiting, self.held.logs = self.held.logs, []
        for logger in self.trainer.loggers if self.trainer.is_global_zero else ():
            if match := next((each for each in waiting if each[0] == logs.kind_of(logger)), None):
                waiting.remove(match)
                logs.continue_logs(logger, match[1])
