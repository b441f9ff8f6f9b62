"""Telling passing faults from lasting ones, and turning the clients' exceptions into plain ones."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from stores.remedy import problem_and_remedy, with_remedy
from stores.remote.credentials import redact

Result = TypeVar("Result")

PAUSES = (0.1, 0.4, 1.5, 4.0)
"""The longest wait, in seconds, before each further attempt."""

PATIENCE = 60.0
"""No attempt starts this long after the first failure, stalls aside: the clients retry too, for a minute."""

# By name, since importing a client to recognise its errors would make it a requirement.
_PASSING_CLASSES = {
    "aiohttp.ClientConnectionError",
    "aiohttp.ClientPayloadError",
    "botocore.ConnectionError",
    "botocore.FlexibleChecksumError",
    "botocore.HTTPClientError",
    "botocore.IncompleteReadError",
    "botocore.ResponseParserError",
    "gcsfs.ChecksumError",
    "google.TransportError",
    "http.HTTPException",
    "stores.StalledError",
    "urllib3.HTTPError",
    # memory:// and the listing caches raise these when another thread changes what they are listing.
    "builtins.BufferError",
    "builtins.KeyError",
}
_DENIED_CLASSES = {
    "botocore.NoCredentialsError",
    "botocore.PartialCredentialsError",
    "builtins.PermissionError",
    "google.DefaultCredentialsError",
    "google.RefreshError",
}
_PASSING_S3_CODES = {"BadDigest", "IncompleteBody", "InternalError", "OperationAborted", "RequestTimeout"}
_LASTING_ERRNOS = {errno.EDQUOT, errno.EFBIG, errno.EINVAL, errno.ENAMETOOLONG, errno.ENOSPC, errno.EROFS}


class LastingError(OSError):
    """A failure that another attempt would not mend."""


class SourceError(Exception):
    """Carries a failure of the caller's own chunks past the handling of the store's."""

    def __init__(self, original: Exception) -> None:
        self.original = original


def is_passing(error: BaseException) -> bool:
    if isinstance(error, LastingError | SourceError) or is_denied(error):
        return False
    if _is_one_of(error, _PASSING_CLASSES):  # first, since aiohttp gives a broken body the status 400
        return True
    if status := http_status(error):
        return (
            status in (408, 429) or (status >= 500 and status != 501) or _s3_code(error) in _PASSING_S3_CODES
        )
    if isinstance(error, FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError):
        return False
    return isinstance(error, OSError) and error.errno not in _LASTING_ERRNOS


def is_denied(error: BaseException) -> bool:
    return (
        any(_is_one_of(link, _DENIED_CLASSES) for link in _chain(error))
        or http_status(error) in (401, 403)
        or (type(error) is OSError and str(error).startswith("Forbidden"))  # gcsfs's 403
    )


def is_refusal(error: BaseException) -> bool:
    """Whether the server has answered that it will not do this, now or later."""
    return is_denied(error) or (http_status(error) is not None and not is_passing(error))


def http_status(error: BaseException) -> int | None:
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            places = ((link, "status"), (link, "status_code"), (link, "code"), (response, "status_code"))
            status = next(filter(None, (getattr(owner, name, None) for owner, name in places)), None)
        if isinstance(status, int) and 300 <= status < 600:
            return int(status)
    return None


def with_plain_errors(action: Callable[[], Result], doing: str, secrets: Iterable[str]) -> Result:
    """Run the action, and raise a built-in exception with no credential in place of a client's."""
    try:
        return action()
    except SourceError as error:
        plain = error.original
    except Exception as error:
        plain = _plain(error, f"{doing}: {redact(summary(error), secrets)}", doing)
    raise plain  # out here, the client's exception is not even kept as the context


def _plain(error: Exception, message: str, doing: str) -> Exception:
    if isinstance(error, EOFError):
        return EOFError(message)
    if is_denied(error):
        denied = PermissionError(errno.EACCES, f"{message} (permission denied)")
        return with_remedy(denied, "Check the credentials, and the permissions that they have.")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, f"{doing}: no such file")
    if isinstance(error, OSError) and error.errno in _LASTING_ERRNOS:
        return OSError(error.errno, message)
    _, remedy = problem_and_remedy(error)
    return with_remedy(OSError(message), remedy) if remedy else OSError(message)


def summary(error: BaseException) -> str:
    problem, _ = problem_and_remedy(error)
    return problem if isinstance(error, LastingError | EOFError) else f"{type(error).__name__}: {problem}"


def _s3_code(error: BaseException) -> str | None:
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_one_of(error: BaseException, names: set[str]) -> bool:
    return any(f"{cls.__module__.partition('.')[0]}.{cls.__name__}" in names for cls in type(error).__mro__)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error and its direct cause, where the clients keep the server's answer."""
    yield error
    if error.__cause__:
        yield error.__cause__
