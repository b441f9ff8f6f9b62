"""What to do with a file or a folder that another tool wrote."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from fnmatch import fnmatch

from recordable.logs import listed
from stores import Entry, Location

_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
_HUGGING_FACE = "It looks like a Hugging Face folder, so read it with `from_pretrained`."


def about_folder(folder: Location, listing: Sequence[Entry]) -> str:
    names = sorted(entry.name for entry in listing)

    def has(*patterns: str) -> bool:
        return any(fnmatch(name, pattern) for name in names for pattern in patterns)

    if has("trainer_state.json", "random_states_*.pkl", "*.distcp"):
        return (
            "It looks like a checkpoint of transformers.Trainer, accelerate or torch.distributed.checkpoint. "
            f"Run {_convert(folder)}, and `restore` from the new folder."
        )
    if has("config.json", "adapter_config.json") and has("*model*.safetensors", "*_model*.bin"):
        return (
            f"{_HUGGING_FACE} To `restore` its weights into a model of yours, first run {_convert(folder)}."
        )
    if has("tokenizer_config.json", "model_index.json"):
        return _HUGGING_FACE
    advice = f"It has {listed(names)}. Check the path."
    if files := [name for name in names if name.endswith(_WEIGHTS)]:
        return f"{advice} To use a file of weights, first run {_convert(folder / files[-1])}."
    return f"{advice} If an older program wrote it, use `recordable convert`."


def about_file(file: Location) -> str:
    return f"If `torch.save` or safetensors wrote it, first run {_convert(file)}. If `dump` did, use `loads`."


def _convert(source: Location) -> str:
    return f"`recordable convert {shlex.quote(str(source))} NEW_FOLDER`"
