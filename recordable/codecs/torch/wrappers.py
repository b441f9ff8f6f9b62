"""Look through `torch.compile`, `DistributedDataParallel`, `DataParallel` and Fabric's wrapper."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from recordable.codecs.torch import private
from recordable.errors import UnsupportedError

PLAIN_VERSION = {"version": 1}
"""What a `state_dict` says of most modules, and so is not stored."""

WRAPPED_CHILDREN = frozenset(("module", "_orig_mod"))
"""What DDP and `torch.compile` add to the names in a `state_dict`."""


def unwrap(module: Any) -> Any:
    while name := private.wrapped_child(module):
        module = private.children(module)[name]
    return module


def refuse_older_fsdp(module: nn.Module) -> None:
    """Its weights are flattened, and what its `state_dict` holds depends on a setting and on the rank."""
    for name, each in module.named_modules():
        if private.is_older_fsdp(each):
            raise UnsupportedError(
                f"{name or 'The module'} is wrapped in FullyShardedDataParallel, which is not supported.",
                remedy="Shard it with `torch.distributed.fsdp.fully_shard` instead.",
            )


class Weights:
    """A module's `state_dict` under the names that it would have without any wrapper."""

    def __init__(self, module: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        """Each submodule, by the prefix of its names."""
        self._live_prefixes: dict[str, str] = {}
        self._routes: dict[str, str] = {}
        """The dotted path to each one, through every wrapper. Versions are listed under these."""
        for prefix, route, submodule in _walk(module, "", "", ()):
            self.modules[prefix], self._routes[prefix] = submodule, route.removesuffix(".")
            self._live_prefixes[prefix] = route.replace(f"{private.UNNAMED_CHILD}.", "")
        plain_prefixes = {live: plain for plain, live in self._live_prefixes.items()}
        self._is_wrapped = any(plain != live for live, plain in plain_prefixes.items())

        parameters = inspect.signature(module.state_dict).parameters.values()
        keeps = any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in parameters)
        state = module.state_dict(keep_vars=True) if keeps else module.state_dict()
        self.values: dict[str, Any] = {
            self._renamed(key, plain_prefixes): value for key, value in state.items()
        }
        versions = private.state_dict_versions(state)
        self.versions = {
            prefix: dict(versions[route]) for prefix, route in self._routes.items() if route in versions
        }

    def live_name(self, name: str) -> str:
        return self._renamed(name, self._live_prefixes)

    def as_state_dict(self, values: Mapping[str, Any], versions: Mapping[str, Any]) -> OrderedDict[str, Any]:
        """What the module's `load_state_dict` takes."""
        state = OrderedDict((self.live_name(name), value) for name, value in values.items())
        by_route = {
            route: dict(versions.get(prefix, PLAIN_VERSION)) for prefix, route in self._routes.items()
        }
        private.set_state_dict_versions(state, by_route)
        return state

    def _renamed(self, name: str, prefixes: Mapping[str, str]) -> str:
        if not self._is_wrapped:
            return name
        prefix = longest_prefix(name, prefixes)
        return prefixes[prefix] + name[len(prefix) :] if prefix in prefixes else name

    def owns(self, name: str) -> bool:
        """Whether the entry is the very parameter or buffer that the name leads to."""
        prefix = longest_prefix(name, self.modules)
        module, short = self.modules[prefix], name[len(prefix) :]
        own = private.parameters(module).get(short, private.buffers(module).get(short))
        return own is not None and own is self.values.get(name)


def without_wrappers(name: str, weights: Weights) -> str:
    """Drop the `module.` and `_orig_mod.` from a stored name, wherever the live module has no such child."""
    *steps, last = name.split(".")
    prefix = ""
    for step in steps:
        is_wrapper = step in WRAPPED_CHILDREN and prefix in weights.modules
        prefix += "" if is_wrapper and f"{prefix}{step}." not in weights.modules else f"{step}."
    return name if name in weights.values else prefix + last


def below(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of one submodule, under the names that it has for them."""
    return {name.removeprefix(prefix): each for name, each in named.items() if name.startswith(prefix)}


def prefixes_of(name: str) -> list[str]:
    """Return the prefix of each module around a weight: "", "a." and "a.b." for "a.b.weight"."""
    return ["", *(name[: index + 1] for index, letter in enumerate(name) if letter == ".")]


def longest_prefix(name: str, prefixes: Mapping[str, object]) -> str:
    end = name.rfind(".")
    while end >= 0 and name[: end + 1] not in prefixes:
        end = name.rfind(".", 0, end)
    return name[: end + 1]


def _walk(
    module: Any, prefix: str, live: str, above: tuple[int, ...]
) -> Iterator[tuple[str, str, nn.Module]]:
    while name := private.wrapped_child(module):
        live += "" if private.is_fabrics_wrapper(module) else f"{name}."
        module = private.children(module)[name]
    yield prefix, live, module
    for name, child in private.children(module).items():
        if child is not None and id(child) not in above:
            yield from _walk(child, f"{prefix}{name}.", f"{live}{name}.", (*above, id(module)))
