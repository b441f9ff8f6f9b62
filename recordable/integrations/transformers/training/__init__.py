"""`CheckpointMixin`: a `Trainer` whose checkpoints are the steps of a `Run`."""
