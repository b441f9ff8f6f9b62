"""What only a local disk has: links, modes, locks, and each platform's way of doing things."""

import errno
import mmap
import os
import random
import stat
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import recordable
from stores import Entry, local, locate, pages, system

fcntl = pytest.importorskip("fcntl")

MIB = 1 << 20
DATA = random.Random(0).randbytes(9 * MIB + 5)
store = locate(".").store


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


def aligned_chunks(skew=0):
    buffer = memoryview(mmap.mmap(-1, 2 * MIB))[skew:]
    for at in range(0, len(DATA), MIB):
        piece = DATA[at : at + MIB]
        buffer[: len(piece)] = piece
        yield buffer[: len(piece)]


@pytest.fixture(params=["native", "windows", "macos", "no direct I/O", "no fallocate", "short calls"])
def platform(request, monkeypatch):
    write, preadv, control = os.write, os.preadv, fcntl.fcntl
    match request.param:
        case "windows":
            monkeypatch.setattr(system, "fcntl", None)
            for name in ["preadv", "posix_fallocate", "O_DIRECT", "O_DIRECTORY", "O_NONBLOCK"]:
                monkeypatch.delattr(os, name, raising=False)
        case "macos":
            monkeypatch.delattr(os, "O_DIRECT", raising=False)
            monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
            monkeypatch.setattr(fcntl, "fcntl", lambda fd, what: what == 51 or control(fd, what))
            monkeypatch.setattr(os, "fsync", lambda fd: pytest.fail("fsync stops at the drive's cache"))
        case "no direct I/O":
            monkeypatch.setattr(fcntl, "fcntl", failing(errno.EINVAL))
        case "no fallocate":
            monkeypatch.setattr(os, "posix_fallocate", failing(errno.EOPNOTSUPP), raising=False)
        case "short calls":
            monkeypatch.setattr(os, "write", lambda fd, data: write(fd, data[:100_001]))
            monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:100_001]], at))


@pytest.mark.parametrize("skew", [0, 1])
def test_a_big_file_comes_back_on_every_platform(tmp_path, platform, skew):
    store.write(f"{tmp_path}/file", len(DATA), aligned_chunks(skew))
    store.sync(str(tmp_path))
    back = memoryview(bytearray(len(DATA)))
    store.read(f"{tmp_path}/file", 0, [*(back[at : at + 1] for at in range(3000)), back[3000:]])
    assert back.obj == DATA
    assert store.stat(f"{tmp_path}/file").size == len(DATA)


def test_aligned_chunks_bypass_the_page_cache(tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except (AttributeError, OSError):
        pytest.skip("no direct I/O here")
    write, direct = os.write, []

    def watched(fd, data):
        direct.append(bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT))
        return write(fd, data)

    monkeypatch.setattr(os, "write", watched)
    store.write(f"{tmp_path}/file", len(DATA), aligned_chunks())
    assert direct == [True] * 9 + [False]


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's advice")
@pytest.mark.parametrize("offset", [0, 1, MIB + 3, 3 * MIB])
def test_a_partly_cached_file_is_read_ahead_and_left_unmapped(tmp_path, monkeypatch, offset):
    monkeypatch.setattr(pages, "_is_on_a_disk", lambda fd: True)
    store.write(path := f"{tmp_path}/file", len(DATA), aligned_chunks())
    store.read(path, MIB, [memoryview(bytearray(10))])
    store.read(path, offset, [back := memoryview(bytearray(len(DATA) - offset))])
    assert back.obj == DATA[offset:]
    for past_the_end in (8 * MIB, 16 * MIB):  # Touching a map there would end the process.
        with pytest.raises(EOFError):
            store.read(path, past_the_end, [back])
    assert path not in Path("/proc/self/maps").read_text()


def test_a_full_disk_is_reported_and_the_partial_file_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "write", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        store.write(f"{tmp_path}/file", len(DATA), aligned_chunks())
    assert not os.listdir(tmp_path)


