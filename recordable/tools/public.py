"""`copy`, `convert` and `export`: the commands of those names, as functions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from recordable.checkpoint.where import locate
from recordable.errors import CorruptError, problem_of
from recordable.paths import PathSpec
from recordable.settings import Where, check_switches, options, resolve
from recordable.tools import copy as copying
from recordable.tools import export as exporting
from recordable.tools.convert import convert_location
from recordable.tracebacks import short_traceback
from stores import Location

if TYPE_CHECKING:
    import torch

StorageOptions: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None


@short_traceback
def copy(
    src: Where,
    dst: Where,
    *,
    replace: bool = False,
    recheck: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Copy a checkpoint, or a whole run with its history, between any stores.

    Each checkpoint is checked as it is read, read back from `dst`, and only then committed. A second call skips
    what `dst` has already, so it finishes an interrupted copy, or brings an earlier one up to date.

    Args:
        src: A checkpoint or a run: a local path or an fsspec URL, such as "gs://bucket/exp".
        dst: The folder that becomes the copy.
        replace: Go ahead although `dst` holds another checkpoint, or a run with no step in common.
        recheck: Read the bytes that `dst` has already, and not just their sizes, and so mend any damage there.
        storage_options: Passed to the fsspec file system of a URL. A pair has one for each path.

    Raises:
        NotFoundError: `src` holds no checkpoint.
        CorruptError: A file of `src` is missing or damaged. A run's other steps have been copied.
        MismatchError: `dst` holds something else.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save({"step": 100}, "exp")
        >>> recordable.copy("exp", "backup/exp")
        >>> recordable.load("backup/exp")
        {'step': 100}
    """
    check_switches(replace=replace, recheck=recheck)
    steps = copying.copy(*_located(src, dst, storage_options), replace=replace, recheck=recheck)
    if faults := {each.step: each.fault for each in steps if each.fault}:
        problems = [f"Step {step} was not copied: {problem_of(fault)}\n" for step, fault in faults.items()]
        file = next(iter(faults.values())).file
        raise CorruptError("".join(problems), file=file, remedy="Use the other steps, which were copied.")


@short_traceback
def convert(
    src: Where,
    dst: Where,
    *,
    allow_pickle: bool | None = None,
    trusted: Iterable[str] = (),
    replace: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Make a checkpoint of what another tool wrote, without holding its tensors in memory.

    The source is never changed, and nothing is written unless it is complete. One warning names whatever in it
    is not converted, such as a tokenizer.

    Args:
        src: The path or URL of a `torch.save` or safetensors file, a Hugging Face model or adapter folder, a
            folder of torch.distributed.checkpoint, `Trainer` or accelerate, or that of an older program.
        dst: The path or URL of the new checkpoint's folder.
        allow_pickle: Unpickle more than weights, which can run any code. torch.distributed.checkpoint needs it.
        trusted: Packages or full names that an older program's folder may import.
        replace: Overwrite the checkpoint in `dst`.
        storage_options: Passed to the fsspec file system of a URL. A pair has one for each path.

    Raises:
        NotFoundError: There is nothing to convert, or the folder lacks a file. `file` is the missing one.
        CorruptError: A file of the source is damaged.
        UntrustedError: The source needs `allow_pickle` or `trusted`.
        UnsupportedError: The source, or a value in it, is of a kind that cannot be converted.
        MismatchError: `dst` holds a checkpoint and `replace` is not set, or writing it could change `src`.
        StorageError: The disk or the service failed, or the source changed meanwhile.

    Example:
        >>> torch.save(torch.nn.Linear(4, 2).state_dict(), "weights.pt")
        >>> recordable.convert("weights.pt", "converted")
        >>> report = recordable.restore(torch.nn.Linear(4, 2), "converted")
    """
    check_switches(replace=replace)
    with options(allow_pickle=allow_pickle, trusted=trusted):
        convert_location(*_located(src, dst, storage_options), replace=replace)


@short_traceback
def export(
    where: Where,
    out: Where,
    *,
    at: PathSpec | None = None,
    dtype: str | torch.dtype | None = None,
    replace: bool = False,
    trusted: Iterable[str] = (),
    allow_pickle: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write a model for other tools: as a folder that `from_pretrained` opens, or as one safetensors file.

    A folder takes a model of transformers or PEFT. It gets the configs, the weights under their names on the hub,
    and the checkpoint's tokenizer or processor. A file takes the `state_dict` of any module. The weights are
    streamed, and checked against their checksums. `out` appears whole or not at all.

    Args:
        where: A checkpoint, or a run for its latest step: a local path or an fsspec URL.
        out: The folder or file to write. A name that ends in ".safetensors" is a file. Any other new name is a
            folder if the model is of transformers or PEFT, and otherwise a file, with a warning.
        at: The model, such as "model" or "model/encoder". A folder needs none if there is only one module.
        dtype: Cast the floating weights to float16, bfloat16, float32 or float64, given by name or from torch.
        replace: Overwrite the file, or write into a folder that is not empty. Its unrelated files stay.
        trusted: Packages or full names that may be imported, besides your own code and the default allowlist.
        allow_pickle: Load pickled parts, which can run any code.
        storage_options: Passed to the fsspec file system of a URL. A pair has one for each path.

    Raises:
        NotFoundError: `where` holds no checkpoint, or `at` matches nothing.
        CorruptError: A file is missing or damaged.
        MismatchError: `out` is taken, a weight is too large for `dtype`, or `from_pretrained` would build another
            model than the stored one.
        UnsupportedError: Safetensors cannot hold one of the weights.
        UntrustedError: Loading the model's structure would run code that you have not allowed.
        RebuildError: This program lacks one of the model's classes.
        StorageError: The disk or the service failed.
        ValueError: `dtype` is none of those above.

    Example:
        >>> recordable.save({"model": torch.nn.Linear(4, 2), "step": 100}, "exp")
        >>> recordable.export("exp", "model.safetensors", at="model", dtype="bfloat16")
        >>> import safetensors.torch
        >>> safetensors.torch.load_file("model.safetensors")["weight"].dtype
        torch.bfloat16
    """
    check_switches(replace=replace)
    exporting.export(
        *_located(where, out, storage_options),
        resolve(trusted=trusted, allow_pickle=allow_pickle, device="cpu", mmap=False),
        at="" if at is None else at,
        dtype=dtype,
        replace=replace,
        has_slash=str(out).endswith(("/", os.sep)),
        prefers_folder=True,
    )


def _located(source: Where, target: Where, given: StorageOptions) -> tuple[Location, Location]:
    pair: Any = given if isinstance(given, list | tuple) else (given, given)
    if len(pair) != 2:
        raise TypeError("`storage_options` is one mapping, or a pair with one for each path.")
    first, second = (resolve(storage_options=each).storage_options for each in pair)
    return locate(source, first), locate(target, second)
