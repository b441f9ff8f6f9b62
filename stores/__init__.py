"""Bytes at paths: one narrow protocol over local disks and fsspec file systems."""

from stores.location import Location
from stores.protocol import Entry, Stat, Store
from stores.where import locate

__all__ = ["Entry", "Location", "Stat", "Store", "locate"]
