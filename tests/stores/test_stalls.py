"""Servers that go silent, and transfers that are only slow, with the real clients and their own retries."""

import asyncio
import random
import re
import sys
import time
from types import SimpleNamespace

import aiohttp
import fsspec
import numpy as np
import pytest

import recordable
from stores import locate
from stores.remote import faults, gcs, patience, traffic
from tests.servers import Fault, proxy

MIB = 1 << 20
DATA = random.Random(0).randbytes(17 * MIB)
UPLOAD = "partNumber|upload_id|uploadType=multipart|PUT [^?]*(file|safetensors)$"
SILENT = "took and sent no data .* RECORDABLE_STALL_TIMEOUT"


@pytest.fixture
def allow(cloud, network, monkeypatch):
    """Gives a file behind the proxy, in a store that allows each attempt so many seconds of silence."""

    def file_with(seconds):
        monkeypatch.setattr(faults, "PAUSES", (0, 0, 0, 0))
        monkeypatch.setenv("RECORDABLE_STALL_TIMEOUT", str(5 * seconds))
        return cloud.through(network.endpoint).location / "file"

    return file_with


def put(location, data=b"content"):
    location.store.write(location.path, len(data), [memoryview(data)])
    return location


@pytest.mark.parametrize(("stall", "size"), [("request", 8 * MIB), ("request", 17 * MIB), ("answer", 7)])
def test_a_stalled_upload_is_tried_again(cloud, network, allow, stall, size):
    network.faults.append(Fault(UPLOAD, stall=stall))
    put(allow(0.5), DATA[:size])
    assert network.faults[0].times == 0
    assert (cloud.location / "file").read_bytes(size) == DATA[:size]


@pytest.mark.parametrize("stall", ["answer", "body"])
def test_a_stalled_download_is_tried_again(cloud, network, allow, stall):
    put(cloud.location / "file", DATA[:MIB])
    network.faults.append(Fault("GET", stall=stall))
    assert allow(0.5).read_bytes(MIB) == DATA[:MIB]
    assert network.faults[0].times == 0


def test_a_silent_server_gets_four_attempts_then_one_for_each_call_until_it_is_back(network, allow):
    file = put(allow(0.3))
    network.requests.clear()
    network.faults.append(Fault("", stall="request", times=100))
    with pytest.raises(OSError, match=SILENT):
        file.store.publish(file.path, b"{}")
    assert len(network.requests) == 4
    with pytest.raises(OSError, match=SILENT):
        file.parent.list()
    assert len(network.requests) == 5
    network.faults.clear()
    assert file.read_bytes(7) == b"content"


def test_patience_returns_some_time_after_giving_up(network, allow, monkeypatch):
    monkeypatch.setattr(patience, "BRIEF_ATTEMPTS", 1)
    file = put(allow(0.2))
    network.faults.append(Fault("", stall="answer", times=5))
    with pytest.raises(OSError, match=SILENT):
        file.read_bytes(7)
    time.sleep(0.2)
    assert file.read_bytes(7) == b"content" and network.faults[0].times == 0


def test_the_clients_own_retries_after_a_hangup_are_no_progress(s3_place, monkeypatch):
    """s3fs and botocore together try 25 times."""
    monkeypatch.setattr(faults, "PAUSES", ())
    monkeypatch.setattr("botocore.retryhandler.random", SimpleNamespace(random=lambda: 0))
    monkeypatch.setenv("RECORDABLE_STALL_TIMEOUT", "4")
    with proxy(s3_place.options["endpoint_url"]) as network:
        network.faults.append(Fault("", stall="answer", stall_seconds=0.3, times=100))
        with pytest.raises(OSError, match=SILENT):
            s3_place.through(network.endpoint).location.list()
    assert len(network.requests) < 10


