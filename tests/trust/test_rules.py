"""Which names a checkpoint may have imported."""

import ast
import functools
import importlib
import importlib.util
import re
import shutil
import sys
import types

import pytest
import torch

import recordable
from recordable import RebuildError, UntrustedError, load, save
from recordable.trust import allowlist
from tests.processes import run_code
from tests.protocol.parts import Branches, Encoder, Note
from tests.trust.projects import THING, naming, rewrite, thing

LAYER = "import torch\nclass Thing(torch.nn.Identity):\n    pass\n"


def to_paste(caught):
    return ast.literal_eval(re.search(r"trusted=(\[.*?\])", str(caught.value))[1])


@pytest.mark.parametrize("is_imported", [False, True])
def test_own_code_loads_and_installed_code_does_not_whatever_is_imported(projects, exp, is_imported):
    own, other = projects.module("project"), projects.install()
    save({"own": thing(own), "other": thing(other)}, exp)
    if not is_imported:
        projects.forget()
    with pytest.raises(UntrustedError, match=f"{other}.Thing"):
        load(exp)
    assert (own in sys.modules, other in sys.modules) == (is_imported, is_imported)
    assert type(load(exp, at="own")).__module__ == own


def test_one_error_lists_every_name_with_the_argument_to_paste(projects, exp):
    packages = [projects.install(LAYER) for _ in range(3)]
    first, second, third = map(thing, packages)
    save({"entry": first, "behind a load": Branches(second, Branches(third, Encoder()))}, exp)
    for call in (load, lambda _: Branches.load(next(exp.glob("builtins.dict/behind*")))):
        with pytest.raises(UntrustedError) as caught:
            call(exp)
        assert to_paste(caught) == sorted(f"{package}.Thing" for package in packages)
    assert type(load(exp, trusted=to_paste(caught))["behind a load"].right.left) is type(third)


def several(package, count):
    return [getattr(importlib.import_module(package), f"Thing{index}")() for index in range(count)]


SEVERAL = "".join(THING.replace("Thing", f"Thing{index}") for index in range(4))


def test_for_many_names_of_a_package_the_error_suggests_all_of_it_and_says_so(projects, exp):
    many, few = projects.install(SEVERAL), projects.install(SEVERAL)
    save([*several(many, 4), *several(few, 3)], exp)
    with pytest.raises(UntrustedError, match=f"That trusts the whole package {many},") as caught:
        load(exp)
    assert to_paste(caught) == sorted([many, *(f"{few}.Thing{index}" for index in range(3))])
    assert all(f"{many}.Thing{index}" in str(caught.value) for index in range(4))
    assert len(load(exp, trusted=to_paste(caught))) == 7


def test_no_package_of_the_standard_library_is_suggested(exp):
    save(functions := [shutil.copy, shutil.move, shutil.rmtree, shutil.which], exp)
    with pytest.raises(UntrustedError) as caught:
        load(exp)
    assert to_paste(caught) == [f"shutil.{each.__name__}" for each in functions]


def test_no_package_is_suggested_for_code_inside_the_checkpoint_which_it_would_not_cover(projects):
    package = projects.module("project", "")
    (projects.folder / "project" / f"{package}.py").unlink()
    (folder := projects.folder / "project" / package / "exp").mkdir(parents=True)
    (folder / "code.py").write_text(SEVERAL)
    importlib.invalidate_caches()
    save(several(f"{package}.exp.code", 4), folder)
    with pytest.raises(UntrustedError, match="never counts as your own") as caught:
        load(folder)
    assert package not in to_paste(caught) and len(load(folder, trusted=to_paste(caught))) == 4


def test_a_class_whose_constructor_is_not_vetted_loads_as_an_instance_but_not_as_a_value(projects, exp):
    package = projects.install()
    allowlist.allow_instances(package, "Thing")
    importer = projects.module("project", f"from {package} import Thing")
    save({"instance": (instance := thing(package)), "maker": functools.partial(type(instance))}, exp)
    assert type(load(exp, at="instance")) is type(instance)
    for aliases in (
        {},
        {package: importer},
    ):  # A module of the user's that has merely imported it is no help.
        with pytest.raises(UntrustedError) as caught:
            load(exp, aliases=aliases)
        assert to_paste(caught) == [f"{package}.Thing"]
    assert load(exp, trusted=to_paste(caught))["maker"].func is type(instance)


