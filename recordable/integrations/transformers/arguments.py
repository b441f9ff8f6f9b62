"""`TrainingArguments`, less its access tokens and what it knows of the process that it was built in."""

from __future__ import annotations

import re
from typing import Any

from recordable.codecs.python.objects import ObjectCodec
from recordable.engine.codec import Matcher
from recordable.engine.plan import Turn, Update, Value
from recordable.engine.registry import Priority, route
from recordable.format.nodes import has_tag
from recordable.format.records import Node
from recordable.names import full_classname
from recordable.paths import TreePath

_SECRET = re.compile(r"token|(\w+_)?(hub|hf|auth|access|api)_token")
"""Not every name that ends so: TRL has `eos_token`. Its `model_init_kwargs` may hold a `token`."""

_OF_THIS_PROCESS = {"distributed_state": None, "_n_gpu": -1, "local_rank": -1}
"""With the values that they have before the devices are set up."""
_DEVICE = "_setup_devices"


class ArgumentsCodec(ObjectCodec):
    types = ()

    def stored_state(self, obj: Any, state: Any) -> Any:
        kept = {name: value for name, value in super().stored_state(obj, state).items() if name != _DEVICE}
        return _without_secrets(kept) | _OF_THIS_PROCESS

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        # Release 1.0 stored every attribute, the device too.
        if has_tag(node, self.tag) and _DEVICE in node.get("attributes", {}):
            return ObjectCodec().match(live, node, path, matcher)
        own = {name: vars(live)[name] for name in _OF_THIS_PROCESS if name in vars(live)}
        matcher.add(Update(path, live, _put_back, (own, _secrets(vars(live))), Turn.CORRECT))
        return super().match(live, node, path, matcher)


def _is_secret(name: object, value: object) -> bool:
    return isinstance(name, str) and isinstance(value, str) and bool(_SECRET.fullmatch(name))


def _secrets(values: dict[Any, Any]) -> dict[TreePath, str]:
    found: dict[TreePath, str] = {(name,): value for name, value in values.items() if _is_secret(name, value)}
    for name, inner in values.items():
        if type(inner) is dict:
            found |= {(name, *path): value for path, value in _secrets(inner).items()}
    return found


def _without_secrets(values: dict[Any, Any]) -> dict[Any, Any]:
    if not _secrets(values):
        return values
    return {
        name: _without_secrets(each) if type(each) is dict else None if _is_secret(name, each) else each
        for name, each in values.items()
    }


def _put_back(arguments: Any, own: dict[str, Any], secrets: dict[TreePath, str]) -> None:
    vars(arguments).update(own)
    for (*way, name), secret in secrets.items():
        holder: Any = vars(arguments)
        for key in way:
            holder = holder.get(key) if type(holder) is dict else None
        if type(holder) is dict:
            holder[name] = secret


_ARGUMENTS = "transformers.training_args.TrainingArguments"
route(
    ArgumentsCodec(), when=lambda cls: _ARGUMENTS in map(full_classname, cls.__mro__), priority=Priority.RULE
)
