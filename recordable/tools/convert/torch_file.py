"""Files that `torch.save` wrote."""

from __future__ import annotations

import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from recordable.errors import UnsupportedError, damaged, needs_pickle
from recordable.settings import resolve
from recordable.tools.convert.file_tensor import SourceFile
from recordable.tools.convert.source import Source
from stores import Location

ZIP, PICKLE = b"PK\x03\x04", b"\x80"


def read_lazily(file: SourceFile, name: Location) -> Any:
    """Return the file's value, with a `FileTensor` for each tensor if it holds nothing but those and plain values.

    What to make of any other file, sound or not, is left to torch.
    """
    import torch

    from recordable.tools.convert import plain_pickle

    with unpickling(name), file.path.open("rb") as stream:
        if archive := _checked_archive(stream):
            with suppress(Exception):
                return plain_pickle.read_archive(archive, stream, file)
        else:
            with suppress(Exception):
                return plain_pickle.read_older_format(stream, file)
        # torch would map the compressed bytes of an archive that was packed again.
        may_map = archive is not None and not any(each.compress_type for each in archive.infolist())
        return torch.load(file.path, "cpu", weights_only=not resolve().allow_pickle, mmap=may_map)


def read_embedded(file: SourceFile, name: Location, start: int, size: int) -> Any:
    """The same for an archive that is only a part of a file."""
    import torch

    from recordable.tools.convert import plain_pickle

    with unpickling(name), file.path.open("rb") as whole:
        if archive := _checked_archive(stream := io.BufferedReader(_Slice(whole, start, size))):
            with suppress(Exception):
                return plain_pickle.read_archive(archive, stream, file, start)
        stream.seek(0)
        return torch.load(stream, "cpu", weights_only=not resolve().allow_pickle)


def read_torch_file(location: Location, device: Any) -> Any:
    """What `torch.save` wrote, in memory of its own, so that the file may then be replaced."""
    with ExitStack() as downloads:
        return read_whole(Source.at(location, downloads).take(location.name), location, device)


def read_whole(file: Path, name: Location, device: Any = "cpu") -> Any:
    import torch

    with unpickling(name), file.open("rb") as stream:
        _checked_archive(stream)
        return torch.load(file, device, weights_only=not resolve().allow_pickle, mmap=False)


@contextmanager
def unpickling(name: Location) -> Iterator[None]:
    """Turn whatever goes wrong into an error that names the file."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"{name} needs a class that cannot be imported ({error}).",
            file=name,
            remedy="Put its module on PYTHONPATH.",
        ) from error
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        is_refusal = isinstance(error, pickle.UnpicklingError) and "weights_only" in str(error)
        if resolve().allow_pickle or not is_refusal:
            raise damaged(name, f"cannot be read ({str(error).partition('. ')[0] or repr(error)})") from error
        held = re.search(r"GLOBAL ([\w.]+)", str(error))
        example = f", such as a {held[1]}" if held else ""
        raise needs_pickle(
            f"{name} holds more than weights{example}, and unpickling it can run any code.", file=name
        ) from None


def _checked_archive(stream: IO[bytes]) -> zipfile.ZipFile | None:
    """None for the older format. `torch.load` ignores the checksums, and ours must not vouch for damage."""
    is_archive = stream.read(len(ZIP)) == ZIP
    stream.seek(0)
    if not is_archive:
        return None
    archive = zipfile.ZipFile(stream)
    for member in archive.infolist():
        if member.CRC:  # torch can be told to write none.
            with archive.open(member) as content:
                while content.read(1 << 20):
                    pass
    return archive


class _Slice(io.RawIOBase):
    """A range of an open file, as a file of its own."""

    def __init__(self, file: io.BufferedReader, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)])
        self._position += count
        return count
