"""A config's values as YAML, for people and for `OmegaConf.load`."""

from __future__ import annotations

import enum
import re
from pathlib import PurePath
from typing import Any

import yaml

from recordable.names import full_classname


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    """Only double quotes keep every kind of line break."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _text)
_Dumper.add_multi_representer(enum.Enum, lambda dumper, member: _text(dumper, str(member.name)))
_Dumper.add_multi_representer(PurePath, lambda dumper, path: _text(dumper, str(path)))
_Dumper.add_multi_representer(object, lambda dumper, obj: _text(dumper, f"<{full_classname(type(obj))}>"))
# OmegaConf and YAML 1.2 take more for numbers than PyYAML does, such as 1e-3. So such strings get quotes.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+([eE][-+]?\d+)?$|0o[0-7]+$"), list("-+.0123456789")
)


def as_yaml(values: Any) -> bytes:
    text: str = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)
    return text.encode()
