"""A `PipelineStage` stands for its module. The rest of it is this rank's place in the pipeline, and its buffers."""

from __future__ import annotations

from recordable.codecs.python.look_through import LookThrough
from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.registry import route
from recordable.names import inherits


class StageCodec(LookThrough, ObjectCodec):
    inner = "submod"


route(StageCodec(), when=lambda cls: inherits(cls, "torch", "_PipelineStageBase"))
