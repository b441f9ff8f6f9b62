"""What users may rely on is listed in `public.txt`. A line there may be added to, but never changed or removed.

`python -m tests.test_public` prints the listing as the code has it.
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import recordable
from recordable.cli import build_app
from tests.processes import ROOT
from tests.test_docstrings import HOOKS_OF_TRAINER

LISTING = Path(__file__).with_name("public.txt")
INTEGRATIONS = [
    "recordable.integrations.lightning",
    "recordable.integrations.pytorch_lightning",
    "recordable.integrations.transformers",
]
PROTOCOL_METHODS = {"__enter__", "__exit__", "__iter__", "__len__"}


def signature(function):
    """Without the annotations, which no caller's code depends on."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "recordable"


def members(cls, instance=None):
    """What the library's own classes define, and what their constructors add to those of other libraries."""
    defined = {
        name: value for base in filter(is_ours, reversed(cls.__mro__)) for name, value in vars(base).items()
    }
    inherited = vars(importlib.import_module("torch").nn.Module())
    for name, value in sorted((dict.fromkeys(getattr(instance, "__dict__", ())) | defined).items()):
        if (
            name in inherited
            or name in HOOKS_OF_TRAINER
            or (name.startswith("_") and name not in PROTOCOL_METHODS)
        ):
            continue
        if isinstance(value, classmethod):
            yield f"    {name}{signature(value.__func__)}"
        else:
            yield f"    {name}{signature(value) if inspect.isfunction(value) else ''}"


def describe(name, value, instance=None):
    if not isinstance(value, type):
        return [name + signature(value)]
    bases = [base.__name__ for base in value.__bases__ if base is not object and base.__name__[0] != "_"]
    constructor = value.__init__
    has_own = inspect.isfunction(constructor) and constructor.__module__.startswith("recordable")
    has_own &= not issubclass(value, Exception) or value is recordable.RecordableError
    return [
        f"class {name}({', '.join(bases)})".removesuffix("()"),
        *([f"    __init__{signature(constructor)}"] if has_own else []),
        *members(value, instance),
    ]


def instances():
    from pyhocon import ConfigTree

    made = [
        recordable.ConfigFileRecordable("any.conf"),
        recordable.DictRecordable({}),
        recordable.HoconConfigRecordable(ConfigTree()),
        recordable.NoneRecordable(),
        recordable.PerRank(0),
        recordable.RecordableError(),
        recordable.RecordableMapping({}),
        recordable.RecordableTorchModule(),
        recordable.RecordableTorchModuleMapping({}),
        recordable.ResumableLoader([0]),
        recordable.RngState(),
        recordable.Run("memory://public/run"),
    ]
    return {type(each): each for each in made}


def names():
    made = instances()
    for name in dir(recordable):
        value = getattr(recordable, name)
        yield from describe(name, value, made.get(value))


def results():
    where = "memory://public/exp"
    recordable.save({"step": 1}, where)
    for call, result in (
        ("inspect", recordable.inspect(where)),
        ("restore", recordable.restore({"step": 0}, where)),
    ):
        assert dataclasses.is_dataclass(result)
        yield f"{call}(...)"
        yield from members(type(result), result)


def integrations():
    for module in map(importlib.import_module, INTEGRATIONS):
        for name in module.__all__:
            _, *inside = describe(name, getattr(module, name))
            yield from [f"class {module.__name__}.{name}", *inside]


def variables():
    sources = (
        path.read_text() for package in ("recordable", "stores") for path in (ROOT / package).rglob("*.py")
    )
    return sorted({name for source in sources for name in re.findall(r"\bRECORDABLE_[A-Z_]+", source)})


def commands():
    program = typer.main.get_command(build_app())
    yield from (f"recordable {each.opts[0]}" for each in program.params)
    for name, command in program.commands.items():
        arguments = [each.metavar for each in command.params if not each.opts[0].startswith("-")]
        yield " ".join(["recordable", name, *arguments])
        for each in command.params:
            if each.opts[0].startswith("-"):
                yield f"    {' '.join(each.opts)}{'' if each.is_flag else ' VALUE'}{'...' * each.multiple}"


def reports():
    """The fields of each command's JSON, and of the objects in its lists."""
    import torch

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with recordable.Run("run") as run:
            for step in (1, 2):
                run.save(step, {"weight": torch.full([2], step)})
        for command in (
            "ls run",
            "show run --tensors",
            "verify run",
            "diff run/step-000001 run",
            "copy run copy",
            "prune run",
            "export run weights",
            "convert weights converted",
        ):
            report = json.loads(CliRunner().invoke(build_app(), f"{command} --json").stdout)
            yield f"{command.split()[0]}: {' '.join(report)}"
            for name, value in report.items():
                if value and isinstance(value, list) and isinstance(value[0], dict):
                    yield f"    {name}: {' '.join(value[0])}"


SECTIONS = {
    "Names": names,
    "Results": results,
    "Integrations": integrations,
    "Variables": variables,
    "Commands": commands,
    "Reports": reports,
}


def listed(section):
    return LISTING.read_text().split(f"# {section}\n")[1].split("\n\n")[0].splitlines()


@pytest.mark.parametrize("section", SECTIONS)
def test_the_public_interface_is_the_listed_one(section):
    if section == "Integrations":
        pytest.importorskip("lightning")
        pytest.importorskip("accelerate")
    assert list(SECTIONS[section]()) == listed(section)


@pytest.mark.parametrize("section", SECTIONS)
def test_the_reference_has_every_public_name_keyword_and_flag(section):
    page = ROOT / "docs" / ("cli.md" if section in ("Commands", "Reports") else "api.md")
    word = re.compile(r"--[\w-]+|[A-Za-z]\w*")
    text = "\n".join(listed(section)).replace("=<factory>", "")
    words = set(word.findall(re.sub(r"^ +__(?!init).*", "", text, flags=re.MULTILINE)))
    assert words - {"self", "class", "init__", "VALUE"} - set(word.findall(page.read_text())) == set()


def test_no_other_integration_offers_a_name():
    offering = [
        path
        for path in (ROOT / "recordable" / "integrations").rglob("*.py")
        if re.search(r'^__all__\b.*= \[\s*"', path.read_text(), re.MULTILINE)
    ]
    names = (path.parent.name if path.stem == "__init__" else path.stem for path in offering)
    assert sorted(f"recordable.integrations.{name}" for name in names) == INTEGRATIONS


def test_type_checkers_and_completion_see_exactly_the_public_names():
    source = Path(recordable.__file__).read_text()
    imports = source.partition("if TYPE_CHECKING:")[2].partition("\n\n")[0]
    imported = re.findall(r"\w+", re.sub(r"from \S+ import| as \w+", "", imports))
    assert sorted(imported) == dir(recordable) == sorted([*recordable.__all__, "copy"])


@pytest.mark.parametrize("switch", ["allow_pickle", "mmap", "replace", "pickle_fallback", "progress"])
def test_the_string_false_switches_nothing_on(switch):
    with pytest.raises(TypeError, match=switch), recordable.options(**{switch: "false"}):
        pass


if __name__ == "__main__":
    print("\n\n".join("\n".join([f"# {title}", *lines()]) for title, lines in SECTIONS.items()))


def test_importing_everything_does_not_hide_the_standard_copy():
    exec("import copy\nfrom recordable import *", names := {})
    assert names["copy"].__name__ == "copy" and names["copy"] is not recordable.copy
