"""Starting and stopping the servers, each in a process of its own on 127.0.0.1."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stores import Location, locate

OFFLINE = {
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}
"""Without these, the clients contact Google's hosts or a metadata address, even when anonymous."""


@dataclass(frozen=True)
class Place:
    """A folder that does not exist yet."""

    url: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def location(self) -> Location:
        return locate(self.url, self.options)

    def through(self, endpoint: str) -> Place:
        """The same folder, reached by way of a proxy."""
        return replace(self, options={**self.options, "endpoint_url": endpoint})


@dataclass(frozen=True)
class Server:
    bucket_url: str
    options: dict[str, Any]

    def place(self) -> Place:
        return Place(f"{self.bucket_url}/{uuid.uuid4().hex[:12]}/exp", json.loads(json.dumps(self.options)))


@contextmanager
def gcs_server() -> Iterator[Server]:
    with _serving("gcs_emulator.py", "checkpoints") as endpoint:
        yield Server("gs://checkpoints", {"token": "anon", "project": "test", "endpoint_url": endpoint})


@contextmanager
def s3_server() -> Iterator[Server]:
    """moto, unless RECORDABLE_TEST_S3_ENDPOINT names a running server, such as MinIO.

    RECORDABLE_TEST_S3_KEY and RECORDABLE_TEST_S3_SECRET then give its credentials. The new bucket stays.
    """
    import s3fs

    running = os.environ.get("RECORDABLE_TEST_S3_ENDPOINT")
    with nullcontext(running) if running else _serving("s3_emulator.py") as endpoint:
        options = {
            "key": os.environ.get("RECORDABLE_TEST_S3_KEY", "dummy-access-key"),
            "secret": os.environ.get("RECORDABLE_TEST_S3_SECRET", "dummy-secret-key"),
            "endpoint_url": endpoint,
            "client_kwargs": {"region_name": "us-west-2"},
        }
        bucket = f"checkpoints-{uuid.uuid4().hex[:8]}"
        s3fs.S3FileSystem(**options).mkdir(bucket)
        yield Server(f"s3://{bucket}", options)


@contextmanager
def _serving(script: str, *arguments: str) -> Iterator[str]:
    """Run a script that prints its port and serves until its input closes, as it does if we are killed."""
    command = [sys.executable, "-P", str(Path(__file__).with_name(script)), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = process.stdout.readline().strip()
            if not port:
                raise RuntimeError(f"{script} did not start")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
