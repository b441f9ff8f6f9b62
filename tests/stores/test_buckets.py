"""Real gcsfs and s3fs against local servers, with a bad network in between."""

import json
import random
import subprocess
import sys
import traceback
from pathlib import Path

import fsspec
import pytest

from stores import Entry, locate
from stores.remote import bucket, faults, gcs, s3, store
from tests.processes import run_code
from tests.servers import Fault, proxy

MIB = 1 << 20
DATA = random.Random(0).randbytes(17 * MIB)
LAST_PART = r"partNumber=3|uploadType=multipart"
JOINING = r"POST .*(uploadId=|/compose)"


@pytest.fixture
def root(cloud, network, monkeypatch):
    """A folder whose client does not retry, so that each fault reaches the store."""
    monkeypatch.setattr(faults, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(gcs, "COMPOSE_FROM", 9 * MIB)
    place = cloud.through(network.endpoint)
    if place.url.startswith("s3:"):
        place.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    else:
        client = fsspec.get_filesystem_class("gs")
        monkeypatch.setattr(client, "_request", client._request.__wrapped__)
    return place.location


def put(location, data=b"content"):
    location.store.write(location.path, len(data), [memoryview(data)])
    return location


def client(place):
    return fsspec.url_to_fs(place.url, **place.options, use_listings_cache=False)[0]


def open_uploads(place):
    if not place.url.startswith("s3:"):
        return []
    name, _, key = place.location.path.partition("/")
    uploads = client(place).call_s3("list_multipart_uploads", Bucket=name).get("Uploads", [])
    return [upload for upload in uploads if upload["Key"].startswith(key)]


CALLS = {
    "list": lambda file: file.parent.list(),
    "list_trees": lambda file: file.store.list_trees(file.parent.path, ["folder"]),
    "peek": lambda file: file.store.peek(file.path),
    "stat": lambda file: file.store.stat(file.path),
    "read": lambda file: file.read_bytes(7),
    "write": put,
    "write in parts": lambda file: put(file, DATA),
    "publish": lambda file: file.store.publish(file.path, b"{}"),
    "duplicate": lambda file: file.store.duplicate(file.path, file.path + "2"),
    "delete_tree": lambda file: file.store.delete_tree(file.parent.path),
    "delete_file": lambda file: file.store.delete_file(file.path),
    "delete": lambda file: file.store.delete(file.path),
}


@pytest.mark.parametrize("fault", [{"status": 503}, {"status": 429}, {"status": 500, "lands": True}], ids=str)
def test_every_call_outlasts_a_passing_fault(root, network, fault):
    for name, call in CALLS.items():
        file = put(root / "file")
        network.faults[:] = [Fault("", times=2, **fault)]
        call(file)
        assert network.faults[0].times == 0, name


@pytest.mark.parametrize("body", ["short", "broken"])
def test_a_body_that_ends_early_is_asked_for_again(root, network, body):
    file = put(root / "file")
    network.faults.append(Fault("GET", body=body))
    assert file.read_bytes(7) == b"content"


def test_a_fault_that_stays_is_an_os_error_after_growing_pauses(root, network, monkeypatch):
    pauses = []
    monkeypatch.setattr(faults, "PAUSES", (0.001, 0.003, 0.009))
    monkeypatch.setattr("time.sleep", lambda seconds: seconds and pauses.append(seconds))
    network.faults.append(Fault("", status=503, times=100))
    state = random.getstate()
    with pytest.raises(OSError, match=f"cannot list {root}: still failing"):
        root.list()
    assert len(network.requests) == 4
    assert pauses == sorted(pauses) and len(pauses) == 3
    assert random.getstate() == state


@pytest.mark.parametrize("pattern", [LAST_PART, JOINING])
def test_a_step_of_a_large_upload_that_only_seemed_to_fail_is_repeated(cloud, root, network, pattern):
    network.faults.append(Fault(pattern, status=503, lands=True))
    assert put(root / "file", DATA).read_bytes(len(DATA)) == DATA
    assert network.faults[0].times == 0
    assert root.list() == [Entry("file", False)] and not open_uploads(cloud)


def test_an_upload_that_vanished_starts_again(root, network):
    network.faults.append(Fault(JOINING, status=404))
    assert put(root / "file", DATA).read_bytes(len(DATA)) == DATA


@pytest.mark.parametrize("pattern", [LAST_PART, JOINING])
def test_a_failed_upload_leaves_nothing(cloud, root, network, pattern):
    network.faults.append(Fault(pattern, status=403))
    with pytest.raises(PermissionError):
        put(root / "file", DATA)
    assert root.list() == [] and not open_uploads(cloud)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_a_permission_error_at_once_and_shows_no_credential(cloud, network, status):
    place = cloud.through(network.endpoint)
    secret = place.options.get("secret") or "hunter2-hunter2"
    if place.url.startswith("gs:"):
        place.options["session_kwargs"] = {"headers": {"X-Token": secret}}
    network.faults.append(Fault("", status=status, message=f"bad secret {secret}", times=100))
    for name, call in CALLS.items():
        if name in ("duplicate", "list_trees"):  # the write or the listing that takes its place reports it
            continue
        network.requests.clear()
        with pytest.raises(PermissionError, match="permission denied") as raised:
            call(place.location / "file")
        assert len(network.requests) == 1, name
        assert raised.value.__context__ is None
        assert secret not in "".join(traceback.format_exception(raised.value)) + repr(place.location.store)


def test_a_missing_bucket_says_so_and_is_not_created(cloud, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("retried"))
    file = locate(f"{cloud.url[:2]}://mistyped/exp/file", cloud.options)
    file.store.make_folder(file.parent.path)
    for name, call in CALLS.items():
        if name == "delete_file":  # it follows a listing, which reports it
            continue
        with pytest.raises(OSError, match="bucket 'mistyped' does not exist") as raised:
            call(file)
        assert type(raised.value) is OSError, name


def test_a_bucket_survives_the_deletion_of_its_top(root, network):
    top = root.parent.parent
    top.store.delete(top.path)
    assert not any(request.startswith("DELETE") for request in network.requests)


def test_listing_and_deleting_go_past_one_page(root, monkeypatch):
    monkeypatch.setattr(bucket, "PAGE_SIZE", 3)
    for number in range(4):
        put(root / f"{number}-file")
        put(root / f"{number}-folder/file")
    assert len(root.list()) == 8
    root.store.delete_tree(root.path)
    assert root.list() == []


@pytest.mark.parametrize(
    ("page_size", "whole"), [(1, ""), (2, ""), (3, "b"), (4, "b"), (5, "bc"), (6, "bcd")]
)
def test_a_tree_that_may_go_on_past_the_page_is_left_out(root, monkeypatch, page_size, whole):
    for name in "abcd":
        put(root / name / "1"), put(root / name / "2")
    monkeypatch.setattr(bucket, "PAGE_SIZE", page_size)
    assert root.store.list_trees(root.path, [*"bcd"]) == {name: ["1", "2"] for name in whole}


def test_no_tree_is_taken_from_a_server_that_refuses_to_begin_midway_or_does_not_sort(
    root, network, monkeypatch
):
    """S3's directory buckets are documented to do both."""
    put(root / "a/1"), put(root / "b/1")
    network.faults.append(Fault("start-after|startOffset", 400))
    assert root.store.list_trees(root.path, ["a"]) == {}
    unsorted = bucket.Page(["a/1", "b/1", "a/2", "c/1"], "more")
    with monkeypatch.context() as patched:
        patched.setattr(bucket.BucketDriver, "_page", lambda *_, **__: unsorted)
        assert root.store.list_trees(root.path, ["a"]) == {}


def test_another_clients_changes_are_seen_at_once(cloud, root):
    file = put(root / "file")
    assert root.list() and root.store.stat(file.path)
    client(cloud).pipe_file(file.path, b"longer content")
    client(cloud).pipe_file(file.path + "2", b"")
    assert len(root.list()) == 2
    assert file.read_bytes(root.store.stat(file.path).size) == b"longer content"


def test_placeholders_are_folders(cloud, root):
    fs, (bucket, _, key) = client(cloud), root.path.partition("/")
    for name in ["", "empty/", "full/", "full/file"]:
        if hasattr(fs, "call_s3"):  # Older releases of s3fs would strip the slash.
            fs.call_s3("put_object", Bucket=bucket, Key=f"{key}/{name}")
        else:
            fs.pipe_file(f"{root.path}/{name}", b"")
    assert [*root.walk()] == [Entry("empty", True), Entry("full", True), Entry("full/file", False)]
    with pytest.raises(FileNotFoundError):
        root.store.stat((root / "empty").path)
    root.store.delete((root / "empty").path)
    assert root.list() == [Entry("full", True)]
    root.store.delete_tree(root.path)
    assert root.parent.list() == []


def test_no_empty_range_is_requested(root, network):
    assert put(root / "file").read_bytes(0) == b""
    assert not any(
        r.startswith("GET") and ("alt=media" in r or "/storage/" not in r) for r in network.requests
    )


def test_a_large_copy_stays_on_the_server(root, network, monkeypatch):
    monkeypatch.setattr(s3, "COPY_PART_SIZE", 6 * MIB)
    source, target = put(root / "source", DATA), root / "target"
    network.bandwidth = MIB
    network.faults.append(Fault("GET", status=403))
    assert root.store.duplicate(source.path, target.path)
    network.bandwidth, network.faults = float("inf"), []
    assert target.read_bytes(len(DATA)) == DATA


def test_gcs_joins_more_parts_than_one_request_takes(gcs_place, monkeypatch):
    monkeypatch.setattr(gcs, "COMPOSE_FROM", 0)
    monkeypatch.setattr(gcs, "PART_SIZE", MIB // 4)
    assert put(gcs_place.location / "file", DATA).read_bytes(len(DATA)) == DATA
    assert gcs_place.location.list() == [Entry("file", False)]


def test_the_class_that_gcsfs_gives_its_users_works_and_knows_the_kinds_of_bucket(gcs_place, monkeypatch):
    ExtendedGcsFileSystem = pytest.importorskip("gcsfs.extended_gcsfs").ExtendedGcsFileSystem

    # With a plain HTTP endpoint, it takes every bucket for a flat one without asking Google.
    monkeypatch.setattr(fsspec, "filesystem", lambda scheme, **options: ExtendedGcsFileSystem(**options))
    monkeypatch.setattr(gcs, "COMPOSE_FROM", 9 * MIB)
    assert {"_is_zonal_bucket", "_is_bucket_hns_enabled"} <= {*dir(ExtendedGcsFileSystem)}
    root = gcs_place.location
    for call in CALLS.values():
        call(put(root / "file"))
    assert root.list() == []


@pytest.mark.parametrize("size", [9 * MIB, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_s3_gets_at_most_ten_thousand_parts(size):
    assert s3.part_size(size, 8 * MIB) * 10_000 >= size


def test_delete_tree_cancels_the_uploads_of_a_killed_writer(s3_place):
    root = s3_place.location
    name, _, key = root.path.partition("/")
    client(s3_place).call_s3("create_multipart_upload", Bucket=name, Key=f"{key}/file")
    root.store.delete_tree(root.path)
    assert not open_uploads(s3_place)


def start_uploads(place, *names):
    name, _, key = place.location.path.partition("/")
    for each in names:
        client(place).call_s3("create_multipart_upload", Bucket=name, Key=key + each)


def test_only_the_dead_uploads_in_a_folder_are_cancelled(s3_place):
    start_uploads(s3_place, "/dead/a/b", "/dead/c", "/live/a", "2/dead/a")
    root = s3_place.location
    root.store.cancel_uploads(root.path, lambda path: path.startswith("dead/"))
    left = {upload["Key"].rpartition("/exp")[2] for upload in open_uploads(s3_place)}
    assert left == {"/live/a", "2/dead/a"}


@pytest.mark.parametrize("fault", [("GET .*uploads", 403), ("GET .*uploads", 501), ("DELETE", 403)], ids=str)
def test_cancelling_is_quiet_where_it_is_refused(s3_place, fault):
    start_uploads(s3_place, "/file")
    with proxy(s3_place.options["endpoint_url"]) as network:
        network.faults.append(Fault(*fault))
        root = s3_place.through(network.endpoint).location
        root.store.cancel_uploads(root.path, lambda path: True)
    assert network.faults[0].times == 0 and len(open_uploads(s3_place)) == 1


def test_uploads_are_found_past_one_page_and_on_minio(s3_place, monkeypatch):
    """moto does not page, and MinIO finds nothing by a prefix, so these are their answers."""

    def call_s3(fs, operation, Bucket, Prefix=None, KeyMarker="", **arguments):
        if operation == "abort_multipart_upload":
            return cancelled.append(arguments["Key"])
        rest = [] if Prefix else [key for key in ["a/1", "a/2", "b/1"] if key > KeyMarker]
        return {
            "ResponseMetadata": {"HTTPHeaders": {"server": "MinIO"}},
            "Uploads": [{"Key": key, "UploadId": "id"} for key in rest[:1]],
            "IsTruncated": len(rest) > 1,
            "NextKeyMarker": min(rest, default=""),
            "NextUploadIdMarker": "id",
        }

    cancelled, root = [], locate("s3://bucket/a", {**s3_place.options, "skip_instance_cache": True})
    with monkeypatch.context() as patched:
        patched.setattr("s3fs.S3FileSystem.call_s3", call_s3)
        root.store.cancel_uploads(root.path, lambda path: True)
    assert cancelled == ["a/1", "a/2"]


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256", None])
def test_s3_is_given_the_checksums_of_the_parts_if_the_user_asked_for_them(s3_place, monkeypatch, algorithm):
    """moto neither returns nor requires them, as Amazon and MinIO do."""
    call, listed = s3.S3Driver._call, []

    def with_checksums(driver, operation, path, **arguments):
        listed.extend(arguments.get("MultipartUpload", {}).get("Parts", ()))
        return {f"Checksum{algorithm or 'CRC32'}": "sum"} | call(driver, operation, path, **arguments)

    monkeypatch.setattr(s3.S3Driver, "_call", with_checksums)
    s3_place.options["s3_additional_kwargs"] = {"ChecksumAlgorithm": algorithm} if algorithm else {}
    assert put(s3_place.location / "file", DATA).read_bytes(len(DATA)) == DATA
    names = {"PartNumber", "ETag"} | ({f"Checksum{algorithm}"} if algorithm else set())
    assert [part.keys() for part in listed] == [names] * 3


@pytest.mark.parametrize("status", [400, 403, 501])
def test_a_refused_copy_is_no_error_and_is_soon_not_asked_for_again(root, network, monkeypatch, status):
    source = put(root / "source")
    network.faults.append(refusal := Fault("(PUT|POST) .*target", status, times=100))
    assert not any(root.store.duplicate(source.path, f"{root.path}/target{number}") for number in range(9))
    assert refusal.times == 100 - store.REFUSALS
    network.faults.clear()
    monkeypatch.setattr(store, "COPY_PAUSE", 0)
    assert root.store.duplicate(source.path, f"{root.path}/target")


@pytest.mark.parametrize("size", [7, 17 * MIB])
def test_an_upload_that_gcs_calls_gone_starts_again(gcs_place, size):
    with proxy(gcs_place.options["endpoint_url"]) as network:
        network.faults.append(Fault("POST .*(upload_id|uploadType=multipart)", 410))
        put(gcs_place.through(network.endpoint).location / "file", DATA[:size])
    assert network.faults[0].times == 0
    assert (gcs_place.location / "file").read_bytes(size) == DATA[:size]


def test_a_large_upload_works_while_the_program_exits(cloud):
    code = f"""if True:
        import atexit, stores
        file = stores.locate({cloud.url!r}, {cloud.options!r}) / "file"
        file.list()
        atexit.register(file.store.write, file.path, 9 << 20, [memoryview(bytes(9 << 20))])
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
    assert cloud.location.list() == [Entry("file", False)]


@pytest.mark.slow
@pytest.mark.parametrize(("service", "mode"), [("gcs", ""), ("s3", "legacy"), ("s3", "standard")])
def test_the_clients_own_retries_draw_nothing_from_the_global_generator(request, service, mode):
    code = """
        import json, random, sys, stores
        before = random.getstate()
        print(stores.locate(sys.argv[1], json.loads(sys.argv[2])).list(), random.getstate() == before)
    """
    place = request.getfixturevalue(f"{service}_place")
    with proxy(place.options["endpoint_url"]) as network:
        network.faults.append(Fault("", 503))
        options = json.dumps(place.through(network.endpoint).options)
        assert run_code(code, place.url, options, AWS_RETRY_MODE=mode) == "[] True\n"
    assert len(network.requests) == 2
