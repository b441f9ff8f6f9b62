"""Fresh places on the file systems that the shared fixtures lack."""

import os
import uuid

import fsspec
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

from tests.servers import Place


def like_hdfs(folder):
    """`hdfs://` is fsspec's wrapper around an Arrow file system. This is the same around Arrow's local one."""
    arrow = pytest.importorskip("pyarrow.fs")

    class LikeHdfs(ArrowFSWrapper):
        protocol = "likehdfs"

        def __init__(self, **options):
            super().__init__(arrow.LocalFileSystem(), **options)

    fsspec.register_implementation("likehdfs", LikeHdfs, clobber=True)
    return Place(f"likehdfs://{folder}/top/exp")


def azure_place():
    """In a new container, which stays, on the server whose connection string is in RECORDABLE_TEST_AZURE."""
    if not (connection := os.environ.get("RECORDABLE_TEST_AZURE")):
        pytest.skip("RECORDABLE_TEST_AZURE names no server")
    options, container = {"connection_string": connection}, f"checkpoints-{uuid.uuid4().hex[:8]}"
    fsspec.filesystem("az", **options).mkdir(container)
    return Place(f"az://{container}/top/exp", options)
