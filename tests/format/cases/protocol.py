"""The library's records, users' records, every tag of `config.conf`, and keys that no folder can be named."""

import collections
import datetime as dt
import pathlib
from decimal import Decimal

import torch
from dateutil.relativedelta import MO, relativedelta
from pyhocon import ConfigList, ConfigTree
from pyhocon.config_tree import ConfigUnquotedString, NoneValue

import recordable
from tests.format import parts
from tests.format.making import filled, module_facts, optimizer_facts

KEYS = ("..", "a/b", "", "con", "x.json", "Case", "case", "é", "k" * 80, 1, (2, 3))


def tree(shift):
    config = ConfigTree()
    config.update(
        {
            "$": shift,
            "inner": ConfigTree(a=[1, ""]),
            "root": ConfigTree(root=True),
            "numbers": [float("inf"), 1j, Decimal("1.10"), b"\0\xff"],
            "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("/c"), pathlib.PureWindowsPath("C:/d")],
            "times": [dt.date(2024, 2, 29), dt.time(1, 2), dt.datetime(2024, 2, 29, tzinfo=dt.UTC)],
            "spans": [dt.timedelta(minutes=90), relativedelta(months=1, weekday=MO(2))],
            "sequences": [(1, 2), {3}, frozenset({4}), ConfigList([5])],
            "mappings": [{1: 2}, collections.OrderedDict(a=1)],
            "words": [ConfigUnquotedString("word"), NoneValue()],
        }
    )
    return config


def build(shift):
    pathlib.Path(f"conf{shift}").mkdir(exist_ok=True)
    pathlib.Path(f"conf{shift}/base.conf").write_text(f"width = {3 + shift}\n")
    pathlib.Path(f"conf{shift}/main.conf").write_text('# A comment.\ninclude "base.conf"\ndepth = ${width}\n')
    gate = filled(parts.Gate(), shift)
    return recordable.RecordableMapping(
        {
            "none": recordable.NoneRecordable(),
            "dict": recordable.DictRecordable({"epoch": shift, "best": float("inf")}),
            "tree": recordable.HoconConfigRecordable(tree(shift)),
            "file": recordable.ConfigFileRecordable(f"conf{shift}/main.conf"),
            "note": parts.Note(f"note {shift}"),
            "bundle": parts.Bundle(gate, torch.optim.SGD(gate.parameters(), 0.5 + shift)),
            "keys": {key: parts.Note(f"{index} {shift}") for index, key in enumerate(KEYS)},
        }
    )


def facts(state):
    file, bundle = state["file"], state["bundle"]
    return dict(state) | {
        "kind": type(state),
        "tree": _spelled_out(state["tree"].config),
        "file": [pathlib.Path(file.conf_file).read_text(), dict(file.get_config())],
        "bundle": [module_facts(bundle.model), optimizer_facts(bundle.optimizer, bundle.model.parameters())],
    }


def _spelled_out(value):
    if isinstance(value, ConfigTree):
        return [value.root, {key: _spelled_out(each) for key, each in collections.OrderedDict.items(value)}]
    if isinstance(value, list):
        return [type(value), *map(_spelled_out, value)]
    return [type(value), None if isinstance(value, NoneValue) else repr(value)]
