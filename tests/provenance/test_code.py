"""`code=True` and `allow_code=True`."""

import importlib
import inspect
import json
import py_compile
import sys
import types

import pytest
import torch

import recordable
from tests.trust.projects import naming

pytestmark = pytest.mark.filterwarnings("error")

NETS = """
    from torch import nn

    SCALE = 2

    class Tagger(nn.Module):
        def forward(self, x, shift=0):
            return x * SCALE + shift
"""


def stored(where):
    files = recordable.inspect(where).files
    return sorted(
        path.removeprefix("recordable.code/") for path in files if path.startswith("recordable.code/")
    )


def tagger(project, scale=2):
    project.write("PKG.py", NETS.replace("SCALE = 2", f"SCALE = {scale}"))
    project.restart()
    return project.module().Tagger()


def test_every_kind_of_import_is_followed_and_nothing_else_is_taken(project, exp):
    project.write("PKG/__init__.py", "from .net import Net")
    project.write(
        "PKG/net.py",
        """
        import importlib, json, typing
        import torch
        import PKG.parts.a, PKG.parts.b as b
        from PKG_top import TOP
        from . import sibling
        from .starred import *
        try:
            import not_installed
        except ImportError:
            pass
        if typing.TYPE_CHECKING:
            import PKG.unused

        class Net(torch.nn.Module):
            def forward(self):
                from .space.late import LATE
                import xxhash
                named = importlib.import_module("PKG.named")
                return PKG.parts.a.A, b.B, TOP, sibling.S, inner.I, LATE, named.N
        """,
    )
    modules = {
        "PKG/parts/__init__.py": "",
        "PKG/parts/a.py": "from ..sibling import S\nA = S + 1",
        "PKG/parts/b.py": "B = 3",
        "PKG_top.py": "TOP = 4",
        "PKG/sibling.py": "S = 1",
        "PKG/starred/__init__.py": "__all__ = ['inner']",
        "PKG/starred/inner.py": "I = 5",
        "PKG/space/late.py": "LATE = 6",
        "PKG/named.py": "N = 7",
    }
    for path, source in (modules | {"PKG/unused.py": "", "PKG/.env": "KEY=1"}).items():
        project.write(path, source)
    recordable.save(project.module().Net(), exp, code=True)
    assert f"{project.name}.space.late" not in sys.modules
    expected = [*modules, "PKG/__init__.py", "PKG/net.py", "requirements.txt"]
    assert stored(exp) == sorted(path.replace("PKG", project.name) for path in expected)
    requirements = (exp / "recordable.code/requirements.txt").read_text().splitlines()
    assert [line.partition("==")[0] for line in requirements] == ["recordable", "torch", "xxhash"]
    assert requirements[1] == f"torch=={torch.__version__.partition('+')[0]}"
    project.delete()
    assert recordable.load(exp, allow_code=True)() == (2, 3, 4, 1, 5, 6, 7)
    assert not [name for name in sys.modules if name.startswith(project.name)]


def test_a_package_that_imports_its_modules_by_computed_names_brings_them(project, exp):
    registry = """
        import importlib, pkgutil
        MODELS = {}
        for each in pkgutil.iter_modules(__path__):
            importlib.import_module(f"PKG.{each.name}")

        class Factory:
            def names(self): return sorted(MODELS)
    """
    project.write("PKG/__init__.py", registry)
    for name in "ab":
        project.write(f"PKG/{name}.py", f"from PKG import MODELS\nMODELS[{name!r}] = 1")
    recordable.save(project.module().Factory(), exp, code=True)
    project.delete()
    assert recordable.load(exp, allow_code=True).names() == ["a", "b"]


@pytest.mark.parametrize(
    "arguments", ["'.part', 'PKG_parts'", "name='.part', package='PKG_parts'", "f'PKG_parts.{name}'"]
)
def test_an_import_by_name_gets_the_stored_module_however_it_is_spelled(project, exp, arguments):
    source = (
        f"import importlib\nclass Net:\n def f(self, name): return importlib.import_module({arguments}).K"
    )
    project.write("PKG.py", source)
    project.write("PKG_parts/part.py", "K = 1")
    net = project.module().Net()
    assert net.f("part") == 1
    recordable.save(net, exp, code=True)
    project.write("PKG_parts/part.py", "K = 2")
    project.restart()
    assert recordable.load(exp, allow_code=True).f("part") == 1


def test_two_versions_of_a_class_give_their_own_outputs_beside_the_programs(project, tmp_path):
    for scale in (2, 3):
        recordable.save(tagger(project, scale), tmp_path / str(scale), code=True)
    mine = tagger(project, 4)
    two, three, again = (recordable.load(tmp_path / name, allow_code=True) for name in "232")
    assert [each(1) for each in (two, three, mine, project.module().Tagger())] == [2, 3, 4, 4]
    assert type(again) is type(two) and "x * SCALE" in inspect.getsource(type(two))
    assert recordable.load(tmp_path / "2")(1) == 4


