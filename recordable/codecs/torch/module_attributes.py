"""What a module has besides its weights: submodules, plain attributes and non-persistent buffers.

They keep their live values, so that a changed dropout rate survives fine-tuning. A resume restores the optimizers
and generators among them, attributes=True restores all of them, and any restore fills tensors on the meta device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from recordable.codecs.python.adoption import adopt
from recordable.codecs.python.held import Held, has_own_state, settable
from recordable.codecs.python.twins import whole_twin
from recordable.codecs.torch import private
from recordable.codecs.torch.saved_weights import BUILT_IN, is_derived
from recordable.codecs.torch.wrappers import Weights, unwrap
from recordable.engine.codec import Matcher
from recordable.engine.live import is_unchanged
from recordable.engine.plan import Replace, Update, discard
from recordable.engine.registry import codec_for
from recordable.format.nodes import has_kind, is_tensor
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.paths import TreePath

_INFERRED_SIZES = ("in_features", "in_channels", "num_features")
"""What a lazy module leaves at 0 until it creates its weights, which a restore does in its stead."""


def is_on_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def match_structure(
    module: nn.Module, weights: Weights, node: Node, path: TreePath, matcher: Matcher
) -> None:
    if not isinstance(node, Tagged) or node.kind is Kind.CONTAINER:
        return
    scope, held = matcher.scope, None
    if scope.is_resume or scope.attributes:
        held = Held(node, matcher, lambda each: has_own_state(each) or is_on_meta(each), obeys_selectors=True)
        if node.kind is Kind.CUSTOM_SAVE and scope.selection.is_everything:
            _take_from_twin(module, weights, node, path, matcher)
    elif any(map(is_on_meta, weights.values.values())):
        held = Held(node, matcher, is_on_meta, obeys_selectors=True)
    _pair(module, node, path, matcher, held)


def _take_from_twin(
    module: nn.Module, weights: Weights, node: Node, path: TreePath, matcher: Matcher
) -> None:
    """A module that saved itself has no nodes for these, but its `load` has built them."""
    own = {id(each) for each in (*weights.modules.values(), *weights.values.values())}

    def is_wanted(live: object, twin: object) -> bool:
        return matcher.scope.attributes or (has_own_state(live) and id(live) not in own and not _is_new(twin))

    twin, is_whole = whole_twin(module, node, matcher)
    if is_whole:
        adopt(module, twin, path, matcher, is_wanted)


def _is_new(part: object) -> bool:
    """Whether an optimizer or a scheduler is as it was constructed. Then the `load` has left it at its defaults."""
    if isinstance(part, Optimizer):
        return not part.state and all(is_unchanged(each | part.defaults, each) for each in part.param_groups)
    return isinstance(part, LRScheduler) and getattr(part, "last_epoch", None) == 0


def _pair(module: nn.Module, node: Node, path: TreePath, matcher: Matcher, held: Held | None) -> None:
    if not isinstance(node, Tagged):
        return
    is_done = matcher.is_paired(module) and matcher.counterpart(node) is not None
    matcher.pair(module, node, path)
    if is_done:
        return
    if (current := matcher.redirected(node)) is not node and has_kind(current, Kind.MODULE):
        matcher.pair(module, node := current, path)
    matcher.supply(module, deeply=node.kind is Kind.CUSTOM_SAVE)
    if "class" in node and not _is_of_class(module, node["class"], matcher):
        matcher.different(path)
    saved = node.get("buffers", {}) | node.get("attributes", {})
    # Asked of each, so that a selector may name any.
    selected = {name: child for name, child in saved.items() if matcher.selects((*path, name))}
    rest = {
        name: child for name, child in selected.items() if not _derive(module, child, (*path, name), matcher)
    }
    if held:
        _match_held(module, rest, path, held)
    for name, child in node.get("modules", {}).items():
        if (live := private.children(module).get(name)) is not None and matcher.selects((*path, name)):
            if held and has_kind(follow(child), Kind.OPAQUE):  # Its `state_dict` may lack a part of it.
                held.search(live, child, (*path, name))
            else:
                _pair(unwrap(live), follow(child), (*path, name), matcher, held)


def _is_of_class(module: nn.Module, name: str, matcher: Matcher) -> bool:
    """A lazy module counts as what it will become, too."""
    classes = private.stored_class(module), getattr(type(module), "cls_to_become", None)
    return any(cls and matcher.means(name, cls) for cls in classes)


def _derive(module: nn.Module, node: Node, path: TreePath, matcher: Matcher) -> bool:
    """Restore an attribute that follows from the weights. Return whether it is one."""
    name = str(path[-1])
    live = vars(module).get(name)
    if name in _INFERRED_SIZES and isinstance(module, nn.modules.lazy.LazyModuleMixin) and live == 0:
        action: Any = setattr
    elif is_derived(module, name) and _has_shape_of(live, node := follow(node)):
        action = _set_derived
    elif live is None and is_tensor(node := follow(node)) and parametrize.is_parametrized(module, name):
        # The older `weight_norm` kept its last result. The newer one works it out at each use.
        action = discard
    else:
        return False
    matcher.add(Update(path, module, action, (name, Replace(node, path))))
    return True


def _set_derived(module: nn.Module, name: str, stored: torch.Tensor) -> None:
    live = getattr(module, name)
    setattr(module, name, stored.detach().to("cpu" if live.is_meta else live.device, live.dtype))


def _has_shape_of(live: object, node: Node) -> bool:
    return isinstance(live, torch.Tensor) and is_tensor(node) and node.get("shape") == list(live.shape)


def _match_held(module: nn.Module, saved: dict[str, Node], path: TreePath, held: Held) -> None:
    scope, codec = held.matcher.scope, codec_for(type(module))
    names = [name for name in saved if name == "training" or name not in BUILT_IN]
    buffers = {name: each for name, each in private.non_persistent_buffers(module).items() if name in saved}
    for name, live in (settable(module, names) | buffers).items():
        if scope.attributes or (scope.is_resume and codec.is_progress(module, name)):
            held.restore(module, live, saved[name], (*path, name), _put)
        else:
            held.search(live, saved[name], (*path, name))


def _put(module: nn.Module, name: str, value: object) -> None:
    """Not `setattr`, which would register a parameter or a module that was deliberately kept out."""
    (private.buffers(module) if name in private.buffers(module) else vars(module))[name] = value
