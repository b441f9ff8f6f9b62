"""Agents, with their buffers and vector environments."""

from recordable.integrations.stable_baselines3 import agents, allowlist  # noqa: F401

__all__: list[str] = []
