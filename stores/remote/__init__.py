"""The store for fsspec file systems.

`store` keeps the protocol's promises on top of a `Driver`, which knows the calls of one kind of file
system: `gcs`, `s3`, or `generic` for all the others.
"""

from stores.remote.url import locate_url

__all__ = ["locate_url"]
