"""Environments, their wrappers and their specs."""

from recordable.integrations.gymnasium import allowlist, environments, specs  # noqa: F401

__all__: list[str] = []
