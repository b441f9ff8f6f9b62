"""Fabric's wrappers around optimizers and loaders. Modules are looked through with torch's own wrappers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from recordable.codecs.python.look_through import LookThrough
from recordable.codecs.python.objects import ObjectCodec
from recordable.codecs.torch.optimizers import OptimizerCodec
from recordable.data.loader import ResumableLoader
from recordable.engine.codec import Matcher
from recordable.engine.plan import Update, Value
from recordable.engine.registry import Priority, route
from recordable.format.records import Node
from recordable.paths import TreePath


class FabricOptimizerCodec(LookThrough, OptimizerCodec):
    inner = "_optimizer"


class FabricLoaderCodec(LookThrough, ObjectCodec):
    """The wrapper counts the epochs for its sampler. So it is stored, unless the loader counts them itself."""

    inner = "_dataloader"

    def unwrap(self, obj: Any) -> Any:
        return loader if isinstance(loader := super().unwrap(obj), ResumableLoader) else obj

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if self.unwrap(live) is live:
            return ObjectCodec.match(self, live, node, path, matcher)
        # The loader takes a count from 0 to go on from the restored epoch, but would jump to a higher one.
        matcher.add(Update(path, live, setattr, ("_num_iter_calls", 0)))
        return super().match(live, node, path, matcher)


def look_through(wrappers: ModuleType) -> None:
    """`lightning` and `lightning_fabric` each have a `wrappers` module of their own."""
    optimizer, loader = wrappers._FabricOptimizer, wrappers._FabricDataLoader
    route(FabricOptimizerCodec(), when=lambda cls: issubclass(cls, optimizer), priority=Priority.RULE)
    route(FabricLoaderCodec(), when=lambda cls: cls is loader)
