"""`help()` on a public name gives its arguments, its result, its errors and an example that runs.

Examples take `import recordable, torch` for granted. `python -m tests.test_docstrings` runs them.
"""

import contextlib
import doctest
import importlib
import inspect
import re
import sys
import tempfile
from importlib.util import find_spec

import pytest
import torch

import recordable
from tests.processes import run

NEVER_RAISE = [
    "full_classname",
    "instance_full_classname",
    "ConfigFileRecordable",
    "DictRecordable",
    "RecordableMapping",
    "RecordableError",
    "PerRank",
    "RestoreReport",
    "ResumableLoader.state_dict",
    "RngState.state_dict",
    "lightning.CheckpointIO",
    "pytorch_lightning.CheckpointIO",
]
HOOKS_OF_TRAINER = ["get_batch_samples", "get_resumed_dataloader"]
"""They are transformers' own names, which only the trainer calls."""


def public():
    """Each function, class and method once, by its name."""
    found = {name: getattr(recordable, name) for name in dir(recordable)}
    for package in filter(find_spec, ["lightning", "pytorch_lightning"]):
        found[f"{package}.CheckpointIO"] = importlib.import_module(
            f"recordable.integrations.{package}"
        ).CheckpointIO
    if find_spec("accelerate"):
        found["CheckpointMixin"] = importlib.import_module(
            "recordable.integrations.transformers"
        ).CheckpointMixin
    methods = {
        method.__qualname__: method
        for cls in filter(inspect.isclass, found.values())
        for name, method in inspect.getmembers(cls, lambda it: inspect.isfunction(it) or inspect.ismethod(it))
        if name[0] != "_" and str(getattr(method, "__module__", "")).startswith("recordable")
        if method.__name__ not in HOOKS_OF_TRAINER
    }
    return found | methods


def section(value, title):
    found = re.search(rf"^{title}:\n((?: .*\n?)+)", inspect.cleandoc(value.__doc__ or ""), re.MULTILINE)
    return found[1] if found else ""


def parameters(value):
    if inspect.isclass(value):
        value = value.__init__
        if not inspect.isfunction(value) or not value.__module__.startswith("recordable"):
            return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


@pytest.mark.parametrize(("name", "value"), public().items(), ids=public())
def test_a_docstring_has_arguments_result_errors_and_an_example(name, value):
    is_error = (
        inspect.isclass(value) and value is not recordable.RecordableError and issubclass(value, Exception)
    )
    arguments = [] if is_error else parameters(value)
    assert re.findall(r"^    \**(\w+):", section(value, "Args"), re.MULTILINE) == arguments
    if not inspect.isclass(value):
        assert bool(section(value, "Returns")) == (value.__annotations__["return"] != "None")
    if arguments or not inspect.isclass(value):
        assert bool(section(value, "Raises")) == (name not in NEVER_RAISE)
    assert ">>> " in section(value, "Example")


@pytest.mark.slow
def test_the_examples_give_what_they_show():
    assert run("-m", __spec__.name).stdout.split() == ["failed:", "0"]


def run_examples():
    """In this module as the running script, where `load` finds the classes that an example defines."""
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    everything, namespace = public(), vars(sys.modules["__main__"])
    namespace["torch"] = torch
    for name, value in everything.items():
        example = doctest.DocTestParser().get_doctest(value.__doc__, {}, name, name, 0)
        example.globs = namespace
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            runner.run(example, clear_globs=False)
    print("failed:", runner.failures)


if __name__ == "__main__":
    run_examples()