def test_a_save_with_many_stalled_parts_fails_once_and_keeps_the_old_checkpoint(
    cloud, network, allow, monkeypatch
):
    monkeypatch.setattr(gcs, "COMPOSE_FROM", 9 * MIB)
    monkeypatch.setattr("stores.remote.driver.CONNECTIONS", 1)
    recordable.save([1], cloud.location)
    before = [*cloud.location.walk()]
    network.faults.append(stalls := Fault(UPLOAD, stall="request", times=100))
    with pytest.raises(recordable.StorageError, match=SILENT):
        recordable.save([np.ones(17 * MIB, np.uint8) for _ in range(4)], allow(0.4).parent)
    assert 100 - stalls.times <= 4 + 4  # not four attempts for each file in turn
    assert recordable.load(cloud.location) == [1] and [*cloud.location.walk()] == before


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="the kernel does not show its queue")
def test_a_slow_transfer_is_not_cut_off(network, allow):
    """Each way takes as long as five silent attempts, and the kernel takes most of the upload at once."""
    file, data = allow(0.4), DATA[: 2 * MIB]
    file.parent.list()
    network.requests.clear()
    network.faults.append(Fault("", trickle=MIB, times=2))
    assert put(file, data).read_bytes(len(data)) == data
    assert len(network.requests) == 2


def test_a_read_timeout_given_to_the_client_ends_a_stalled_upload(cloud, network, monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", (0,))
    place = cloud.through(network.endpoint)
    if place.url.startswith("s3:"):
        place.options["config_kwargs"] = {"read_timeout": 0.3}
    else:
        place.options["requests_timeout"] = aiohttp.ClientTimeout(sock_read=0.3)
    network.faults.append(Fault(UPLOAD, stall="request", times=100))
    with pytest.raises(OSError, match=r"no data for 0\.6 s"):
        put(place.location / "file", DATA[: 8 * MIB])


def test_a_wrapped_client_is_watched_too(cloud, network, allow):
    allow(0.5)
    place = cloud.through(network.endpoint)
    inner = fsspec.filesystem(place.url[:2], **place.options)
    network.faults.append(Fault(UPLOAD, stall="request"))
    file = put(locate("dir://file", {"path": cloud.location.path, "fs": inner}))
    assert network.faults[0].times == 0 and file.read_bytes(7) == b"content"


def test_a_stall_that_a_client_reports_as_a_missing_file_is_still_a_stall(monkeypatch):
    monkeypatch.setattr(faults, "PAUSES", ())
    monkeypatch.setenv("RECORDABLE_STALL_TIMEOUT", "1")
    with proxy("http://127.0.0.1:1") as network:
        network.faults.append(Fault("", stall="answer", times=100))
        file = locate(f"{network.endpoint}/file")
        with pytest.raises(OSError, match=SILENT):
            file.store.stat(file.path)


def test_buckets_are_watched_where_fsspecs_loop_cannot_be(network, allow, monkeypatch):
    monkeypatch.setattr(traffic, "get_loop", asyncio.AbstractEventLoop)
    network.faults.append(Fault(UPLOAD, stall="request"))
    assert put(allow(0.5), DATA).read_bytes(len(DATA)) == DATA
    assert network.faults[0].times == 0


def test_work_that_uses_no_socket_is_not_taken_for_silence(monkeypatch):
    monkeypatch.setenv("RECORDABLE_STALL_TIMEOUT", "0.1")
    loop, persist = traffic.observed_loop(), patience.Patience().persist
    assert persist(lambda: fsspec.asyn.sync(loop, asyncio.sleep, 0.3, "done")) == "done"


def test_the_users_own_calls_on_the_same_loop_are_left_alone(cloud, network, allow):
    file = put(allow(0.2))
    network.latency = 0.6
    network.requests.clear()
    fs = fsspec.filesystem(cloud.url[:2], **cloud.through(network.endpoint).options)
    assert fs.cat_file(file.path, start=0, end=7) == b"content"
    assert len(network.requests) == 1


@pytest.mark.parametrize("text", ["5m", "0", "-1", "nan"])
def test_a_bad_timeout_is_refused_by_name(monkeypatch, text):
    monkeypatch.setenv("RECORDABLE_STALL_TIMEOUT", text)
    with pytest.raises(
        ValueError, match=f"RECORDABLE_STALL_TIMEOUT must be a positive .*'{re.escape(text)}'"
    ):
        recordable.save({}, "memory://exp")
