"""A `Trainer`: its arguments, module, callbacks and loggers, Lightning's checkpoint dict, and local logs."""

from __future__ import annotations

import copy
from typing import Any

from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.engine.codec import Apply, Codec, Folder, Unstorable
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.restorer import Restorer
from recordable.integrations._lightning import arguments, logs, private, weights
from recordable.integrations._lightning.resuming import Held
from recordable.names import package_of
from recordable.paths import TreePath


class TrainerCodec(Codec):
    takes_subclasses = True
    is_stateful = True

    def __init__(self, pl: Any, connector: type, plugin: type) -> None:
        self.tag, self.types = f"{package_of(pl.__name__)}.trainer", (pl.Trainer,)
        self._pl, self._connector, self._plugin = pl, connector, plugin

    def folder(self, obj: Any) -> Folder:
        return Folder.AS_ENTRY

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        if type(obj) is not self._pl.Trainer:
            raise Unstorable("a subclass of Trainer may have state that Lightning's checkpoint leaves out")
        connector = private.connector_of(obj)
        held: Held = getattr(connector, "held", Held())
        module, checkpoint = obj.lightning_module, held.checkpoint
        if module is not None:
            checkpoint = weights.linked(connector.dump_checkpoint(False), module)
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

    def _encode_machinery(self, trainer: Any, node: Tagged, encoder: Encoder) -> None:
        strategy, io = private.chosen_strategy(trainer), trainer.strategy.checkpoint_io
        if type(strategy) is self._pl.strategies.SingleDeviceStrategy:
            strategy = "auto"
        if isinstance(strategy, str):
            node["strategy"] = strategy
        else:
            encoder.path.append("strategy")
            node["strategy"] = encoder.gap("a Strategy object belongs to the job that it runs")
            encoder.path.pop()
        # Only the fact is stored, since the plugin's `storage_options` may hold credentials.
        node["uses_plugin"] = type(io) is self._plugin
        is_known = node["uses_plugin"] or type(io) is self._pl.plugins.TorchCheckpointIO
        plugins = [private.chosen_precision_plugin(trainer), None if is_known else io]
        node["plugins"] = encoder.encode([each for each in plugins if each is not None], "plugins")

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        pl = self._pl
        trainer = decoder.remember(node, pl.Trainer.__new__(pl.Trainer))
        stored = decoder.decode(node["arguments"]) | {"strategy": decoder.decode(node["strategy"])}
        trainer.__init__(
            **arguments.for_this_machine(stored, pl),
            **arguments.part_arguments(
                decoder.decode(node["callbacks"]), decoder.decode(node["loggers"]), pl
            ),
            plugins=decoder.decode(node["plugins"]) + ([self._plugin()] if node["uses_plugin"] else []),
        )
        held = Held(*(decoder.decode(node[name]) for name in ("checkpoint", "module", "logs")))
        if held.module is not None:
            trainer.strategy.connect(held.module)
        arguments.move_folders(trainer, held.checkpoint, stored["default_root_dir"], pl)
        self._hold(trainer, held)
        return trainer

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if tag_of(node) != self.tag:
            return restorer.wrong_kind(live, node, path)
        restorer.pair(live, node)
        checkpoint, files = restorer.later(node["checkpoint"]), restorer.later(node["logs"])
        module_node = restorer.records.follow(node["module"])
        module_steps: list[Apply] = []

        def plan_module() -> None:
            """Unless the target holds it elsewhere, in which case selectors may apply to it there."""
            if (
                module_node
                and live.lightning_module is not None
                and id(module_node) not in restorer.bound.built
            ):
                module_steps.append(restorer.plan(live.lightning_module, module_node, (*path, "module")))

        def apply() -> Any:
            for step in module_steps:
                step()
            held = Held(checkpoint(), restorer.bound.built.get(id(module_node)), files())
            self._hold(live, held)
            self._restore_callbacks(live, held.checkpoint["callbacks"] if held.checkpoint else {})
            return live

        restorer.after_pairing(plan_module)
        return apply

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