def test_saving_a_loaded_object_again_keeps_its_name_and_its_code(project, exp, tmp_path):
    recordable.save(tagger(project), exp, code=True)
    project.delete()
    loaded = recordable.load(exp, allow_code=True)
    recordable.save(loaded, again := tmp_path / "again")
    assert recordable.inspect(again).files == recordable.inspect(exp).files
    assert recordable.inspect(again).classes == [f"{project.name}.Tagger"]
    with recordable.options(allow_code=True):
        assert recordable.load(again)(1) == recordable.loads(recordable.dumps(loaded))(1) == 2
    recordable.save(loaded, again, code=False)
    assert stored(again) == []


def test_two_versions_are_never_merged_in_one_checkpoint(project, exp, tmp_path):
    recordable.save(tagger(project), exp, code=True)
    teacher = recordable.load(exp, allow_code=True)
    recordable.save([teacher, tagger(project)], tmp_path / "alike", code=True)
    for code in (None, True, False):
        with pytest.raises(recordable.UnsupportedError, match="two versions"):
            recordable.save([teacher, tagger(project, 3)], tmp_path / "both", code=code)
    assert not (tmp_path / "both").exists()


def test_the_programs_own_class_beside_a_loaded_one_stays_the_programs(project, exp, tmp_path):
    project.write("PKG.py", NETS + "\n    class Head(Tagger): pass")
    recordable.save(project.module().Tagger(), exp, code=True)
    project.write("PKG.py", NETS.replace("= 2", "= 3") + "\n    class Head(Tagger): pass")
    project.restart()
    recordable.save([recordable.load(exp, allow_code=True), project.module().Head()], tmp_path / "mixed")
    assert [each(1) for each in recordable.load(tmp_path / "mixed", allow_code=True)] == [2, 3]


def test_without_allow_code_no_stored_source_runs(project, exp, tmp_path, monkeypatch):
    project.write("PKG.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Net: pass")
    recordable.save({"net": project.module().Net(), "step": 1}, exp, code=True)
    project.delete()
    (tmp_path / "ran").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    for keywords in ({}, {"trusted": [project.name, "exp"], "allow_pickle": True}):
        with pytest.raises(recordable.RebuildError, match=r"holds the source.*allow_code=True"):
            recordable.load(exp, **keywords)
    with pytest.raises(recordable.RebuildError):
        recordable.load(naming(f"exp.recordable.code.{project.name}.Net", tmp_path / "other"))
    recordable.verify(exp)
    assert "1 module in recordable.code/" in repr(recordable.inspect(exp))
    assert recordable.load(exp, at="step", allow_code=True) == 1
    assert not (tmp_path / "ran").exists()
    cls = type(recordable.load(exp, allow_code=True)["net"])
    with pytest.raises(recordable.UntrustedError):
        recordable.load(naming(f"{cls.__module__}.Net", tmp_path / "other"))
    with pytest.raises(TypeError, match="allow_code"):
        recordable.load(exp, allow_code="false")


def test_damaged_source_is_not_run(project, exp):
    recordable.save(tagger(project, 5), exp, code=True)
    file = exp / f"recordable.code/{project.name}.py"
    file.write_text(file.read_text().replace("= 5", "= 6"))
    with pytest.raises(recordable.CorruptError, match=file.name):
        recordable.load(exp, allow_code=True)


def test_a_missing_requirement_points_at_the_list(project, exp):
    project.write("PKG_library.py")
    project.write("PKG.py", "exec('import PKG_library')\nclass Net: pass")
    recordable.save(project.module().Net(), exp, code=True)
    project.delete()
    with pytest.raises(recordable.RebuildError, match=r"_library.*requirements.txt"):
        recordable.load(exp, allow_code=True)


def test_a_run_stores_the_code_that_it_runs_whatever_happens_to_the_files(project, exp):
    project.write("PKG_late.py", "SHIFT = 10")
    project.write(
        "PKG.py", NETS.replace("return x", "from PKG_late import SHIFT\n            return SHIFT + x")
    )
    model, run = project.module().Tagger(), recordable.Run(exp, code=True, background=True)
    project.write("PKG.py", NETS.replace("= 2", "= 3"))
    run.save(1, model)
    project.write("PKG_late.py", "in the middle of an edit")
    run.save(2, model)
    project.folder.rename(project.folder.with_name("moved"))
    run.save(3, model)
    assert [run.load(step, allow_code=True)(1) for step in (1, 2, 3)] == [12] * 3


def test_a_reloaded_module_is_read_again(project, exp):
    recordable.save(tagger(project), exp, code=True)
    project.write("PKG.py", NETS.replace("= 2", "= 3"))
    recordable.save(importlib.reload(project.module()).Tagger(), exp, code=True)
    assert recordable.load(exp, allow_code=True)(1) == 3


def test_an_object_from_before_a_reload_is_named(project, exp):
    model = tagger(project)
    project.write("PKG.py", NETS.replace("x *", "x /"))
    importlib.reload(project.module())
    with pytest.warns(UserWarning, match="differs from the running code in Tagger.forward"):
        recordable.save(model, exp, code=True)


