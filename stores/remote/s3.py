"""Amazon S3 and its likes, through s3fs."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import fsspec

from stores.chunks import MIB
from stores.protocol import Stat
from stores.remote.bucket import BucketDriver, Page
from stores.remote.driver import CONNECTIONS, PART_SIZE, Address
from stores.remote.faults import is_refusal
from stores.remote.parallel import run_all
from stores.remote.traffic import observed_loop

MAX_PARTS = 10_000
COPY_PART_SIZE = 128 * MIB
"""One request may copy 5 GB, but not before the client stops waiting for it."""

Part = TypeVar("Part")


def part_size(size: int, least: int) -> int:
    """The size of part, in whole MiB, that keeps a file within S3's count of parts."""
    return max(least, -(-size // (MAX_PARTS * MIB)) * MIB)


class S3Driver(BucketDriver):
    @staticmethod
    def read_timeout(address: Address) -> float | None:
        return _given_config(address).get("read_timeout")

    def connect(self, address: Address) -> Any:
        config = {
            "max_pool_connections": 2 * CONNECTIONS,  # botocore's default is 10
            **_given_config(address),
            "read_timeout": None,  # it also ends slow uploads, so the store watches for silence instead
        }
        fixed = {
            "asynchronous": False,
            "config_kwargs": config,
            "use_listings_cache": False,
            "version_aware": False,
        }
        return fsspec.filesystem(address.schemes[0], **{"loop": observed_loop(), **address.options, **fixed})

    def split(self, path: str) -> tuple[str, str]:
        bucket, key, _ = self.fs.split_path(path)  # an access point's name holds a slash
        # Older releases of s3fs drop the slash at the end of a folder's placeholder.
        return bucket, key + "/" if key and path.endswith("/") and not key.endswith("/") else key

    def remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete_object", path)

    def page(
        self, bucket: str, prefix: str, *, deep: bool, size: int, start: str = "", token: str = ""
    ) -> Page:
        query = {"StartAfter": start, "ContinuationToken": token, "Delimiter": "" if deep else "/"}
        query = {name: value for name, value in query.items() if value}
        found = self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=size, **query)
        keys = [item["Key"] for item in found.get("Contents", ())]
        keys += [item["Prefix"] for item in found.get("CommonPrefixes", ())]
        return Page(keys, found["NextContinuationToken"] if found.get("IsTruncated") else None)

    def stat(self, path: str) -> Stat:
        found = self._call("head_object", path)
        return Stat(found["ContentLength"], found.get("ETag", "").strip('"') or None)

    def write_large(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        def upload(data: bytes, **part: Any) -> Any:
            return self._call("upload_part", path, Body=data, **part)

        step = part_size(size, PART_SIZE)
        self._assemble(path, upload, self.parts(chunks, size, step), step)

    def copy(self, source: str, target: str) -> None:
        size = self.stat(source).size
        origin = dict(zip(("Bucket", "Key"), self.split(source), strict=True))
        step = part_size(size, COPY_PART_SIZE)

        def copy_part(start: int, **part: Any) -> Any:
            span = f"bytes={start}-{min(start + step, size) - 1}"
            done = self._call("upload_part_copy", target, CopySource=origin, CopySourceRange=span, **part)
            return done["CopyPartResult"]

        if size <= step:
            self._call("copy_object", target, CopySource=origin)
        else:
            self._assemble(target, copy_part, range(0, size, step), PART_SIZE)

    def cancel_uploads(self, folder: str, is_dead: Callable[[str], bool]) -> None:
        bucket, key = self.split(folder)
        prefix = key + "/" if key else ""
        with _unless_refused():
            for name, upload in [*self._unfinished(bucket, prefix)]:
                if is_dead(name.removeprefix(prefix)):
                    with suppress(FileNotFoundError):  # it has ended meanwhile
                        self._call("abort_multipart_upload", f"{bucket}/{name}", UploadId=upload)

    def _unfinished(self, bucket: str, prefix: str) -> Iterator[tuple[str, str]]:
        """The key and the id of each multipart upload with this prefix."""
        query = {"Bucket": bucket, "Prefix": prefix}
        while True:
            page = self.fs.call_s3("list_multipart_uploads", **query)
            if query["Prefix"] and page["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO":
                query["Prefix"] = ""  # it takes any other prefix for a whole key
                continue
            for upload in page.get("Uploads", ()):
                if upload["Key"].startswith(prefix):
                    yield upload["Key"], upload["UploadId"]
            if not page.get("IsTruncated"):
                return
            query |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def _assemble(self, path: str, send: Callable[..., Any], parts: Iterable[Part], weight: int) -> None:
        """A multipart upload with its parts in flight at once. s3fs's files send one after another."""
        algorithm = self.fs.s3_additional_kwargs.get("ChecksumAlgorithm", "")
        proofs = {"ETag", f"Checksum{algorithm.upper()}"}

        def send_numbered(numbered: tuple[int, Part]) -> dict[str, Any]:
            number, part = numbered
            sent = self.persist(lambda: send(part, PartNumber=number, UploadId=upload))
            return {"PartNumber": number} | {name: sent[name] for name in proofs & sent.keys()}

        with self._marked(path):
            upload = self._call("create_multipart_upload", path)["UploadId"]
            try:
                listed = {"Parts": run_all(send_numbered, enumerate(parts, 1), self.uploads, weight)}
                whole = {"UploadId": upload, "MultipartUpload": listed}
                self.persist(lambda: self._call("complete_multipart_upload", path, **whole))
            except BaseException:
                with suppress(Exception):
                    self._call("abort_multipart_upload", path, UploadId=upload)
                raise

    @contextmanager
    def _marked(self, path: str) -> Iterator[None]:
        """Keep an empty object beside an upload, so that its folder is listed if the writer is killed.

        Only a writer that has seen the folder knows itself to be the later one, which may cancel the upload.
        """
        marker = f"{path}.part-{secrets.token_hex(4)}"
        self.persist(lambda: self.publish(marker, b""))
        try:
            yield
        finally:
            with suppress(Exception):  # one that stays goes with its folder
                self.persist(lambda: self.remove_file(marker))

    def _call(self, operation: str, path: str, **arguments: Any) -> Any:
        bucket, key = self.split(path)
        if not key:
            raise FileNotFoundError(path)
        return self.fs.call_s3(operation, Bucket=bucket, Key=key, **arguments)


def _given_config(address: Address) -> dict[str, Any]:
    return {**fsspec.config.conf.get("s3", {}), **address.options}.get("config_kwargs") or {}


@contextmanager
def _unless_refused() -> Iterator[None]:
    """For requests that take permissions which saving does not, and that not every server knows."""
    try:
        yield
    except Exception as error:
        if not is_refusal(error):
            raise
