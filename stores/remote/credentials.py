"""Keeping credentials out of what is shown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(r"key|secret|token|pass|pwd|cred|sas|auth|sig|connection|header|cookie", re.I)
_NOT_SECRET = {"", "anon", "browser", "cache", "cloud", "google_default"}  # gcsfs's ways to find a token
# A password may hold "@" or "/". A user name alone may be a token, except in Azure's container@account.
_USER_INFO = re.compile(r"(?<=://)(?:[^/:@\s]*:(?!\d+/)(?:(?!://)\S)*|(?<!abfs://)(?<!abfss://)[^/\s]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?([^\s'\"]*=[^\s'\"]*)")


def redact_url(text: str) -> str:
    """The text without the user, the password and the query of any URL in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def redact(text: str, secrets: Iterable[str]) -> str:
    text = redact_url(text)
    for secret in sorted(secrets, key=len, reverse=True):
        # A short one is also part of ordinary words.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text


def find_secrets(url: str, options: Mapping[str, object]) -> frozenset[str]:
    """The credentials in a URL and its options, in each spelling that a client's message may use."""
    found = {*_in_url(url), *_in_option(options, secret=False)} - _NOT_SECRET
    return frozenset(
        form for text in found for form in (text, unquote(text), quote(text, safe=""), repr(text)[1:-1])
    )


def _in_url(url: str) -> Iterator[str]:
    for user_info in _USER_INFO.findall(url):
        yield user_info[:-1].split(":", 1)[-1]
    for _, query in _QUERY.findall(url):
        yield from _in_pairs(query.split("&"))


def _in_pairs(pairs: Iterable[str]) -> Iterator[str]:
    return (value for name, _, value in (pair.partition("=") for pair in pairs) if _SECRET_NAME.search(name))


def _in_option(value: object, *, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _in_option(inner, secret=secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _in_option(inner, secret=secret)
    elif isinstance(value, bytes):
        yield from _in_option(value.decode(errors="replace"), secret=secret)
    elif isinstance(value, str):
        yield from _in_url(value)
        if secret:
            yield value
            yield value.removeprefix("Bearer ")
            yield from _in_pairs(re.split("[;&]", value))  # a connection string