def test_publishing_syncs_the_file_before_its_name_and_the_folder_after(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(system, "flush", lambda fd: seen.append(os.listdir(tmp_path)))
    store.publish(f"{tmp_path}/manifest", b"{}")
    assert seen == [["manifest.tmp"], ["manifest"]]


def test_each_new_folder_is_synced_into_its_parent(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(system, "flush_folder", synced.append)
    store.make_folder(f"{tmp_path}/a/b")
    assert synced == [str(tmp_path), f"{tmp_path}/a"]


def test_new_files_respect_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        store.write(f"{tmp_path}/folder/file", 0, [])
        store.publish(f"{tmp_path}/manifest", b"")
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"folder": 0o750, "file": 0o640, "manifest": 0o640}


def test_a_duplicate_is_a_hard_link_where_there_are_any(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    assert store.duplicate(f"{tmp_path}/a", f"{tmp_path}/b")
    assert (tmp_path / "b").samefile(tmp_path / "a")
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    assert not store.duplicate(f"{tmp_path}/a", f"{tmp_path}/c")


def test_a_fifo_is_no_file_and_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(FileNotFoundError):
        store.stat(f"{tmp_path}/fifo")
    with pytest.raises(FileNotFoundError):
        locate(tmp_path / "fifo").read_bytes(1)


def test_links_are_removed_and_not_followed(tmp_path):
    store.write(f"{tmp_path}/kept/file", 0, [])
    (tmp_path / "tree").mkdir()
    for link in ["link", "tree/link"]:
        (tmp_path / link).symlink_to(tmp_path / "kept")
    assert store.list(f"{tmp_path}/tree") == [Entry("link", False)]
    for name in ["link", "tree"]:
        store.delete_tree(f"{tmp_path}/{name}")
    assert [entry.name for entry in locate(tmp_path).walk()] == ["kept", "kept/file"]


def test_a_lock_keeps_others_out_and_leaves_no_file(tmp_path):
    entered = threading.Event()

    def rival():
        with store.lock(str(tmp_path)):
            entered.set()

    with store.lock(str(tmp_path)) as held:
        threading.Thread(target=rival, daemon=True).start()
        assert held and not entered.wait(0.1)
    assert entered.wait(10)
    assert not os.listdir(tmp_path)


def test_a_child_forked_under_a_lock_does_not_keep_it(tmp_path):
    wait, release = os.pipe()
    with store.lock(str(tmp_path)):
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(0)
    fd = os.open(tmp_path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.write(release, b"x")
        os.waitpid(child, 0)
        for each in (fd, wait, release):
            os.close(each)


@pytest.mark.parametrize(
    ("line", "reliable"),
    [
        ("bucket {escaped} fuse.gcsfuse rw 0 0", False),
        ("host:/export {escaped} nfs4 rw 0 0", False),
        ("//me@host/share on {plain} (smbfs, nodev, mounted by me)", False),
        ("/dev/sdb {escaped} xfs rw 0 0", True),
        ("bucket {escaped}2 fuse.gcsfuse rw 0 0", True),
    ],
)
def test_there_is_no_lock_on_a_shared_mount(tmp_path, monkeypatch, line, reliable):
    point = tmp_path / "my mount"
    (point / "exp").mkdir(parents=True)
    line = line.format(plain=point, escaped=str(point).replace(" ", r"\040"))
    monkeypatch.setattr(system, "mount_table", lambda: f"/dev/sda / ext4 rw 0 0\n{line}\n")
    with store.lock(f"{point}/exp") as held:
        assert held == reliable


@pytest.mark.parametrize("change", [(system, "fcntl", None), (fcntl, "flock", failing(errno.ENOLCK))])
def test_there_is_no_lock_without_flock(tmp_path, monkeypatch, change):
    monkeypatch.setattr(*change)
    with store.lock(str(tmp_path)) as held:
        assert not held


def pretend(monkeypatch, platform):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform, byteorder=sys.byteorder))


@pytest.mark.parametrize("kind", ["fuse", "ext4"])
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_mount_that_cannot_rename_says_what_to_use_and_keeps_nothing(tmp_path, monkeypatch, kind, code):
    monkeypatch.setattr(system, "mount_table", lambda: f"bucket {tmp_path} {kind} rw 0 0")
    monkeypatch.setattr(os, "replace", failing(code))
    with pytest.raises(recordable.StorageError, match=r"cannot rename .* use the bucket's URL"):
        recordable.save({"a": 1}, tmp_path / "exp")
    assert not os.listdir(tmp_path)


def test_the_trial_of_a_shared_mount_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "mount_table", lambda: f"server {tmp_path} nfs4 rw 0 0")
    store.make_folder(f"{tmp_path}/a/b")
    assert not os.listdir(tmp_path / "a/b")


