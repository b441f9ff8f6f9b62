"""Measurements for docs/performance.md. Run them alone on a quiet machine, with `make bench`."""
