"""Saving and restoring as a collective of `torch.distributed` ranks."""

from recordable.distributed.collective import Collective


def collective_for(distributed: bool) -> Collective:
    if not distributed:
        return Collective()
    from recordable.distributed.group import world

    return world()