def test_macos_starts_one_process_for_many_files_and_locks(tmp_path, monkeypatch):
    started = []
    pretend(monkeypatch, "darwin")
    monkeypatch.setattr(system, "time", SimpleNamespace(monotonic=lambda: -1.0))
    monkeypatch.setattr("subprocess.run", lambda *a, **k: started.append(a) or SimpleNamespace(stdout=b""))
    for name in "abc":
        store.make_folder(f"{tmp_path}/{name}")
        with store.lock(str(tmp_path)):
            store.write(f"{tmp_path}/{name}/file", len(DATA), aligned_chunks())
    assert len(started) == 1


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("C:/a/./", "\\\\?\\C:\\a\\"),
        ("//host/share/", "\\\\?\\UNC\\host\\share\\"),
        ("//?/C:/", "\\\\?\\C:\\"),
    ],
)
def test_only_a_long_windows_path_gets_the_prefix(monkeypatch, start, expected):
    assert system.native(start + "x" * 250) == start + "x" * 250
    pretend(monkeypatch, "win32")
    assert system.native(start + "x" * 250) == expected + "x" * 250
    assert system.native(start + "\U0001f600" * 125).startswith(expected)
    assert system.native(start + "x") == start + "x"


class WindowsLimit:
    """`os`, or `os.path`, with Windows's limit on the length of a path that lacks the prefix."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        member = getattr(self._module, name)
        if name == "path":
            return WindowsLimit(member)
        if name == "realpath":  # it keeps the prefix
            return lambda path: path
        if not callable(member) or name == "dirname":
            return member
        return lambda *arguments, **options: member(*map(self._translate, arguments), **options)

    @staticmethod
    def _translate(argument):
        if not isinstance(argument, str):
            return argument
        if argument.startswith("\\\\?\\"):
            assert "/" not in argument
            return argument[4:].replace("\\", "/")
        assert len(argument) < 248
        return argument


class Given(recordable.Recordable):
    """Loads as the path that its `save` was given."""

    def save(self, folder):
        (folder / "path").write_text(str(folder))

    @classmethod
    def load(cls, folder):
        return (folder / "path").read_text()


def test_a_checkpoint_may_have_paths_longer_than_windows_allows(tmp_path, monkeypatch):
    pretend(monkeypatch, "win32")
    monkeypatch.setattr(system, "fcntl", None)
    monkeypatch.delattr(os, "O_DIRECTORY")
    for module in (local, system):
        monkeypatch.setattr(module, "os", WindowsLimit(os))
    folder = locate(tmp_path / ("a" * 150) / ("b" * 150))
    for number in (1, 2):
        recordable.save({"data": DATA[:50_000], "number": number}, folder)
    assert recordable.load(folder) == {"data": DATA[:50_000], "number": 2}
    recordable.save(Given(), folder / "own")
    assert len(recordable.load(folder / "own")) < 200
    store.delete_tree((folder / "own").path)
    manifest = folder / folder.list()[0].name
    assert store.duplicate(manifest.path, f"{folder.path}/new/link")
    store.delete_tree(folder.path)
    assert folder.parent.list() == []
