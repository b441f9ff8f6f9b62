"""Write one model's weights for other tools: as a safetensors file, or as a folder that `from_pretrained` opens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recordable.api.open import context_for, read, sole_root
from recordable.api.select import sole_meaning
from recordable.check import hooks
from recordable.checkpoint.handle import Checkpoint
from recordable.errors import storage_errors
from recordable.logs import warn
from recordable.outline.build import outline
from recordable.paths import PathSpec, Selector
from recordable.settings import Options, passed_on
from recordable.tools.export import target as targets
from recordable.tools.export.file import export_file
from recordable.tools.export.folder import export_folder, fits_a_folder
from recordable.tools.export.names import SUFFIX
from recordable.tools.export.weights import Exported, floating_dtype
from stores import Location

if TYPE_CHECKING:
    import torch

_END_WITH_A_SLASH = "For a folder that `from_pretrained` opens, end its name with /."
_END_WITH_THE_SUFFIX = (
    f"Only a model of transformers or PEFT can be exported to a folder. End the name with {SUFFIX}."
)


def export(
    source: Location,
    target: Location,
    options: Options,
    *,
    at: PathSpec = "",
    dtype: str | torch.dtype | None = None,
    replace: bool = False,
    has_slash: bool = False,
    prefers_folder: bool = False,
) -> Exported:
    """The bytes go from file to file, wherever the model lets them.

    Args:
        has_slash: The user ended the target's name with one, which asks for a folder.
        prefers_folder: Take a new name without the suffix of a file for a folder, if the model fits one.
            The command does not, since in release 1.0 it wrote a file under any name.
    """
    selector, dtype = Selector.parse(at), None if dtype is None else floating_dtype(dtype)

    def write(checkpoint: Checkpoint) -> Exported:
        context = context_for(checkpoint, options)
        root, meant = outline(checkpoint), sole_meaning(selector, context) if selector.pattern else selector
        may_be_folder = is_ambiguous and fits_a_folder(context, root, meant)
        if is_folder or (may_be_folder and prefers_folder):
            return export_folder(sole_root(context), root, meant, destination, dtype)
        exported = export_file(context, root, meant, destination, dtype)
        if is_ambiguous:
            advice = _END_WITH_A_SLASH if may_be_folder else _END_WITH_THE_SUFFIX
            warn(f"{target} is a single safetensors file. {advice}")
        return exported

    with storage_errors(f"export {source} to {target}"), passed_on(options):
        destination = hooks.destination(target)
        is_folder = has_slash or targets.is_folder(target) or targets.is_folder(destination)
        is_ambiguous = not (is_folder or target.name.endswith(SUFFIX) or targets.is_file(destination))
        targets.check_is_usable(destination, is_folder, replace)
        return read(source, write)
