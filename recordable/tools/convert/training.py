"""What the folders of `Trainer` and of accelerate have in common. The first uses the second for FSDP."""

from __future__ import annotations

from typing import Any, NamedTuple

from recordable.errors import damaged
from recordable.tools.convert import dcp, hugging_face
from recordable.tools.convert.files import read_file
from recordable.tools.convert.source import Source
from recordable.tools.convert.state_dicts import mend_optimizer
from recordable.tools.convert.torch_file import read_whole


class RngKeys(NamedTuple):
    """What a file calls the state of each generator."""

    python: str
    numpy: str
    torch: str
    cuda: str


def numbered(stem: str, number: int) -> str:
    """As accelerate names the first, second and further object of a kind."""
    return f"{stem}_{number}" if number else stem


def read_model(source: Source, number: int = 0) -> Any:
    """The model need not be one of transformers, so it may have no config."""
    suffix = numbered("", number)
    name = source.first_of(f"pytorch_model_fsdp{suffix}.bin", f"pytorch_model_fsdp_{number}")
    if number:
        name = source.first_of(f"model{suffix}.safetensors", f"pytorch_model{suffix}.bin") or name
        return _read_state(source, name or f"model{suffix}.safetensors", "model")
    if name and not hugging_face.has_weights(source):
        hugging_face.read_configs(source)
        return _read_state(source, name, "model")
    return hugging_face.read_model(source, needs_config=False)


def read_optimizer(source: Source, usual_name: str, number: int = 0) -> Any:
    entry = numbered("optimizer", number)
    name = source.first_of(usual_name, f"{entry}.bin", f"optimizer_{number}") or usual_name
    state = _read_state(source, name, "optimizer")
    if "." in name:
        mend_optimizer(state, entry, source)
    return state


def _read_state(source: Source, name: str, key: str) -> Any:
    """That of a file, or of the folder in which FSDP's ranks saved it under `key`."""
    if "." in name:
        return read_file(source, name).value
    state = dcp.read_dcp(inner := source.below(name))
    if list(state) != [key]:
        raise damaged(inner.folder, f"should hold just the entry {key}")
    source.notes += inner.remarks()
    return state[key]


def read_generators(source: Source, name: str, keys: RngKeys) -> dict[str, Any]:
    """Return a process's RNG state as the `state_dict` of an `RngState`."""
    import numpy as np

    saved = _read_with_arrays(source, name)
    try:
        version, words, gauss = saved[keys.python]
        if isinstance(numpy := saved[keys.numpy], tuple):  # The older form, of the default generator.
            (holder := np.random.RandomState()).set_state(numpy)
            numpy = holder.get_state(legacy=False)
        cuda = saved.get(keys.cuda, [])
        state = {
            "python": {"version": version, "words": np.array(words, dtype=np.uint32), "gauss": gauss},
            "numpy": numpy,
            "torch": saved[keys.torch],
            "cuda": cuda if isinstance(cuda, list) else [cuda],
        }
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(source.folder / name, f"holds no RNG state ({error!r})") from error
    if "step" in saved:  # accelerate's count of batches, by which it accumulates gradients.
        source.metadata["accelerator.step"] = saved.pop("step")
    if others := [key for key in saved if key not in keys]:
        source.notes.append(f"Not converted, of {name}: {', '.join(others)}.")
    return state


def _read_with_arrays(source: Source, name: str) -> Any:
    """NumPy's state is an array. This allows as much as `Trainer` and accelerate do when they read it."""
    import numpy as np
    import torch

    rebuild = np.empty(0).__reduce__()[0]
    needed: list[Any] = [np.ndarray, np.dtype, type(np.dtype(np.uint32))]
    needed += [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    allowed = torch.serialization.get_safe_globals()  # The block would take these away at its end.
    with torch.serialization.safe_globals([each for each in needed if each not in allowed]):
        return read_whole(source.take(name), source.folder / name)
