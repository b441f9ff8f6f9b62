"""Arrow: tables and datasets as Parquet, and the arrays and schemas that they are made of."""

from recordable.integrations.pyarrow import datasets, tables  # noqa: F401
from recordable.trust.versions import watch_version

__all__: list[str] = []

watch_version("pyarrow", 0)  # Every release has a new major number, and the formats stay the same.
