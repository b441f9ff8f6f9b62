"""Hugging Face transformers: models, configs, tokenizers, processors and schedulers.

Nothing goes through `from_pretrained` or a constructor: those forget later edits, and may contact a hub.
"""

from recordable.integrations.transformers import allowlist, closures, models, preprocessors, trainer  # noqa: F401

__all__: list[str] = []
