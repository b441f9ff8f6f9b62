"""Checkpoints as files: committing them, and reading them with their checksums. Nothing here builds an object."""
