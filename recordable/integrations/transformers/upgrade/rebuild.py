"""Make a stored model of its twin: the installed version's layers, with the stored weights themselves."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from recordable.codecs.torch import private as torch_private
from recordable.engine.codec import Decoder
from recordable.engine.upgrades import Upgrade
from recordable.errors import RebuildError
from recordable.format.records import Tagged
from recordable.integrations.transformers import private
from recordable.integrations.transformers.upgrade import edits, fit
from recordable.integrations.transformers.upgrade.classes import is_librarys
from recordable.integrations.transformers.upgrade.keys import Fusion, Keys
from recordable.integrations.transformers.upgrade.layers import Layer, places, submodules
from recordable.logs import listed, warn


def cannot_rebuild(root: Layer, reason: str, problems: Sequence[str], decoder: Decoder) -> RebuildError:
    saved = decoder.context.packages["transformers"].version
    lines = "".join(f"  {each}\n" for each in problems)
    return RebuildError(
        f"The {root.class_name} in {root.node.record} does not fit the installed transformers ({reason}), "
        f"and cannot be rebuilt from its config and weights:\n{lines}",
        file=root.node.record,
        remedy=f"Build the model as you did, and `restore` into it. Or install transformers {saved}.",
    )


class Rebuild:
    """All is planned and checked when it is made. No weight is read until the model is decoded."""

    def __init__(self, root: Layer, cls: type, twin: Any, reason: str, decoder: Decoder) -> None:
        self._root, self._cls, self._twin, self._decoder = root, cls, twin, decoder
        self._modules = submodules(twin)
        live = twin.state_dict(keep_vars=True)
        keys = Keys(twin, live)
        self._places = places(root, self._modules, keys.place_of)
        self._kept: dict[str, Layer] = {}
        """The user's own layers, by their new prefixes. They are loaded as they were saved."""
        self.layers = list(root.walk(lambda layer: self._keeps(layer, keys)))
        self._paired = [(each, self._modules[self._places[each.prefix]]) for each in self._placed()]

        stored = {
            layer.prefix + name: node
            for layer in self.layers
            for name, node in layer.tensors(persistent=True).items()
        }
        self._conversion = keys.convert(stored)
        self._weights = {new: stored[old] for old, new in self._conversion.renamed.items()}
        left_over = {name: stored[name] for name in self._conversion.left_over}
        if not is_librarys(cls):  # A subclass has added these.
            self._weights |= {name: left_over.pop(name) for name in list(left_over) if "." not in name}
        self._wanted = {name: each for name, each in live.items() if not name.startswith(tuple(self._kept))}
        if problems := [*self._unplaced(left_over), *self._unfilled(), *self._lost_edits()]:
            raise cannot_rebuild(root, reason, problems, decoder)

    def upgrades(self) -> dict[int, Upgrade]:
        """For the model, and for each part of it that something else may refer to."""
        decoder, root = self._decoder, self._root.node
        found = {
            id(each.node): Upgrade([], functools.partial(self._refuse_layer, each)) for each in self.layers
        }
        for layer, module in self._paired:
            found[id(layer.node)] = Upgrade([root], functools.partial(self._part, module))
        for fusion in self._conversion.fusions:
            for name, _, node in fusion.sources:
                found[id(node)] = Upgrade([], functools.partial(self._refuse_weight, name, fusion))
        carried = [
            node for layer, module in self._paired for node in edits.parts(layer, module, decoder.importer)
        ]
        parts = [
            *self._weights.values(),
            *(each.node for each in self._kept.values()),
            *carried,
            *edits.frequencies(self.layers),
        ]
        replaced = {
            each.prefix: self._modules[new] for new, each in self._kept.items() if new in self._modules
        }
        found |= fit.completions(list(self._kept.values()), replaced, decoder)
        return found | {id(root): Upgrade(parts, self._build)}

    # Planning.

    def _placed(self) -> Iterator[Layer]:
        return (each for each in self.layers if each.prefix in self._places)

    def _keeps(self, layer: Layer, keys: Keys) -> bool:
        if (place := self._places.get(layer.prefix)) is not None:
            is_kept = edits.stands_in_for(layer, self._modules[place], self._decoder.importer)
        else:
            place, is_kept = layer.prefix, self._is_added_by_subclass(layer, keys)
        if is_kept:
            self._kept[place] = layer
        return is_kept

    def _is_added_by_subclass(self, layer: Layer, keys: Keys) -> bool:
        if is_librarys(self._cls) or layer.prefix.count(".") > 1:
            return False
        weights = layer.weights()
        return not keys.convert(weights).shapes if weights else not is_librarys(layer.class_name)

    def _unplaced(self, left_over: dict[str, Tagged]) -> Iterator[str]:
        """A buffer may have become one that the constructor computes."""
        placed, computed = set(map(id, self._weights.values())), dict(self._twin.named_buffers())
        names = [
            name
            for name, node in left_over.items()
            if id(node) not in placed
            and ("parameter" in node or not (name in computed or private.may_be_left_over(self._twin, name)))
        ]
        if names:
            yield f"Left over: {listed(names)}"

    def _unfilled(self) -> Iterator[str]:
        shapes, wanted = self._conversion.shapes, self._wanted
        filled = {id(each) for name, each in wanted.items() if name in shapes}
        new = [
            name for name, each in wanted.items() if id(each) not in filled and not self._is_computed(name)
        ]
        switched_off = self._switched_off()
        if new := [name for name in new if not name.startswith(switched_off)]:
            yield f"Would be newly initialized: {listed(new)}"
        for name, shape in shapes.items():
            if name in wanted and shape not in (None, list(wanted[name].shape)):
                yield f"{name} is stored with shape {shape}, but the config gives {list(wanted[name].shape)}"
        slots: dict[tuple[int, str], Tagged] = {}
        for name, node in self._weights.items():
            module, short = self._slot(name)
            if slots.setdefault((id(module), short), node) is not node:
                yield f"{name} is now in a shared layer, but was stored apart"

    def _is_computed(self, name: str) -> bool:
        is_buffer = not (isinstance(each := self._wanted[name], nn.Parameter) or each.is_meta)
        return is_buffer and private.may_be_absent(self._twin, name)

    def _switched_off(self) -> tuple[str, ...]:
        """The prefixes of the layers that a constructor's argument left out, such as `add_pooling_layer`."""
        return tuple(
            f"{self._places[layer.prefix]}{name}."
            for layer, module in self._paired
            for name, child in module.named_children()
            if layer.members.get(name, child) is None
            and any(True for _ in child.parameters())
            and not any(
                each.startswith(f"{self._places[layer.prefix]}{name}.") for each in self._conversion.shapes
            )
        )

    def _lost_edits(self) -> Iterator[str]:
        for layer in self.layers[1:]:
            if not layer.is_stock:
                yield f"{layer.prefix[:-1]} is a {layer.class_name}, which has no place in the new model"
            elif layer.prefix not in self._places and edits.has_hooks(layer):
                yield f"{layer.prefix[:-1]} has hooks, and is no longer a layer"

    def _slot(self, name: str) -> tuple[nn.Module, str]:
        short = name.rpartition(".")[2]
        return self._modules[name.removesuffix(short)], short

    # Building.

    def _build(self) -> Any:
        decoder, twin = self._decoder, self._twin
        decoder.remember(self._root.node, twin)
        for prefix in self._switched_off():
            setattr(*self._slot(prefix[:-1]), None)
        weights = decoder.decode_fields(self._weights)
        for fusion in self._conversion.fusions:
            weights |= self._fused(fusion)
        self._fill(weights)
        changed = list(edits.lost_settings(self._root, self._places, self._modules))
        changed += edits.carry_over(self._paired, twin, decoder)
        changed += edits.dropped(self.layers, self._places, self._kept, twin.config)
        changed += edits.other_attention(self._root, twin.config)
        changed += edits.other_frequencies(twin, list(map(decoder.decode, edits.frequencies(self.layers))))
        changed += [
            f"{each.target}.requires_grad" for each in self._conversion.fusions if each.is_partly_frozen
        ]
        if weights:
            edits.move_computed(twin, self.layers, next(iter(weights.values())).device, weights)
        for prefix, layer in self._kept.items():
            setattr(*self._slot(prefix[:-1]), decoder.decode(layer.node))
        twin.__class__ = self._cls
        private.do_what_init_does(twin)
        for model in (each for each in self._modules.values() if isinstance(each, PreTrainedModel)):
            fit.keep_true_ties(model)
        if changed:
            warn(
                f"The {self._cls.__name__} was rebuilt from its config and weights, and these are not as they "
                f"were saved: {listed(list(dict.fromkeys(changed)))}. If you had edited them, do so again."
            )
        return twin

    def _fused(self, fusion: Fusion) -> dict[str, torch.Tensor]:
        is_trained = any("requires_grad" in each for each in fusion.nodes)
        return {
            name: nn.Parameter(each, is_trained) if isinstance(self._wanted.get(name), nn.Parameter) else each
            for name, each in fusion.load(self._decoder.context, self._decoder.device).items()
        }

    def _fill(self, weights: dict[str, Any]) -> None:
        """What was tied is still one tensor. A name that was not stored takes the weight that it is tied to."""
        tied = {id(self._wanted[name]): each for name, each in weights.items() if name in self._wanted}
        aliases = {name: tied[id(each)] for name, each in self._wanted.items() if id(each) in tied}
        for name, tensor in (aliases | weights).items():
            module, short = self._slot(name)
            parameters, buffers = torch_private.parameters(module), torch_private.buffers(module)
            own, other = (parameters, buffers) if isinstance(tensor, nn.Parameter) else (buffers, parameters)
            other.pop(short, None)  # What was trained stays a parameter, whatever the constructor makes it.
            own[short] = tensor

    def _part(self, module: nn.Module) -> nn.Module:
        self._decoder.decode(self._root.node)
        return module

    def _refuse_layer(self, layer: Layer) -> NoReturn:
        raise RebuildError(
            f"{layer.prefix[:-1]} is no longer a layer of {self._cls.__name__}, so it cannot be loaded by itself.",
            file=layer.node.record,
            remedy="Load the model alone, with `at` or `only`.",
        )

    def _refuse_weight(self, name: str, fusion: Fusion) -> NoReturn:
        raise RebuildError(
            f"The installed transformers converts {name} into {fusion.target}, so an optimizer or another "
            "value that holds it cannot be loaded with the model.",
            file=self._root.node.record,
            remedy="Load the model alone, with `at` or `only`. `restore` with strict=False keeps an optimizer's "
            "state for the other parameters.",
        )