def test_a_method_that_was_swapped_in_place_is_read_again(project, exp):
    recordable.save(model := tagger(project), exp, code=True)
    file = project.write("PKG.py", NETS.replace("x *", "x /"))
    exec(compile(file.read_text(), file, "exec"), anew := {})
    type(model).forward.__code__ = anew["Tagger"].forward.__code__  # As IPython's `%autoreload` does.
    recordable.save(model, exp, code=True)
    assert recordable.load(exp, allow_code=True)(1) == model(1) == 0.5


def test_a_script_that_runs_twice_in_a_process_is_read_again(project, exp, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    for number in (1, 2):
        file = project.write("PKG.py", NET.replace("1", str(number)) + GUARD + "pass")
        vars(main).clear()  # As IPython's `%run` does, which leaves no `__spec__`.
        vars(main).update(__name__="__main__", __file__=str(file))
        exec(compile(file.read_text(), file, "exec"), vars(main))
        recordable.save(main.Net(), exp, code=True)
        assert recordable.load(exp, allow_code=True).f() == number


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("= 2", "= 3", "SCALE"), ("shift=0", "shift=1", "Tagger.forward"), ("x *", "x /", "Tagger.forward")],
)
def test_an_edit_between_the_import_and_the_first_save_is_named(project, exp, old, new, name):
    model = tagger(project)
    project.write("PKG.py", NETS.replace(old, new))
    with pytest.warns(UserWarning, match=f"differs from the running code in {name}"):
        recordable.save(model, exp, code=True)


def test_what_has_no_source_to_take_is_named(project, exp):
    file = project.write("PKG_compiled.py", "K = 1")
    py_compile.compile(file, file.with_suffix(".pyc"))
    file.unlink()
    project.write("PKG.py", "import PKG_compiled\nclass Net: pass")
    with pytest.warns(
        UserWarning,
        match="Some source could not be stored: .*_compiled is left out, since its file is not Python source",
    ):
        recordable.save(project.module().Net(), exp, code=True)
    assert stored(exp) == [f"{project.name}.py", "requirements.txt"]


SAVE = "import recordable; recordable.save(Net(), 'exp', code=True)"
NET = "class Net:\n    def f(self): return 1\n"
GUARD = "if __name__ == '__main__':\n    "


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (NET + SAVE, 'a script with no `if __name__ == "__main__":`'),
        (GUARD + "class Net: pass\n    " + SAVE, "defined under the script's main guard"),
        (None, "defined in a notebook"),
    ],
)
def test_a_class_that_importing_would_not_give_is_named(project, exp, source, reason):
    command = [project.write("train.py", source)] if source else ["-c", NET + SAVE]
    assert reason in project.run(*command).stderr
    assert stored(exp) == ["requirements.txt"]
    assert "without " in repr(recordable.inspect(exp))


def test_a_scripts_class_loads_in_a_later_version_of_that_script_and_in_spawned_workers(project):
    project.run(project.write("train.py", NET + GUARD + SAVE))
    later = NET.replace("1", "2") + GUARD + "import json, multiprocessing, operator, recordable\n    "
    later += "net = recordable.load('exp', allow_code=True)\n    "
    later += "with multiprocessing.get_context('spawn').Pool(1) as pool:\n        "
    later += "print(json.dumps([net.f(), Net().f(), pool.apply(operator.methodcaller('f'), [net])]))"
    result = project.run(project.write("train.py", later))
    assert json.loads(result.stdout) == [1, 2, 1] and not result.stderr


def test_classes_that_save_themselves_or_are_registered_come_from_the_stored_code(project, exp):
    source = """
        import recordable

        class Unit:
            def version(self): return 1

        recordable.register(Unit, lambda unit: 0, lambda data, version: Unit())

        class Inner(Unit): pass

        class Outer(recordable.Recordable, Unit):
            def save(self, folder): recordable.save(Inner(), folder / "inner")
            @classmethod
            def load(cls, folder): return [cls(), recordable.load(folder / "inner")]
    """
    project.write("PKG.py", source)
    recordable.save(project.module().Outer(), exp, code=True)
    recordable.save(project.module().Unit(), exp / "unit", code=True)
    project.write("PKG.py", source.replace("return 1", "return 2"))
    project.restart()
    mine = project.module().Unit()
    loaded = [recordable.load(exp / "unit", allow_code=True), *recordable.load(exp, allow_code=True)]
    assert [each.version() for each in loaded] == [1, 1, 1]
    assert recordable.loads(recordable.dumps(mine)).version() == 2


def test_an_entry_named_like_the_codes_folder_keeps_its_own(project, exp):
    with recordable.options(code=True):
        recordable.save_recordable_mapping(exp, {"recordable.code": tagger(project)})
    assert stored(exp) == [f"{project.name}.py", "requirements.txt"]
    assert list(recordable.runtime_load_recordable_mapping(exp)) == ["recordable.code"]
