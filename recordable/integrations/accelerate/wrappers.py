"""Prepared optimizers and schedulers."""

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from recordable.codecs.python.look_through import LookThrough
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.torch.optimizers import OptimizerCodec
from recordable.engine.registry import route


class PreparedOptimizerCodec(LookThrough, OptimizerCodec):
    types, inner = (AcceleratedOptimizer,), "optimizer"


class PreparedSchedulerCodec(LookThrough, ObjectCodec):
    types, inner = (AcceleratedScheduler,), "scheduler"


route(PreparedOptimizerCodec())
route(PreparedSchedulerCodec())
