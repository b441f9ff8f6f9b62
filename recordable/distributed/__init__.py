"""Saving and restoring as a collective of `torch.distributed` ranks."""
