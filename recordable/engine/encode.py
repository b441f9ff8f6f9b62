"""The encode stage of a save: from what is to be saved, to its records, its arrays and a first manifest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from recordable.engine.context import SaveContext
from recordable.engine.encoder import TreeEncoder
from recordable.engine.registry import codec_by_type, codec_for
from recordable.format import layout, strict_json
from recordable.format.manifest import Manifest, StepInfo
from recordable.names import full_classname
from recordable.paths import TreePath, show

BARE_MAPPING = "mapping"
"""The name of the record, and the class in the manifest, of entries saved with no class folder around them."""


@dataclass(frozen=True)
class Content:
    """What to save."""

    obj: Any
    bare_name: str | None = None
    """For a mapping whose entries get folders at the top, with no class folder around them: its record's name."""
    ignores_custom_save: bool = False
    """For `super().save()`, which asks for the built-in way."""
    generators: object = None
    run: StepInfo | None = None
    settings: Mapping[TreePath, tuple[str, str]] = field(default_factory=dict)
    """The hashes of the settings as the script built them, by their paths, for `resume` to compare."""

    @property
    def class_name(self) -> str:
        obj = codec_for(type(self.obj)).unwrap(self.obj)
        return BARE_MAPPING if self.bare_name else full_classname(codec_for(type(obj)).stored_class(obj))


def encode(content: Content, context: SaveContext, *, nested_at: TreePath | None = None) -> TreeEncoder:
    """Return the encoder, which then holds the records and the arrays. No array's bytes are copied."""
    encoder = TreeEncoder(context, nested_at)
    metadata = context.options.metadata or {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"`metadata` is a dict, not a {type(metadata).__name__}.")
    metadata = strict_json.to_plain(strict_json.from_plain(metadata, "metadata"))
    if name := content.bare_name:
        root = encoder.add_root(dict(content.obj))
        root.folder, root.file, root.tensor_stem = "", name + layout.RECORD_SUFFIX, name
    else:
        codec = codec_by_type(type(content.obj)) if content.ignores_custom_save else None
        root = encoder.add_root(content.obj, codec=codec)
    generators = (
        None
        if content.generators is None
        else encoder.add_root(content.generators, folder=layout.GENERATORS).file
    )
    encoder.walk()
    run = content.run and replace(content.run, settings=_stored_settings(content, context))
    encoder.manifest = Manifest(root.file, content.class_name, generators, metadata=metadata, run=run)
    return encoder


def _stored_settings(content: Content, context: SaveContext) -> dict[str, str]:
    """A setting inside a gap is not stored, so neither is its hash."""
    return dict(
        entry
        for path, entry in content.settings.items()
        if not any(show(path[:depth]) in context.gaps for depth in range(len(path) + 1))
    )
