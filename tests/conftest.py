"""The quick tier, and fixtures that each give a fresh `Place` to save to."""

import os
import uuid
from importlib.util import find_spec

import pytest

from tests import servers  # first of all: it keeps the cloud clients from contacting outside hosts

# transformers 4 fails to import beside Keras 3, unless it is told to leave TensorFlow alone.
os.environ.update(USE_TF="0", HF_HUB_DISABLE_TELEMETRY="1")

SLOW_FOLDERS = ("devices", "distributed", "examples", "integrations")
"""The stand-in for GPUs, several ranks, whole training jobs and the heavy libraries."""


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests and the cloud servers")


def pytest_ignore_collect(collection_path, config):
    """They are not even imported, which alone takes long."""
    if config.getoption("quick") and collection_path.name in SLOW_FOLDERS:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if not (item.get_closest_marker("slow") or _needs_a_server(item))]


def _needs_a_server(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {*item.fixturenames, *(each for each in parameters if isinstance(each, str))}
    return not names.isdisjoint({"gcs", "s3", "gcs_place", "s3_place", "gcs_server", "s3_server"})


def _require(*packages):
    for package in packages:
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")


@pytest.fixture(scope="session")
def gcs_server():
    _require("gcp_storage_emulator")
    with servers.gcs_server() as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    _require("moto", "s3fs")
    with servers.s3_server() as server:
        yield server


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def local_place(tmp_path):
    return servers.Place(str(tmp_path / "place" / "exp"))


@pytest.fixture
def memory_place():
    yield from _emptied_afterwards(servers.Place(f"memory://{uuid.uuid4().hex[:12]}/exp"))


@pytest.fixture
def gcs_place(gcs_server):
    yield from _emptied_afterwards(gcs_server.place())


@pytest.fixture
def s3_place(s3_server):
    yield from _emptied_afterwards(s3_server.place())


@pytest.fixture(params=["local", "memory", "gcs", "s3"])
def place(request):
    return request.getfixturevalue(f"{request.param}_place")


@pytest.fixture(params=["gcs", "s3"])
def cloud(request):
    return request.getfixturevalue(f"{request.param}_place")


@pytest.fixture
def network(cloud):
    with servers.proxy(cloud.options["endpoint_url"]) as running:
        yield running


def _emptied_afterwards(place):
    """These stores keep their bytes in memory, for the whole session."""
    around = place.location.parent
    yield place
    around.store.delete_tree(around.path)
