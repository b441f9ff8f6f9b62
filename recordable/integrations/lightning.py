"""Lightning, imported as `lightning`: modules, trainers and a checkpoint plugin."""

from lightning import pytorch as pl
from lightning.fabric import wrappers
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from recordable.integrations._fabric import look_through
from recordable.integrations._lightning import install
from recordable.integrations._lightning.plugin import Plugin
from recordable.integrations._lightning.resume import Resuming
from recordable.trust.allowlist import allow

__all__ = ["CheckpointIO"]


class CheckpointIO(Plugin, pl.plugins.CheckpointIO):
    """A Lightning plugin that makes each checkpoint of a trainer a recordable folder.

    Args:
        storage_options: Passed to the fsspec file system of a URL.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from recordable.integrations.lightning import CheckpointIO
        >>> trainer = Trainer(plugins=[CheckpointIO()], logger=False)
    """


class _Connector(Resuming, _CheckpointConnector):
    pass


install(pl, _Connector, CheckpointIO)
allow("lightning", r"fabric\.utilities\.data\.AttributeDict")
look_through(wrappers)