def test_the_loaders_that_check_the_root_list_every_name_too(projects, exp):
    outer, inner = (thing(projects.install(LAYER)) for _ in range(2))
    outer.inner = inner
    save(outer, exp)
    with pytest.raises(UntrustedError) as caught:
        recordable.runtime_load_recordable_module(exp)
    assert len(to_paste(caught)) == 2


def test_trust_comes_by_keyword_block_or_variable_and_covers_no_similar_name(projects, exp, monkeypatch):
    save(thing(package := projects.install()), exp)
    loaded = [load(exp, trusted=[package]), load(exp, trusted=f"{package}.Thing")]
    with recordable.options(trusted=[package]):
        loaded.append(load(exp, trusted=["another"]))
    for near in (package[:-1], f"{package}.Thin", ""):
        with pytest.raises(UntrustedError):
            load(exp, trusted=[near])
    monkeypatch.setenv("RECORDABLE_TRUSTED", f"one, {package} two")
    assert {type(each).__module__ for each in (*loaded, load(exp))} == {package}


@pytest.mark.parametrize(
    ("requires", "is_own"),
    [
        ("recordable", True),
        ("Recordable[s3]>=0.1; python_version >= '3.11'", True),
        ("recordable; extra == 'checkpoints'", False),
        ("recordable-tools", False),
    ],
)
def test_a_distribution_that_depends_on_the_library_is_own_code(projects, exp, requires, is_own):
    save(thing(projects.install(requires=requires)), exp)
    if is_own:
        assert type(load(exp)).__name__ == "Thing"
    else:
        with pytest.raises(UntrustedError):
            load(exp)


def test_an_editable_install_is_own_code(projects, exp, monkeypatch):
    """As setuptools makes one: metadata in site-packages, and a finder that leads to the source."""
    projects.install()
    projects.describe(name := "edited_in_place", "1.0")
    projects.names.append(name)
    (source := projects.folder / "source.py").write_text(THING)

    def find_spec(wanted, path, target=None):
        return importlib.util.spec_from_file_location(name, source) if wanted == name else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, types.SimpleNamespace(find_spec=find_spec)])
    save(thing(name), exp)
    projects.forget()
    assert type(load(exp)).__module__ == name


def test_the_load_of_a_class_trusts_its_package_and_no_other(projects, exp):
    package = projects.install(f"import recordable\n{THING}class Box(recordable.Recordable):\n    pass\n")
    box = importlib.import_module(package).Box()
    box.content = thing(package)
    box.save(exp)
    assert type(box.load(exp).content) is type(box.content)
    with pytest.raises(UntrustedError):
        load(exp)
    box.content = thing(other := projects.install())
    box.save(exp)
    with pytest.raises(UntrustedError, match=other):
        box.load(exp)


BORROWER = """
    import os, json, argparse
    from os import getcwd
    from subprocess import Popen
    class Thing(argparse.ArgumentParser):
        tool, module = Popen, os
    instance = Thing()
"""


@pytest.mark.parametrize(
    "path",
    "os os.getcwd getcwd Popen json.decoder.JSONDecoder Thing.tool Thing.module.getcwd Thing.parse_args "  # noqa: SIM905
    "Thing.__init__ Thing.__base__ Thing.mro instance instance.error __loader__.load_module".split(),
)
@pytest.mark.parametrize("is_named_as_trusted", [False, True])
def test_what_a_module_merely_imported_or_inherited_is_not_its_own(projects, exp, path, is_named_as_trusted):
    package = projects.install(BORROWER) if is_named_as_trusted else projects.module("project", BORROWER)
    with pytest.raises((UntrustedError, RebuildError), match=re.escape(f"{package}.{path}")):
        load(naming(f"{package}.{path}", exp), trusted=[package] * is_named_as_trusted)


def test_an_inherited_class_method_is_not_its_heirs_own(projects, exp):
    base = projects.install("class Base:\n    @classmethod\n    def fetch(cls): ...\n")
    heir = projects.module("project", f"import {base}\nclass Thing({base}.Base): ...\n")
    save([thing(heir).fetch], exp)
    with pytest.raises(UntrustedError, match=f"{base}.Base.fetch"):
        load(exp)


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: 2 * x)


def test_the_apply_of_an_own_autograd_function_loads():
    assert recordable.loads(recordable.dumps([Twice.apply]))[0](torch.ones(1)) == 2


