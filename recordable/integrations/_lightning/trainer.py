"""A `Trainer`: its arguments, module, callbacks and loggers, Lightning's checkpoint dict, and local logs."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any

from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Codec, Decoder, Encoder, Folder, Matcher, Unstorable
from recordable.engine.plan import Assemble, Build, Keep, LoadState, Turn, Value
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged, follow
from recordable.integrations._lightning import arguments, exact, logs, loops, private, weights
from recordable.integrations._lightning.resume import PAUSED, Held
from recordable.names import package_of
from recordable.paths import TreePath


class TrainerCodec(Codec):
    takes_subclasses = True

    def __init__(self, pl: Any, connector: type, plugin: type) -> None:
        self.tag, self.types = f"{package_of(pl.__name__)}.trainer", (pl.Trainer,)
        self._pl, self._connector, self._plugin = pl, connector, plugin

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        if type(obj) is not self._pl.Trainer:
            raise Unstorable("a subclass of Trainer may have state that Lightning's checkpoint leaves out")
        connector = private.connector_of(obj)
        held: Held = getattr(connector, "held", Held())
        module, checkpoint = obj.lightning_module, held.checkpoint
        if module is not None:
            checkpoint = weights.linked(connector.dump_checkpoint(False), module)
            if not held.checkpoint:
                checkpoint = exact.with_note(checkpoint, obj, on_all_ranks=encoder.takes_shards)
            if paused := loops.modules_paused_for_validation(obj):
                checkpoint[PAUSED] = paused
        node["arguments"] = encoder.encode(arguments.plain_arguments(obj, self._pl), "arguments")
        with encoder.scope(allows_gaps=True):
            node["module"] = encoder.encode(module, "module")
        with encoder.scope(allows_gaps=True, splits_records=False):
            node["callbacks"] = encoder.encode(list(obj.callbacks), "callbacks")
            node["loggers"] = encoder.encode(list(obj.loggers), "loggers")
            self._encode_machinery(obj, node, encoder)
        with encoder.scope(allows_gaps=False, splits_records=False):
            node["checkpoint"] = encoder.encode(checkpoint, "checkpoint")
            local = [(kind, logs.read_logs(each)) for each in obj.loggers if (kind := logs.kind_of(each))]
            node["logs"] = encoder.encode(held.logs or local, "logs")

    def _encode_machinery(self, trainer: Any, node: Fields, encoder: Encoder) -> None:
        strategy, io = private.chosen_strategy(trainer), trainer.strategy.checkpoint_io
        if type(strategy) is self._pl.strategies.SingleDeviceStrategy:
            strategy = "auto"
        if isinstance(strategy, str):
            node["strategy"] = strategy
        else:
            node["strategy"] = encoder.gap("a Strategy object belongs to the job that it runs", "strategy")
        # Only the fact is stored, since the plugin's `storage_options` may hold credentials.
        kinds, wrapper = [type(each) for each in private.layers_of(io)], self._pl.plugins.AsyncCheckpointIO
        node["uses_plugin"] = kinds in ([self._plugin], [wrapper, self._plugin])
        if kinds == [wrapper, self._plugin]:
            io = wrapper()
        elif kinds in ([self._plugin], [self._pl.plugins.TorchCheckpointIO]):
            io = None
        plugins = [private.chosen_precision_plugin(trainer), io]
        node["plugins"] = encoder.encode([each for each in plugins if each is not None], "plugins")

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        pl = self._pl
        trainer = decoder.remember(node, pl.Trainer.__new__(pl.Trainer))
        stored = decoder.decode(node["arguments"]) | {"strategy": decoder.decode(node["strategy"])}
        callbacks, loggers, plugins = (
            decoder.decode(node[name]) for name in ("callbacks", "loggers", "plugins")
        )
        trainer.__init__(
            **arguments.for_this_machine(stored, pl),
            **arguments.part_arguments(callbacks, loggers, pl),
            plugins=self._with_plugin(plugins) if node["uses_plugin"] else plugins,
        )
        held = Held(*(decoder.decode(node[name]) for name in ("checkpoint", "module", "logs")))
        if held.module is not None:
            trainer.strategy.connect(held.module)
        arguments.move_folders(trainer, held.checkpoint, stored["default_root_dir"], pl)
        self._hold(trainer, held)
        return trainer

    def _with_plugin(self, plugins: list[Any]) -> list[Any]:
        if plugins and type(plugins[-1]) is (wrapper := self._pl.plugins.AsyncCheckpointIO):
            return [*plugins[:-1], wrapper(self._plugin())]
        return [*plugins, self._plugin()]

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not has_tag(node, self.tag):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        matcher.defer(self._match_parts, live, node, path, matcher)
        return Keep(live)

    def _match_parts(self, live: Any, node: Tagged, path: TreePath, matcher: Matcher) -> None:
        """The target may hold the module elsewhere, in which case selectors apply to it there."""
        module = follow(node["module"])
        if module is not None and live.lightning_module is not None and matcher.counterpart(module) is None:
            matcher.match(live.lightning_module, module, (*path, "module"), in_place=True)
        (stored,) = matcher.load(node["arguments"])
        settings = SimpleNamespace(**arguments.settings(live, self._pl))
        for name in vars(settings):
            if name in stored and matcher.selects(place := (*path, "arguments", name)):
                matcher.expect(settings, stored[name], place)
        held = Assemble(Held, (Build(node["checkpoint"]), matcher.counterpart(module), Build(node["logs"])))
        matcher.add(LoadState(path, live, self._load, (held,), Turn.LOAD))

    def _load(self, trainer: Any, held: Held) -> None:
        self._hold(trainer, held)
        self._restore_callbacks(trainer, held.checkpoint["callbacks"] if held.checkpoint else {})

    def live_part(self, live: Any, name: str) -> Any:
        parts = {"module": live.lightning_module, "callbacks": live.callbacks, "loggers": live.loggers}
        return parts.get(name, ABSENT)

    def _hold(self, trainer: Any, held: Held) -> None:
        private.set_connector(trainer, self._connector(trainer, held))
        if held.checkpoint:  # So that `global_step` and `current_epoch` are right before `fit`.
            trainer.fit_loop.load_state_dict(held.checkpoint["loops"]["fit_loop"])

    def _restore_callbacks(self, trainer: Any, states: dict[str, Any]) -> None:
        for callback in trainer.callbacks:
            # Until `fit` has chosen its folder, it would take the stored one for another.
            must_wait = isinstance(callback, self._pl.callbacks.ModelCheckpoint) and callback.dirpath is None
            if callback.state_key in states and not must_wait:
                callback.load_state_dict(copy.deepcopy(states[callback.state_key]))
