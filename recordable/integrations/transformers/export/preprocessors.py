"""The tokenizer or processor that belongs to an exported model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.feature_extraction_utils import FeatureExtractionMixin
from transformers.image_processing_base import ImageProcessingMixin

from recordable.errors import UntrustedError
from recordable.integrations.transformers.offline import offline
from recordable.integrations.transformers.upgrade.classes import is_librarys
from recordable.logs import listed, warn
from recordable.paths import TreePath, show

_PROCESSOR = transformers.ProcessorMixin
_PARTS = (transformers.PreTrainedTokenizerBase, (FeatureExtractionMixin, ImageProcessingMixin))
_SETTINGS = (
    "padding_side",
    "truncation_side",
    "model_input_names",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
)


def write_preprocessors(groups: Sequence[Mapping[TreePath, object]], folder: Path) -> None:
    """A processor brings its own parts. Without one, a model may have a tokenizer and a feature extractor."""
    has_processor = any(isinstance(each, _PROCESSOR) for group in groups for each in group.values())
    for kind in (_PROCESSOR,) if has_processor else _PARTS:
        of_kind = ({path: each for path, each in group.items() if isinstance(each, kind)} for group in groups)
        nearest: dict[TreePath, Any] = next(filter(None, of_kind), {})
        if len(nearest) > 1:
            warn(f"None of {listed([*map(show, nearest)])} is exported, since any could belong to the model.")
            continue
        for preprocessor in nearest.values():
            for each in (preprocessor, *vars(preprocessor).values()):
                _keep_within_the_folder(each)
                _keep_settings(each)
            preprocessor.save_pretrained(folder)
            _warn_of_lost_stages(getattr(preprocessor, "tokenizer", preprocessor), folder)


def _warn_of_lost_stages(tokenizer: Any, folder: Path) -> None:
    """In release 5, a model's own tokenizer class builds these anew, whatever `tokenizer.json` has."""
    if not (isinstance(tokenizer, transformers.PreTrainedTokenizerFast) and is_librarys(type(tokenizer))):
        return
    with offline():
        reopened = type(tokenizer).from_pretrained(folder)
    ours, theirs = (json.loads(each.backend_tokenizer.to_str()) for each in (tokenizer, reopened))
    if lost := [name for name in ("normalizer", "pre_tokenizer") if ours[name] != theirs[name]]:
        warn(
            f"{type(tokenizer).__name__}.from_pretrained will build another {' and '.join(lost)} than the stored "
            "one. To split text as before, open the folder with `PreTrainedTokenizerFast`."
        )


def _keep_within_the_folder(part: Any) -> None:
    """`save_pretrained` would follow paths that the checkpoint holds."""
    if isinstance(templates := getattr(part, "chat_template", None), dict):
        for name in templates:
            check_is_a_name(name, "chat template")
    # It copies the file that the vocabulary once came from, whatever is at that path by now.
    has_vocabulary = isinstance(part, transformers.PreTrainedTokenizerFast) or hasattr(part, "sp_model")
    if has_vocabulary and getattr(part, "vocab_file", None):
        vars(part)["vocab_file"] = ""


def _keep_settings(part: object) -> None:
    """`save_pretrained` would forget one that was set after the constructor."""
    if isinstance(part, transformers.PreTrainedTokenizerBase):
        for name in _SETTINGS:
            if getattr(part, name) != getattr(type(part), name, False):
                part.init_kwargs[name] = getattr(part, name)


def check_is_a_name(name: str, what: str) -> None:
    if Path(name).name != name or name == "..":
        raise UntrustedError(
            f"The {what} {name!r} would be written outside the folder.", remedy="Rename it, and save again."
        )
