"""Lightning, imported as `pytorch_lightning`: modules, trainers and a checkpoint plugin."""

import pytorch_lightning as pl
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector

from recordable.integrations._lightning import install
from recordable.integrations._lightning.plugin import Plugin
from recordable.integrations._lightning.resume import Resuming

__all__ = ["CheckpointIO"]


class CheckpointIO(Plugin, pl.plugins.CheckpointIO):
    """A Lightning plugin that makes each checkpoint of a trainer a recordable folder.

    Args:
        storage_options: Passed to the fsspec file system of a URL.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from recordable.integrations.pytorch_lightning import CheckpointIO
        >>> trainer = Trainer(plugins=[CheckpointIO()], logger=False)
    """


class _Connector(Resuming, _CheckpointConnector):
    pass


install(pl, _Connector, CheckpointIO)
