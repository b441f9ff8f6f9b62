"""The work behind `copy`, `convert` and `export`."""
