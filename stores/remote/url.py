"""From a URL to a store, with the driver that suits it."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import fsspec
from fsspec.archive import AbstractArchiveFileSystem

from stores.location import Location
from stores.remedy import with_remedy
from stores.remote.credentials import redact_url
from stores.remote.driver import Address, Driver
from stores.remote.faults import with_plain_errors
from stores.remote.gcs import GcsDriver
from stores.remote.generic import ARCHIVES_ARE_READ_ONLY, GenericDriver
from stores.remote.patience import Patience
from stores.remote.s3 import S3Driver
from stores.remote.store import RemoteStore

_DRIVERS: dict[str, type[Driver]] = {"GCSFileSystem": GcsDriver, "S3FileSystem": S3Driver}
_INSTALL_S3, _INSTALL_GCS = "Run `pip install --upgrade s3fs`.", "Run `pip install gcsfs`."
_INSTALL = {"s3": _INSTALL_S3, "s3a": _INSTALL_S3, "gs": _INSTALL_GCS, "gcs": _INSTALL_GCS}


def locate_url(url: str, options: Mapping[str, Any]) -> Location:
    scheme, separator, rest = url.partition("://")
    address = Address(scheme.lower() + separator + rest, dict(options))
    classes = [_file_system_class(scheme) for scheme in address.schemes]
    # In "zip://exp::runs.zip", the archive's own path has no scheme.
    chained = len(classes) > 1 or ("::" in rest and issubclass(classes[0], AbstractArchiveFileSystem))
    driver = GenericDriver if chained else _driver_for(classes[0])
    if driver is not GenericDriver:
        _check_bucket(address.schemes[0], rest)
    has_archive = any(issubclass(cls, AbstractArchiveFileSystem) for cls in classes)
    with _only_to_read(address) if has_archive else nullcontext():
        path = _path(address, classes[0], chained)
    path = path.rstrip("/") if driver is GenericDriver else re.sub("/+", "/", path).strip("/")
    return Location(RemoteStore(address, driver, _prefix(address, path)), path)


def _path(address: Address, cls: Any, chained: bool) -> str:
    """Only a chain, such as "simplecache::s3://", has to connect in order to learn its path."""
    patience = Patience()

    def find() -> str:
        return str(patience.persist(address.open)[1] if chained else cls._strip_protocol(address.url))

    return with_plain_errors(find, f"cannot open {redact_url(address.url)}", address.secrets)


@contextmanager
def _only_to_read(address: Address) -> Iterator[None]:
    """Opening a zip file to write empties it, and what is written counts only once the file is closed."""
    modes = {options.get("mode", "r") for options in (address.options, address.options.get("zip", {}))}
    if modes != {"r"}:
        raise ValueError(f"cannot write to {redact_url(address.url)}. {ARCHIVES_ARE_READ_ONLY}")
    try:
        yield
    except FileNotFoundError as error:
        raise with_remedy(error, f"Check the path. {ARCHIVES_ARE_READ_ONLY}") from None


def _file_system_class(scheme: str) -> Any:
    try:
        return fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise ValueError(f"fsspec knows no file system for {scheme}:// URLs") from None
    except ImportError as error:
        missing = OSError(errno.ENOPROTOOPT, f"{scheme}:// URLs need a driver")
        raise with_remedy(missing, _INSTALL.get(scheme, str(error))) from error


def _driver_for(cls: Any) -> type[Driver]:
    driver = next((_DRIVERS[base.__name__] for base in cls.__mro__ if base.__name__ in _DRIVERS), None)
    if driver is S3Driver and not cls.async_impl:
        # pip falls back to s3fs 0.4 when it cannot match a newer one with the installed botocore.
        raise with_remedy(OSError(errno.ENOPROTOOPT, "the installed s3fs is too old"), _INSTALL_S3)
    return driver or GenericDriver


def _check_bucket(scheme: str, path: str) -> None:
    bucket = path.partition("/")[0]
    if not bucket:
        raise ValueError(f"the URL names no bucket; write {scheme}://bucket/folder")
    if ("@" in bucket or ":" in bucket) and not bucket.startswith("arn:"):
        raise ValueError(
            f"a {scheme}:// URL holds only a bucket and a folder; "
            "pass credentials and the endpoint in storage_options"
        )


def _prefix(address: Address, path: str) -> str:
    """What to put before a path to show it as a URL again."""
    shown, tail = redact_url(address.url).rstrip("/"), path.strip("/")
    return shown.removesuffix(tail) if tail and shown.endswith(tail) else f"{address.schemes[0]}://"
