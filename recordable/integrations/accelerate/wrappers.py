"""Prepared optimizers and schedulers."""

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.torch.optimizers import OptimizerCodec
from recordable.engine.registry import route
from recordable.integrations._wrappers import LookThrough


class PreparedOptimizerCodec(LookThrough, OptimizerCodec):
    types, inner = (AcceleratedOptimizer,), "optimizer"


class PreparedSchedulerCodec(LookThrough, ObjectCodec):
    types, inner = (AcceleratedScheduler,), "scheduler"


route(PreparedOptimizerCodec())
route(PreparedSchedulerCodec())
