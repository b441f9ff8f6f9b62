"""What the library needs from a place that keeps bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    """One name in a folder."""

    name: str
    is_folder: bool


class Stat(NamedTuple):
    size: int
    version: str | None = None
    """Changes whenever the bytes do. Only stores that guard their objects' integrity give one."""


class Store(Protocol):
    """Bytes at absolute, slash-separated paths.

    Methods may be called from several threads, and in a forked child. They fail with an `OSError`
    that holds no credential, and with `FileNotFoundError` only when the path itself is missing.
    """

    threads: int
    """How many calls are worth running at once."""

    read_size: int
    """How many bytes are worth asking for in one `read`: a multiple of 1 MiB."""

    def describe(self, path: str) -> str:
        """The path as its user would write it, less any credential."""

    def local_path(self, path: str) -> Path | None:
        """The same place for code that calls the operating system, if there is one."""

    def list(self, folder: str) -> Sequence[Entry]:
        """What the folder holds right now: nothing if it is missing or a file. A link is no folder."""

    def list_trees(self, folder: str, names: Sequence[str]) -> Mapping[str, Sequence[str]]:
        """The files at any depth in some of these subfolders, each subfolder whole, and named relative to it.

        This is a shortcut: it gives what one request can, from the lowest name on, and may give nothing.
        A name that ends in a slash, or is empty, is the placeholder of a folder.
        """

    def stat(self, path: str) -> Stat:
        """Describe a regular file. Anything else is a `FileNotFoundError`."""

    def read(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers in turn with the bytes from `offset` on; `EOFError` if there are too few."""

    def peek(self, path: str) -> bytes:
        """The start of a file, without asking for its size first.

        This is a shortcut too: it may give any number of bytes, so only the content can show that it is whole.
        """

    def write(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        """Create a file of `size` bytes, and its parents. Its content is durable on return.

        A chunk is valid only until the next is asked for. A retry iterates `chunks` afresh.
        An existing file is replaced, never changed in place: another name may be linked to it.
        """

    def publish(self, path: str, data: bytes) -> None:
        """Make a small file appear whole or not at all, durably, in a folder that exists.

        A crash may leave a file named `path + ".tmp"` behind.
        """

    def duplicate(self, source: str, target: str) -> bool:
        """Give a file a second name without sending its bytes. False if the store cannot."""

    def delete(self, path: str) -> None:
        """Remove a file or an empty folder. A missing path or a folder with content is left as it is."""

    def delete_file(self, path: str) -> None:
        """The same for a path that is known to be no folder, which spares a bucket a request."""

    def delete_tree(self, folder: str, files: Sequence[str] | None = None) -> None:
        """Remove a folder, if it exists, with all that it holds. Links are removed, not followed.

        Given the `files` that `list_trees` found in it, it need not look for others.
        """

    def cancel_uploads(self, folder: str, is_dead: Callable[[str], bool]) -> None:
        """Cancel the unfinished uploads at any depth whose path, relative to the folder, `is_dead` accepts.

        They take room although no listing shows them. Does nothing where it is not supported or allowed.
        """

    def make_folder(self, folder: str) -> None:
        """Durably create a folder and its parents, where folders exist."""

    def sync(self, folder: str) -> None:
        """Make the names in a folder durable."""

    def lock(self, folder: str) -> AbstractContextManager[bool]:
        """Keep other holders out of a folder. Yields False, at once, where locks or moves are unreliable."""

    def move(self, source: str, target: str) -> None:
        """Atomically rename a file or folder to a free name. Only for a holder of the lock."""
