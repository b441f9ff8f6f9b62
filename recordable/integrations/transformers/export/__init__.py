"""What `export` puts in a folder for `from_pretrained`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from recordable.paths import TreePath
from recordable.tools.export.folder import DESCRIBERS, Contents

if TYPE_CHECKING:
    from recordable.tools.export.hollow import Hollow


def describe(hollow: Hollow, preprocessors: Sequence[Mapping[TreePath, object]], folder: Path) -> Contents:
    """The imports wait until here, since a program that only saves has no use for them, and may lack PEFT."""
    from recordable.integrations.transformers.export.models import describe_model
    from recordable.integrations.transformers.export.preprocessors import write_preprocessors

    write_preprocessors(preprocessors, folder)
    if getattr(hollow.model, "peft_config", None):
        from recordable.integrations.transformers.export.adapters import describe_adapters

        return describe_adapters(hollow, folder)
    return describe_model(hollow, folder)


DESCRIBERS["transformers"] = describe
