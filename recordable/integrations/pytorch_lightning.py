"""Lightning, imported as `pytorch_lightning`: modules, trainers and a checkpoint plugin."""

import pytorch_lightning as pl
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector

from recordable.integrations._lightning import install
from recordable.integrations._lightning.plugin import Plugin
from recordable.integrations._lightning.resume import Resuming

__all__ = ["CheckpointIO"]


class CheckpointIO(Plugin, pl.plugins.CheckpointIO):
    """Makes each checkpoint that a trainer writes a recordable folder: `Trainer(plugins=[CheckpointIO()])`.

    Args:
        storage_options: Passed to the fsspec file system of a URL.
    """


class _Connector(Resuming, _CheckpointConnector):
    pass


install(pl, _Connector, CheckpointIO)
