"""Every public call on `gs://` and `s3://`, through the real clients."""

import copy
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback

import fsspec
import numpy as np
import pytest
import torch
from loguru import logger

import recordable
from recordable.checkpoint.commit import clear_attempts
from recordable.format.layout import SaveId
from recordable.format.manifest import BLOCK
from tests import processes, servers
from tests.checkpoint.injection import logged, watched
from tests.checkpoint.states import TwoFiles, assert_tidy, content, number_of, state, stored_number
from tests.servers import Fault
from tests.stores.places import azure_place


@pytest.fixture
def no_local_disk(tmp_path, monkeypatch):
    """Any use of a temporary folder fails, and the current one has to stay empty."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    yield
    assert os.listdir(here) == []


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "settings": recordable.DictRecordable({"seed": seed})}


@pytest.fixture
def saved():
    return training(1)  # Its first optimizer makes torch look for a temporary folder.


def assert_same(found, saved):
    torch.testing.assert_close(found["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)
    states = (each["optimizer"].state_dict()["state"] for each in (found, saved))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert found["settings"] == saved["settings"]


def test_every_function_takes_a_url_and_uses_no_local_disk(place, saved, no_local_disk):
    url, given = place.url, {"storage_options": place.options}
    recordable.save(saved, url, metadata={"note": "x"}, **given)
    assert_same(recordable.load(url, **given), saved)
    assert_same(recordable.load(url, mmap=True, **given), saved)
    assert list(recordable.load(url, only=["model"], **given)) == ["model"]
    recordable.restore(live := training(2), url, **given)
    assert_same(live, saved)
    assert recordable.inspect(url, **given).metadata == {"note": "x"}
    recordable.verify(url, **given)


def test_the_protocols_calls_take_a_url_and_use_no_local_disk(cloud, no_local_disk):
    given, record = {"storage_options": cloud.options}, recordable.DictRecordable({"a": 1})
    assert record.save(f"{cloud.url}/one", **given) is True
    assert recordable.DictRecordable.load(f"{cloud.url}/one", **given) == record
    assert recordable.runtime_load_recordable(f"{cloud.url}/one", **given) == record
    recordable.save_recordable_mapping(f"{cloud.url}/many", {"x": record}, **given)
    assert recordable.runtime_load_recordable_mapping(f"{cloud.url}/many", **given) == {"x": record}
    with recordable.options(**given):
        recordable.RecordableTorchModuleMapping({"x": torch.nn.Linear(1, 2)}).save(f"{cloud.url}/net")
        assert recordable.runtime_load_recordable_module(f"{cloud.url}/net")["x"].out_features == 2


@pytest.mark.parametrize("background", [False, True])
def test_a_run_in_a_bucket_keeps_prunes_and_resumes_with_no_local_disk(cloud, no_local_disk, background):
    rules = {"keep_last": 1, "keep_best": 1, "metric": "loss", "mode": "min", "background": background}
    with recordable.Run(cloud.url, **rules, storage_options=cloud.options) as run:
        for step, loss in {1: 0.5, 3: 0.1, 5: 0.3, 7: 0.4}.items():
            run.save(step, state(step), metrics={"loss": loss})
    run = recordable.Run(cloud.url, **rules, storage_options=cloud.options)
    assert run.steps() == [3, 7] and number_of(run.load("best")) == 3
    assert run.resume(live := state(1)) == number_of(live) == 7
    assert stored_number(run.path(3), storage_options=cloud.options) == 3
    recordable.verify(cloud.url, storage_options=cloud.options)


def test_a_new_process_saves_and_loads_a_users_files_and_cleans_up_after_them(cloud, tmp_path):
    """It is also another client, whose step this one sees although it has listed the folder before."""
    run = recordable.Run(cloud.url, storage_options=cloud.options)
    run.save(1, {"own": TwoFiles(1, 1)})
    assert run.steps() == [1]
    code = f"""
        import os, tempfile, recordable
        from tests.checkpoint.states import TwoFiles

        run = recordable.Run({cloud.url!r}, storage_options={cloud.options!r})
        ours = lambda: [name for name in os.listdir(tempfile.gettempdir()) if "recordable" in name]
        run.save(2, {{"own": TwoFiles(2, 2)}})
        assert not ours()
        assert run.load(1) == {{"own": TwoFiles(1, 1)}} and ours()
    """
    processes.run_code(code, TMPDIR=str(tmp_path))
    assert not list(tmp_path.glob("*recordable*"))
    assert run.steps() == [1, 2] and run.load() == {"own": TwoFiles(2, 2)}


def test_a_file_of_several_parts_comes_back_and_a_partial_load_fetches_only_its_blocks(cloud):
    generator = np.random.default_rng(0)
    saved = {f"t{index}": generator.integers(256, size=2 * BLOCK, dtype=np.uint8) for index in range(9)}
    recordable.save(saved, cloud.location)
    np.testing.assert_equal(recordable.load(cloud.location), saved)
    folder, log = logged(cloud.location)
    np.testing.assert_equal(recordable.load(folder, at="t4"), saved["t4"])
    fetched = sum(len(buffer) for name, *arguments in log if name == "read" for buffer in arguments[-1])
    assert 2 * BLOCK < fetched < 3.1 * BLOCK


def test_a_save_and_a_load_outlast_a_bad_network(cloud, network):
    folder = cloud.through(network.endpoint).location
    recordable.save({}, folder)
    network.faults += [Fault("^(PUT|POST) .*manifest", 503, lands=True), Fault("^DELETE", 503, lands=True)]
    network.faults += [Fault("^(PUT|POST)", 503, lands=True)]
    recordable.save(state(2), folder)
    network.faults += [Fault("^GET .*safetensors(?!$)|^GET /checkpoints-.*safetensors", body="short")]
    assert stored_number(folder) == 2
    assert not any(fault.times for fault in network.faults[1:])
    assert_tidy(cloud.location)


def test_a_manifest_that_is_long_or_that_the_network_cuts_short_is_not_taken_for_damaged(cloud, network):
    folder = cloud.through(network.endpoint).location
    recordable.save(state(1), folder)
    network.faults.append(Fault("^GET .*manifest", body="short"))
    assert stored_number(folder) == 1 and network.faults[0].times == 0
    recordable.save(state(3), folder, metadata=(metadata := {"notes": "x" * 2 * BLOCK}))
    assert recordable.inspect(folder).metadata == metadata


def test_a_save_whose_file_was_deleted_under_it_fails_and_keeps_the_old_checkpoint(cloud):
    def lose_the_record(name, call, arguments):
        return None if name == "write" and arguments[0].endswith("dict/record.json") else call(*arguments)

    recordable.save(state(1), cloud.location)
    with pytest.raises(recordable.StorageError, match=r"record\.json was removed or changed"):
        recordable.save(state(3), watched(cloud.location, lose_the_record))
    assert stored_number(cloud.location) == 1
    assert_tidy(cloud.location)


def test_so_does_one_whose_file_was_deleted_while_its_manifest_was_on_the_way(cloud):
    def lose_a_file(name, call, arguments):
        if name == "write":
            written.append(arguments[0])
        if name == "publish":
            cloud.location.store.delete(written[0])
        return call(*arguments)

    written = []
    recordable.save(state(1), cloud.location)
    with pytest.raises(recordable.StorageError, match="was removed during the save"):
        recordable.save(state(3), watched(cloud.location, lose_a_file))
    assert stored_number(cloud.location) == 1
    assert_tidy(cloud.location)


@pytest.mark.parametrize("are_gone", [True, False])
def test_a_failed_last_look_at_the_files_keeps_the_old_checkpoint(are_gone, cloud):
    def fail_after_publishing(name, call, arguments):
        if name == "publish":
            published.append(name)
            clear_attempts(cloud.location, lambda _: are_gone)
        if name == "stat" and published:
            raise OSError("503")
        return call(*arguments)

    published = []
    recordable.save(state(1), cloud.location)
    with pytest.raises(recordable.StorageError) if are_gone else pytest.warns(match="older files remain"):
        recordable.save(state(3), watched(cloud.location, fail_after_publishing))
    assert stored_number(cloud.location) == (1 if are_gone else 3)


def every_call(url, options):
    given = {"storage_options": options}
    return [
        lambda: recordable.save({}, url, **given),
        lambda: recordable.load(url, **given),
        lambda: recordable.restore({}, url, **given),
        lambda: recordable.inspect(url, **given),
        lambda: recordable.verify(url, **given),
        lambda: recordable.DictRecordable.load(url, **given),
        lambda: recordable.Run(url, **given).resume({}),
    ]


def test_a_missing_bucket_is_no_missing_checkpoint_and_no_new_run(cloud):
    for call in every_call(cloud.url.replace("://checkpoints", "://mistyped"), cloud.options):
        with pytest.raises(recordable.StorageError, match=r"the bucket 'mistyped.*' does not exist"):
            call()


def test_a_refusal_fails_each_call_at_once_and_shows_no_credential(cloud, network):
    options = cloud.through(network.endpoint).options
    secret = options.get("secret", "no secret")
    network.faults.append(Fault("", 403, f"{options.get('secret')} may not", times=1000))
    for call in every_call(cloud.url, options):
        network.requests.clear()
        with pytest.raises(recordable.StorageError, match="permission denied") as raised:
            call()
        assert secret not in "".join(traceback.format_exception(raised.value))
        assert len(network.requests) <= 2


def test_no_file_and_no_log_line_holds_the_location_or_a_credential(s3_place):
    options, lines = copy.deepcopy(s3_place.options), []
    logger.enable("recordable")
    sink = logger.add(lines.append)
    try:
        run = recordable.Run(s3_place.url, storage_options=options)
        run.save(1, state(1) | {"own": TwoFiles(1, 1)})
        description = recordable.inspect(s3_place.url, storage_options=options)
    finally:
        logger.remove(sink)
        logger.disable("recordable")
    folder = s3_place.location
    stored = b"".join(content(folder / name) for name, is_folder in folder.walk() if not is_folder)
    assert lines and options == s3_place.options and folder.parent.name.encode() not in stored
    shown = stored + f"{lines} {run!r} {run.path(1)}".encode() + pickle.dumps(description)
    assert not any(options[name].encode() in shown for name in ("key", "secret", "endpoint_url"))


def test_a_save_that_may_not_delete_counts_and_warns(cloud, network):
    recordable.save(state(1), folder := cloud.through(network.endpoint).location)
    network.faults.append(Fault("^DELETE", 403, times=1000))
    with pytest.warns(UserWarning, match="(?s)older files remain.*permission denied"):
        recordable.save(state(2), folder)
    assert stored_number(folder) == 2


@pytest.mark.parametrize("status", [400, 403])
def test_a_run_uploads_the_files_that_it_may_not_copy(cloud, network, status):
    run = recordable.Run(cloud.through(network.endpoint).location)
    run.save(1, frozen := {"frozen": np.arange(1 << 16)})
    network.faults.append(Fault("^PUT .*builtins.dict.*safetensors|rewriteTo", status))
    run.save(2, frozen)
    assert network.faults[0].times == 0
    np.testing.assert_equal(run.load(2), frozen)


class Uploads:
    """The unfinished multipart uploads in a place."""

    def __init__(self, place):
        self._fs = fsspec.filesystem("s3", **place.options)
        self._bucket, _, self._folder = place.location.path.partition("/")

    def start(self, name):
        self._fs.call_s3("create_multipart_upload", Bucket=self._bucket, Key=f"{self._folder}/{name}")

    def names(self):
        found = self._fs.call_s3("list_multipart_uploads", Bucket=self._bucket).get("Uploads", ())
        keys = [upload["Key"] for upload in found if upload["Key"].startswith(self._folder)]
        return sorted(key.removeprefix(f"{self._folder}/") for key in keys)


def test_a_save_cancels_the_uploads_of_earlier_saves_only(s3_place):
    recordable.save({}, s3_place.location)
    spared = ["mine/file", "save-000002-ffffffffff/file", "save-000003-00000000/file"]
    uploads = Uploads(s3_place)
    for name in ["save-000001-ffffffff/a/file", "save-000002-0000/file", *spared]:
        uploads.start(name)
    recordable.save({}, s3_place.location)
    assert uploads.names() == spared


def test_the_next_save_cancels_what_a_save_began_that_was_killed_before_any_file_landed(
    s3_place, monkeypatch
):
    uploads = Uploads(s3_place)
    with servers.proxy(s3_place.options["endpoint_url"]) as network:
        network.faults.append(Fault("^PUT .*(partNumber|json)", stall="request", times=100))
        options = s3_place.through(network.endpoint).options
        code = (
            f"import recordable; recordable.save(bytes(9 << 20), {s3_place.url!r}, storage_options={options})"
        )
        with subprocess.Popen([sys.executable, "-c", code]) as job:
            try:
                while job.poll() is None and not uploads.names():
                    time.sleep(0.05)
            finally:
                job.kill()
    assert uploads.names()
    monkeypatch.setattr(SaveId, "new", lambda number: SaveId(number, "00000000"))  # it loses any tie
    recordable.save(state(1), s3_place.location)
    assert not uploads.names()
    assert_tidy(s3_place.location)


def test_azure_takes_every_function_a_large_file_and_a_run(saved, no_local_disk):
    test_every_function_takes_a_url_and_uses_no_local_disk(azure_place(), saved, None)
    test_the_protocols_calls_take_a_url_and_use_no_local_disk(azure_place(), None)
    test_a_file_of_several_parts_comes_back_and_a_partial_load_fetches_only_its_blocks(azure_place())
    for background in (False, True):
        test_a_run_in_a_bucket_keeps_prunes_and_resumes_with_no_local_disk(azure_place(), None, background)
