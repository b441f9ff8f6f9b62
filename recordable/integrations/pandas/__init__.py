"""pandas: frames and series as Parquet, and the indexes, arrays and scalars that they are made of."""

from recordable.integrations.pandas import arrays, frames, indexes, scalars  # noqa: F401

__all__: list[str] = []
