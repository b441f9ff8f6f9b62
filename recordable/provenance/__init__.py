"""Which code wrote a checkpoint: its repository, the digests of its classes, and on request its source."""
