"""Data order and randomness that survive a restart."""
