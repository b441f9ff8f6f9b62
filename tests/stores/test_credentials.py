import traceback

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from stores import locate
from stores.remote.credentials import find_secrets, redact, redact_url

SECRET = "hunter2"


class Telltale(MemoryFileSystem):
    """Keeps the whole URL as its path, as HTTP does, and repeats all that it knows in its errors."""

    protocol = "telltale"

    @classmethod
    def _strip_protocol(cls, path):
        return path

    def ls(self, path, detail=True):
        raise RuntimeError(f"{path} {self.storage_options}") from ValueError(SECRET)


fsspec.register_implementation("telltale", Telltale, clobber=True)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (f"telltale://me:{SECRET}@host/exp", {}),
        (f"telltale://{SECRET}@host/exp", {}),
        (f"telltale://host/exp?sig={SECRET}", {}),
        ("telltale://host/exp", {"password": SECRET}),
        ("telltale://host/exp", {"token": {"private": f"BEGIN\n{SECRET}\nEND"}}),
        ("telltale://host/exp", {"client_kwargs": {"aws_secret_access_key": SECRET}}),
        ("telltale://host/exp", {"endpoint_url": f"https://me:{SECRET}@host"}),
    ],
)
def test_no_credential_is_shown(url, options):
    location = locate(url, options)
    with pytest.raises(OSError, match="cannot list telltale://host/exp") as raised:
        location.list()
    assert raised.value.__context__ is raised.value.__cause__ is None
    shown = [*traceback.format_exception(raised.value), str(location), repr(location), repr(location.store)]
    assert SECRET not in "".join(shown)


def test_credentials_in_a_buckets_url_are_refused_without_being_shown():
    with pytest.raises(ValueError, match="storage_options") as raised:
        locate(f"gs://me:{SECRET}/more@bucket/exp")
    assert SECRET not in str(raised.value)


def test_a_missing_key_file_is_not_a_missing_checkpoint(tmp_path):
    class NeedsKey(MemoryFileSystem):
        def __init__(self, **options):
            (tmp_path / "key.json").read_text()

    fsspec.register_implementation("needskey", NeedsKey, clobber=True)
    with pytest.raises(OSError, match=r"key\.json") as raised:
        locate("needskey://exp").list()
    assert type(raised.value) is OSError


@pytest.mark.parametrize(
    "url", ["gs://bucket/a@b", "http://host:80/a@b", "abfs://box@account/x", "s3://b/why?"]
)
def test_a_url_without_credentials_is_shown_whole(url):
    assert redact_url(url) == url


def test_ordinary_words_are_left_alone():
    secrets = find_secrets("gs://bucket", {"token": "anon", "key": "test", "project": "mine"})
    assert redact("anon sent test to mine, latest", secrets) == "anon sent *** to mine, latest"
