"""Written by release 1.0, which stored a polars frame as any other object."""

from tests.format.cases.polars import build, facts  # noqa: F401


def load_options():
    return {"trusted": ["polars"]}
