"""Importing this lets FSDP2 run on the CPU under torch 2.6, as long as it does not reshard after a forward pass."""

import torch

HAS_FSDP_ON_CPU = hasattr(torch.cpu.Stream, "record_event")

if not HAS_FSDP_ON_CPU:
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
