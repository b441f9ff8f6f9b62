"""What `export` puts in a folder for `from_pretrained`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recordable.names import package_of
from recordable.paths import TreePath
from recordable.tools.export.folder import DESCRIBERS, Contents

if TYPE_CHECKING:
    from recordable.tools.export.hollow import Hollow


def describe(hollow: Hollow, preprocessors: Sequence[Mapping[TreePath, object]], folder: Path) -> Contents:
    """The imports wait until here, since a program that only saves has no use for them, and may lack PEFT."""
    from recordable.integrations.transformers.export.models import describe_model
    from recordable.integrations.transformers.export.preprocessors import write_preprocessors

    write_preprocessors(preprocessors, folder)
    if _has_adapters(hollow.model):
        from recordable.integrations.transformers.export.adapters import describe_adapters

        return describe_adapters(hollow, folder)
    return describe_model(hollow, folder)


def _has_adapters(model: Any) -> bool:
    """Some versions of `merge_and_unload` leave a `peft_config` behind."""
    return hasattr(model, "peft_config") and any(
        package_of(type(each).__module__) == "peft" for each in model.modules()
    )


DESCRIBERS["transformers"] = describe
