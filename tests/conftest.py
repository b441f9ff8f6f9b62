"""Places to save to. Each fixture gives a fresh `Place`, with `.url`, `.options` and `.location`."""

import uuid
from importlib.util import find_spec

import pytest

from tests import servers  # first of all: it keeps the cloud clients from contacting outside hosts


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


def _emptied_afterwards(place):
    """These stores keep their bytes in memory, for the whole session."""
    around = place.location.parent
    yield place
    around.store.delete_tree(around.path)