@pytest.mark.parametrize("trusts_project", [False, True])
@pytest.mark.parametrize("is_run", [False, True])
def test_code_that_came_with_a_checkpoint_is_not_own_code(projects, trusts_project, is_run):
    projects.module("project")
    projects.names.append("downloads")
    folder = projects.folder / "project/downloads/exp"
    naming("downloads.exp.payload.Thing", folder / "step-000001" if is_run else folder)
    (folder / "payload.py").write_text(THING)
    with pytest.raises(UntrustedError, match="never counts as your own") as caught:
        load(folder, trusted=["downloads"] * trusts_project)
    assert "downloads" not in sys.modules
    assert load(folder, trusted=to_paste(caught))["named"].__name__ == "Thing"


def test_a_checkpoint_on_the_import_path_is_not_own_code(projects, exp):
    save(thing(projects.module("exp")), exp)
    with pytest.raises(UntrustedError, match="never counts as your own"):
        load(exp)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("hf/modules", "transformers_modules"),
        ("hf/hub/models--a--b/snapshots/0", None),
        ("torch/hub/repo", None),
    ],
)
def test_code_that_a_hub_downloaded_is_not_own_code(projects, exp, monkeypatch, place, name):
    monkeypatch.setenv("TORCH_HOME", str(projects.folder / "torch"))
    save(thing(package := projects.module(place, name=name)), exp)
    with pytest.raises(UntrustedError):
        load(exp)
    assert type(load(exp, trusted=[package])).__name__ == "Thing"


def test_remote_code_is_refused_the_same_before_its_cache_is_on_the_path(exp):
    with pytest.raises(UntrustedError):
        load(naming("transformers_modules.some-repo.modeling.Model", exp))


def test_restore_needs_no_trust_for_what_the_target_holds(projects, exp):
    plain, layer, stranger = projects.install(), projects.install(LAYER), projects.install()

    def state():
        joined = Branches(thing(layer), Encoder())
        return {"plain": thing(plain), "frozen": frozenset([thing(plain)]), "joined": joined}

    save(saved := state(), exp)
    recordable.restore(live := state(), exp)
    assert torch.equal(live["joined"].right.layer.weight, saved["joined"].right.layer.weight)
    saved["plain"].extra = thing(stranger)
    save(saved, exp)
    with pytest.raises(UntrustedError) as caught:
        recordable.restore(state(), exp)
    assert to_paste(caught) == [f"{stranger}.Thing"]


def test_restore_needs_no_trust_for_the_parts_of_a_submodule_that_saved_itself(projects, exp):
    layer = projects.install(LAYER)
    saved, live = (torch.nn.Sequential(Branches(thing(layer), Encoder())) for _ in range(2))
    save(saved, exp)
    recordable.restore(live, exp)
    assert torch.equal(live[0].right.layer.weight, saved[0].right.layer.weight)


def test_being_allowlisted_does_not_let_a_classs_load_be_called(projects, exp):
    source = (
        "class Thing:\n    def save(self, path): ...\n    @classmethod\n    def load(cls, path): return 'ran'"
    )
    allowlist.allow(package := projects.install(source), "Thing")
    save(Note("a"), exp)
    rewrite(exp, "record.json", recordable.full_classname(Note), f"{package}.Thing")
    with pytest.raises(UntrustedError) as caught:
        load(exp)
    assert load(exp, trusted=to_paste(caught)) == "ran"


def test_runtime_import_inside_a_load_is_held_to_the_rules(exp):
    class Importing(Note):
        @classmethod
        def load(cls, restore_dir):
            return recordable.runtime_import((restore_dir / "note.txt").read_text())

    save(Importing("shutil.rmtree"), exp)
    with recordable.options(aliases={recordable.full_classname(Importing): Importing}):
        with pytest.raises(UntrustedError, match=r"shutil\.rmtree"):
            load(exp)
        assert load(exp, trusted=["shutil"]) is shutil.rmtree


def test_the_names_that_need_trust_are_listed_without_importing_any(projects, exp):
    own, other = projects.module("project", LAYER), projects.install(LAYER)
    save([thing(own), thing(other), torch.nn.Linear(1, 1), torch.relu], exp)
    code = """
        import pathlib, sys
        from recordable.format.manifest import Manifest
        from recordable.trust.preview import needing_trust
        manifest = Manifest.from_bytes(next(pathlib.Path(sys.argv[1]).glob("manifest-*")).read_bytes(), "")
        elsewhere = needing_trust(manifest)
        sys.path += sys.argv[2:]
        here = needing_trust(manifest)
        print([elsewhere, here, [name for name in sys.modules if name.startswith(("torch", "package_"))]])
    """
    printed = run_code(code, exp, projects.folder / "project", projects.folder / "site-packages")
    assert ast.literal_eval(printed) == [[f"{other}.Thing"], [f"{other}.Thing"], []]
