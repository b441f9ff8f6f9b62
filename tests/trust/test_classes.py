"""Finding a class again: in another script, after a refactor, on another machine."""

import importlib
import sys
import warnings

import pytest

import recordable
from recordable import RebuildError, UntrustedError, full_classname, load, save
from recordable.trust import origins
from recordable.trust.versions import watch_version
from tests.processes import run, run_code
from tests.trust.projects import THING, thing

NET = """\
import pathlib, recordable
class Net:
    class Part: ...
class Vocabulary(recordable.Recordable):
    def save(self, output_dir):
        (output_dir / recordable.instance_full_classname(self)).mkdir()
    @classmethod
    def load(cls, restore_dir):
        assert (restore_dir / recordable.full_classname(cls)).is_dir()
        return cls()
def main():
    print("training")
    recordable.save([Net(), Net.Part(), Vocabulary()], "exp")
    assert list(map(type, recordable.load("exp"))) == [Net, Net.Part, Vocabulary]
"""
GUARDED = NET + "if __name__ == '__main__':\n    main()\n"
EVALUATE = """\
import recordable
try:
    print(*(f"{type(each).__module__}.{type(each).__qualname__}" for each in recordable.load("exp")))
except recordable.RebuildError as error:
    print(error)
"""


def script(folder, name, source, *command):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(source)
    return run(*(command or [name]), cwd=folder).stdout.strip()


def test_what_a_script_saved_loads_in_another_without_running_it(tmp_path):
    script(tmp_path, "train.py", GUARDED)
    assert script(tmp_path, "evaluate.py", EVALUATE) == "train.Net train.Net.Part train.Vocabulary"


def test_what_a_module_run_with_dash_m_saved_loads_in_a_script(tmp_path):
    script(tmp_path, "project/train.py", GUARDED, "-m", "project.train")
    assert script(tmp_path, "evaluate.py", EVALUATE).startswith("project.train.Net ")


def test_a_script_without_a_main_guard_is_not_imported(tmp_path):
    script(tmp_path, "train.py", NET + "main()\n")
    printed = script(tmp_path, "evaluate.py", EVALUATE)
    assert "training" not in printed
    assert all(part in printed for part in ("train.Net", "__name__ ==", "aliases="))


def test_the_running_scripts_own_definition_comes_first(tmp_path):
    script(tmp_path, "train.py", NET + "main()\n")
    assert (
        script(tmp_path, "copy_of_it.py", NET + EVALUATE)
        == "__main__.Net __main__.Net.Part __main__.Vocabulary"
    )


def test_a_notebooks_class_loads_where_it_is_defined_and_is_named_elsewhere(tmp_path):
    run_code(NET + "main()", cwd=tmp_path)
    assert run_code(NET + EVALUATE, cwd=tmp_path).startswith("__main__.Net ")
    assert script(tmp_path, "evaluate.py", NET + EVALUATE).startswith("__main__.Net ")
    assert "aliases={'__main__.Net': TheClass}" in script(tmp_path, "evaluate.py", EVALUATE)


def test_a_class_defined_in_a_function_loads_through_an_alias_or_its_own_load(exp):
    class Local(recordable.Recordable):
        pass

    save(Local(), exp)
    with pytest.raises(RebuildError, match=r"inside a function.*aliases="):
        load(exp)
    assert type(load(exp, aliases={full_classname(Local): Local})) is type(Local.load(exp)) is Local


def test_aliases_follow_a_refactor_and_the_most_specific_wins(projects, exp):
    save(thing(old := projects.module("old")), exp)
    (projects.folder / f"old/{old}.py").unlink()
    projects.forget()
    new = importlib.import_module(projects.module("new", THING + "class Other: ..."))
    with pytest.raises(RebuildError, match=rf"{old}\.Thing.*aliases="):
        load(exp)
    for aliases in ({old: new.__name__}, {old: new}, {f"{old}.Thing": new.Thing}):
        assert type(load(exp, aliases=aliases)) is new.Thing
    assert type(load(exp, aliases={old: new, f"{old}.Thing": f"{new.__name__}.Other"})) is new.Other


def test_a_class_given_as_an_alias_needs_no_trust_but_a_name_does(projects, exp):
    save(thing(own := projects.module("project")), exp)
    cls = type(thing(other := projects.install()))
    assert type(load(exp, aliases={f"{own}.Thing": cls})) is cls
    with pytest.raises(UntrustedError, match=other):
        load(exp, aliases={own: other})


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_missing_package_is_named_with_its_saved_version(projects, exp, is_trusted):
    save(thing(package := projects.install(version="2.5.1")), exp)
    (projects.folder / f"site-packages/{package}.py").unlink()
    projects.forget()
    with pytest.raises(RebuildError, match=rf"saved with {package} 2\.5\.1: install that"):
        load(exp, trusted=[package] * is_trusted)


def test_a_module_that_fails_on_import_is_reported_with_the_cause(projects, exp):
    save(thing(package := projects.module("project")), exp)
    projects.module("project", "raise ZeroDivisionError('a bug in the module')", name=package)
    del sys.modules[package]
    with pytest.raises(RebuildError, match="a bug in the module"):
        load(exp)


@pytest.mark.parametrize(
    ("present", "watched", "warns"),
    [("2.9.0", 1, False), ("3.0.0", 1, True), ("2.6.0", 2, True), ("2.5.9", 2, False)],
)
def test_a_significant_change_of_version_warns_once(projects, exp, present, watched, warns):
    package = projects.install(requires="recordable", version="2.5.1")
    watch_version(package, watched)
    save([thing(package), thing(package)], exp)
    projects.describe(package, present)
    origins.installed.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(exp, trusted=[package])
    assert [f"{package} 2.5.1, and {present}" in str(each.message) for each in caught] == [True] * warns
