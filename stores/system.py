"""Every trick that depends on the platform, each with a portable path.

Features are looked up when used, so that a test can take one away.
"""

from __future__ import annotations

import errno
import functools
import mmap
import ntpath
import os
import re
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from stores.chunks import MIB

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

DIRECT_FROM = 8 * MIB
"""Below this size, bypassing the page cache gains nothing."""

_BINARY = getattr(os, "O_BINARY", 0)
_IOV_MAX = 1024  # on Linux, macOS and the BSDs
_CALL_MAX = 1024 * MIB  # macOS and Windows refuse 2 GiB in one call
_MOUNT_TABLE_SECONDS = 60
_SHORT_PATH = 240  # Windows allows a folder 247 UTF-16 units, and a listing adds a pattern
_SO_NWRITE = 0x1024  # macOS
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY}
_SHARED_MOUNT = re.compile(
    r"(mac|osx)?fuse.*|nfs.*|cifs|smb.*|afpfs|webdav|davfs|9p|drvfs|virtiofs|vboxsf|vmhgfs"
    r"|afs|beegfs|ceph|gfs2|glusterfs|gpfs|lustre|ocfs2|panfs|pvfs2|wekafs"
)


def native(path: str) -> str:
    """An absolute path in a form that the system accepts at any length."""
    if sys.platform != "win32" or len(path.encode("utf-16-le", "surrogatepass")) // 2 <= _SHORT_PATH:
        return path
    path = ntpath.normpath(path)  # behind the prefix, Windows takes slashes and dots literally
    if path.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    return rf"\\?\UNC{path[1:]}" if path.startswith(r"\\") else rf"\\?\{path}"


def open_to_read(path: str) -> int:
    # Opening a FIFO would wait for a writer. Regular files ignore the flag.
    return os.open(native(path), os.O_RDONLY | _BINARY | getattr(os, "O_NONBLOCK", 0))


def create(path: str) -> int:
    return os.open(native(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)


def read_into(fd: int, offset: int, views: list[memoryview]) -> bool:
    """Fill the views, none of which is empty, from `offset` on. False if the file ends first."""
    pending, first = list(views), 0
    while first < len(pending):
        count = _read_some(fd, offset, pending[first : first + _IOV_MAX])
        if not count:
            return False
        offset += count
        while count and count >= len(pending[first]):
            count -= len(pending[first])
            first += 1
        if count:
            pending[first] = pending[first][count:]
    return True


def _read_some(fd: int, offset: int, views: list[memoryview]) -> int:
    if sum(map(len, views)) > _CALL_MAX:
        views = [views[0][:_CALL_MAX]]
    if hasattr(os, "preadv"):
        return os.preadv(fd, views, offset)
    with open(fd, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        return file.readinto(views[0]) or 0


def write_all(fd: int, path: str, size: int, chunks: Iterable[memoryview]) -> None:
    """Fill a new file, past the page cache for as long as the chunks and the file system allow."""
    can_be_direct = size >= DIRECT_FROM and hasattr(os, "O_DIRECT")
    direct = can_be_direct and not is_shared_mount(path) and _set_direct(fd, True)
    if direct:
        _reserve(fd, size)
    for chunk in chunks:
        if direct:
            chunk = chunk[_write_pages(fd, chunk) :]
            if chunk:
                direct = False
                _set_direct(fd, False)
        while chunk:
            chunk = chunk[os.write(fd, chunk[:_CALL_MAX]) :]


def _write_pages(fd: int, chunk: memoryview) -> int:
    """Write the chunk's whole pages until direct I/O objects to an alignment. Returns the count."""
    done, end = 0, len(chunk) - len(chunk) % mmap.PAGESIZE
    with _if_supported():
        while done < end:
            done += os.write(fd, chunk[done:end])
    return done


def _set_direct(fd: int, on: bool) -> bool:
    if fcntl is not None:
        with _if_supported():
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if on else flags & ~os.O_DIRECT)
            return True
    return False


def _reserve(fd: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        with _if_supported():
            os.posix_fallocate(fd, 0, size)


def flush(fd: int) -> None:
    """Bring what was written to stable storage. On macOS, fsync stops at the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with _if_supported():
            fcntl.fcntl(fd, full_sync)
            return
    os.fsync(fd)


def flush_folder(folder: str) -> None:
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder
        return
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with _if_supported():  # some network file systems sync files only
            flush(fd)
    finally:
        os.close(fd)


@contextmanager
def lock_folder(folder: str) -> Iterator[bool]:
    """Lock the folder's own descriptor: that leaves no file behind, and ends with the process."""
    if fcntl is None or is_shared_mount(folder):
        yield False
        return
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    held = False
    try:
        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX)
            held = True
        yield held
    finally:
        if held:  # closing is not enough while a forked child shares the descriptor
            fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def is_shared_mount(path: str) -> bool:
    """Whether the path lies on a FUSE, bucket or network mount, where a lock may bind one host only."""
    real = os.path.realpath(path) + "/"
    kinds = {point.rstrip("/") + "/": kind for point, kind in parse_mounts(mount_table())}
    nearest = max((point for point in kinds if real.startswith(point)), key=len, default=None)
    return nearest is not None and _SHARED_MOUNT.fullmatch(kinds[nearest]) is not None


def mount_table() -> str:
    with suppress(OSError):
        if sys.platform == "darwin":
            return _macos_mount_table(time.monotonic() // _MOUNT_TABLE_SECONDS)
        with open("/proc/self/mounts", "rb") as table:
            return os.fsdecode(table.read())
    return ""


@functools.lru_cache(maxsize=1)
def _macos_mount_table(period: float) -> str:
    """It takes a process, so it is asked for once in a period."""
    import subprocess

    return os.fsdecode(subprocess.run(["/sbin/mount"], capture_output=True).stdout)


def parse_mounts(table: str) -> Iterator[tuple[str, str]]:
    """Each mount point and its kind of file system, from a table in Linux's or macOS's form."""
    for line in table.splitlines():
        if macos := re.fullmatch(r".+? on (/.*) \(([^,)]+).*\)", line):
            yield macos[1], macos[2]
        elif linux := re.match(r"\S+ (\S+) (\S+) ", line):
            yield re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), linux[1]), linux[2]


def unacknowledged_bytes(sock: socket.socket) -> int:
    """How much of what was sent the kernel still holds, which can be megabytes. 0 where it does not tell."""
    with suppress(OSError, ValueError):  # it may be closed
        if sys.platform == "darwin":
            return sock.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
        if sys.platform == "linux":
            import termios

            return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


@contextmanager
def _if_supported() -> Iterator[None]:
    """Skip what this file system cannot do. A full or failing disk still raises."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
