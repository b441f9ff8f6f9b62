"""The promises of the `Store` protocol, on every store."""

import gc
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stores import Entry
from tests.servers import Place
from tests.stores.places import azure_place, like_hdfs

MIB = 1 << 20


@pytest.fixture(params=["local", "memory", "gcs", "s3", "directory", "arrow", "azure"])
def root(request, tmp_path):
    if request.param == "directory":  # an fsspec file system with real folders
        return Place("dir://top/exp", {"path": str(tmp_path), "target_protocol": "file"}).location
    if request.param == "arrow":
        return like_hdfs(tmp_path).location
    if request.param == "azure":
        return azure_place().location
    return request.getfixturevalue(f"{request.param}_place").location


def put(location, data=b"content"):
    location.store.write(location.path, len(data), [memoryview(data)])
    return location


def get(location):
    return bytes(location.read_bytes(location.store.stat(location.path).size))


def through_one_buffer(data, step):
    buffer = memoryview(bytearray(step))
    for at in range(0, len(data), step):
        piece = data[at : at + step]
        buffer[: len(piece)] = piece
        yield buffer[: len(piece)]


@pytest.mark.parametrize("size", [0, 1, 70_001, 8 * MIB, 16 * MIB, 17 * MIB + 3])
def test_a_file_comes_back_as_written_from_a_reused_buffer(root, size):
    data = random.Random(size).randbytes(size)
    file = root / "a/b/file"
    root.store.write(file.path, size, through_one_buffer(data, size // 7 + 1))
    assert get(file) == data


def test_line_ends_are_kept(root):
    assert get(put(root / "file", b"\r\na\n\r")) == b"\r\na\n\r"


def test_a_read_fills_each_buffer_in_turn(root):
    put(root / "file", bytes(range(100)))
    buffers = [memoryview(bytearray(3)), memoryview(bytearray(0)), memoryview(bytearray(8)).cast("f")]
    root.store.read((root / "file").path, 10, buffers)
    assert b"".join(buffers) == bytes(range(10, 21))


@pytest.mark.parametrize(("offset", "size"), [(0, 8), (5, 3), (7, 1), (1000, 1)])
def test_reading_past_the_end_is_an_eof_error(root, offset, size):
    with pytest.raises(EOFError):
        root.store.read(put(root / "file").path, offset, [memoryview(bytearray(size))])


@pytest.mark.parametrize("name", ["missing", "folder", "folder/file/below", "fold"])
def test_only_a_file_can_be_read(root, name):
    put(root / "folder/file")
    with pytest.raises(FileNotFoundError):
        root.store.stat((root / name).path)
    with pytest.raises(FileNotFoundError):
        (root / name).read_bytes(1)


def test_a_listing_has_the_folders_own_names_only(root):
    for name in ["a", "ab/c", "ab/d/e", "abc/f"]:
        put(root / name)
    assert root.list() == [Entry("a", False), Entry("ab", True), Entry("abc", True)]
    assert (root / "ab").list() == [Entry("c", False), Entry("d", True)]
    assert (root / "a").list() == (root / "missing").list() == []


@pytest.mark.parametrize(
    "name", ["w[0]", "w*", "w?x=1", "a b", "é模型", "100%25", "a#1", "a+b&c", "{x}", "a::b"]
)
def test_a_name_means_only_itself(root, name):
    put(root / "w0/w0", b"bystander")
    file = put(root / name / name)
    assert (root / name).list() == [Entry(name, False)]
    assert root.store.duplicate(file.path, (root / name / "copy").path)
    assert get(file) == get(root / name / "copy") == b"content"
    root.store.delete(file.path)
    root.store.delete_tree((root / name).path)
    assert [entry.name for entry in root.walk()] == ["w0", "w0/w0"]


@pytest.mark.parametrize("size", [100, 9 * MIB])
def test_a_failing_source_leaves_no_file_and_keeps_its_error(root, size):
    failure = FileNotFoundError("the source vanished")

    def chunks():
        yield memoryview(bytes(size))
        raise failure

    with pytest.raises(FileNotFoundError) as raised:
        root.store.write((root / "file").path, size + 1, chunks())
    assert raised.value is failure
    failure.__traceback__ = None
    del raised
    gc.collect()
    assert root.list() == []


@pytest.mark.parametrize("size", [100, 9 * MIB])
@pytest.mark.parametrize("extra", [-1, 1])
def test_another_size_than_announced_leaves_no_file(root, size, extra):
    with pytest.raises(OSError, match="announced"):
        root.store.write(
            (root / "file").path, size, [memoryview(bytes(size - 1)), memoryview(bytes(1 + extra))]
        )
    assert root.list() == []


def test_publishing_can_be_repeated_and_leaves_one_file(root):
    root.store.make_folder(root.path)
    for _ in range(2):
        root.store.publish((root / "manifest").path, b"{}")
    root.store.sync(root.path)
    assert root.list() == [Entry("manifest", False)]
    assert get(root / "manifest") == b"{}"


def test_a_duplicate_outlives_changes_to_its_source(root):
    source, target = put(root / "source", b"old"), root / "new/folder/target"
    for _ in range(2):
        assert root.store.duplicate(source.path, target.path)
    put(source, b"newer")
    assert (get(source), get(target)) == (b"newer", b"old")


def test_duplicating_a_missing_file_is_not_found(root):
    with pytest.raises(FileNotFoundError):
        root.store.duplicate((root / "missing").path, (root / "target").path)


def test_only_buckets_give_a_version_and_it_follows_the_bytes(root):
    first = root.store.stat(put(root / "file", b"one").path)
    assert root.store.stat((root / "file").path) == first
    second = root.store.stat(put(root / "file", b"two").path)
    if str(root).startswith(("gs:", "s3:")):
        assert first.version != second.version
    else:
        assert first.version is second.version is None


def test_delete_takes_a_file_or_an_empty_folder_and_nothing_else(root):
    file = put(root / "folder/file")
    for name in ["missing", "folder", "folder/file/below"]:
        root.store.delete((root / name).path)
    assert get(file) == b"content"
    root.store.delete(file.path)
    root.store.delete((root / "folder").path)
    assert root.list() == []


def test_delete_tree_spares_files_and_names_that_start_alike(root):
    for name in ["save/a", "save/b/c/d", "save-2/a", "saved"]:
        put(root / name)
    root.store.make_folder((root / "save/empty").path)
    for name in ["save", "save", "saved"]:
        root.store.delete_tree((root / name).path)
    assert [entry.name for entry in root.walk()] == ["save-2", "save-2/a", "saved"]


def test_the_shortcuts_give_the_truth_or_nothing(root):
    for name in ["a/1", "a-b/2", "ab/c/3", "ab/4", "b", "c/5"]:
        put(root / name)
    trees = root.store.list_trees(root.path, ["ab", "a", "b", "missing"])
    start, empty = (root.store.peek(file.path) for file in (root / "b", put(root / "empty", b"")))
    if str(root).startswith(("gs:", "s3:")):
        assert (trees, start, empty) == ({"a": ["1"], "ab": ["4", "c/3"]}, b"content", b"")
    else:
        assert (trees, start, empty) == ({}, b"", b"")
    root.store.delete_tree((root / "ab").path, trees.get("ab"))
    for _ in range(2):
        root.store.delete_file((root / "b").path)
    assert [entry.name for entry in root.list()] == ["a", "a-b", "c", "empty"]


def test_cancelling_uploads_leaves_finished_files(root):
    file = put(root / "folder/file")
    for folder in [root, root / "missing"]:
        root.store.cancel_uploads(folder.path, lambda path: True)
    assert get(file) == b"content"


def test_the_holder_of_a_lock_can_move(root):
    put(root / "from/file")
    with root.store.lock(root.path) as held:
        assert held == (root.local_path is not None)
        if held:
            root.store.move((root / "from").path, (root / "to").path)
            assert root.list() == [Entry("to", True)]


def test_threads_can_share_a_store(root):
    def round_trip(number):
        data = bytes([number]) * 1000
        return get(put(root / f"deep/folder/{number}", data)) == data and bool(root.list())

    with ThreadPoolExecutor(root.store.threads) as pool:
        assert all(pool.map(round_trip, range(32)))
    assert root.store.read_size % MIB == 0


def test_a_forked_child_can_use_its_parents_store(root):
    file = put(root / "file")

    def child():
        assert get(file) == get(put(root / "other")) == b"content"

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert get(file) == b"content"
