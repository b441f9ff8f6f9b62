"""A `PipelineStage` stands for its module. The rest of it is this rank's place in the pipeline, and its buffers."""

from __future__ import annotations

from recordable.codecs.python.look_through import LookThrough
from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.registry import route


def _is_stage(cls: type) -> bool:
    """Told by name, since importing it is slow."""
    return any(
        base.__module__ == "torch.distributed.pipelining.stage" and "PipelineStage" in base.__name__
        for base in cls.__mro__
    )


class StageCodec(LookThrough, ObjectCodec):
    inner = "submod"


route(StageCodec(), when=_is_stage)
