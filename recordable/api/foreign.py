"""What to do with a file or a folder that another tool wrote."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from fnmatch import fnmatch

from recordable.logs import listed
from stores import Entry, Location

_FOLDERS = (
    (
        ("trainer_state.json", "random_states_*.pkl", "*.distcp"),
        "It looks like a checkpoint of transformers.Trainer, accelerate or torch.distributed.checkpoint. "
        "Run {convert}, and `restore` from the new folder.",
    ),
    (
        ("config.json", "adapter_config.json"),
        "It looks like a Hugging Face folder, so read it with `from_pretrained`. To `restore` its weights into a "
        "model of yours, first run {convert}.",
    ),
    (
        ("tokenizer_config.json", "model_index.json"),
        "It looks like a Hugging Face folder, so read it with `from_pretrained`.",
    ),
)
"""The first whose files a folder has."""

_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def about_folder(folder: Location, listing: Sequence[Entry]) -> str:
    names = sorted(entry.name for entry in listing)
    for patterns, remedy in _FOLDERS:
        if any(fnmatch(name, pattern) for name in names for pattern in patterns):
            return remedy.format(convert=_convert(folder))
    advice = f"It has {listed(names)}. Check the path."
    if files := [name for name in names if name.endswith(_WEIGHTS)]:
        return f"{advice} To use a file of weights, first run {_convert(folder / files[-1])}."
    return f"{advice} If an older program wrote it, use `recordable convert`."


def about_file(file: Location) -> str:
    return f"If `torch.save` or safetensors wrote it, first run {_convert(file)}. If `dump` did, use `loads`."


def _convert(source: Location) -> str:
    return f"`recordable convert {shlex.quote(str(source))} NEW_FOLDER`"
