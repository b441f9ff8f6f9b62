"""Checkpoints as files: their names, checksums, manifest and commit. Nothing here builds an object."""
