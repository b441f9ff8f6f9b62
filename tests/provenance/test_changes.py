"""The warning about classes whose source has changed since the save."""

import gc
import importlib.util
import linecache
import sys
import types
import weakref

import pytest
import torch

import recordable
from recordable.provenance.digests import digests_of

pytestmark = pytest.mark.filterwarnings("error")

NETS = '''
    import dataclasses
    from torch import nn

    class Base(nn.Module):
        def scale(self, x):
            return x * 2

    class Block(Base):
        """One layer."""

        heads = 2

        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(2, 2)

        def forward(self, x, gain=1.0):
            return self.scale(self.fc(x)) / self.heads * gain

    @dataclasses.dataclass
    class Config:
        rate: float = 0.1

    def warm_up(step):
        return step / 100
'''


def state_of(nets):
    return {"model": torch.nn.Sequential(nets.Block()), "config": nets.Config(), "schedule": nets.warm_up}


def edited(project, old, new):
    assert old in NETS
    project.write("PKG.py", NETS.replace(old, new))
    project.restart()
    return project.module()


@pytest.fixture
def nets(project):
    project.write("PKG.py", NETS)
    return project.module()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("/ self.heads", "* self.heads", "Block"),
        ("gain=1.0", "gain=1", "Block"),
        ("heads = 2", "heads = 4", "Block"),
        ("x * 2", "x * 3", "Block"),
        ("= 0.1", "= 0.2", "Config"),
        ("/ 100", "/ 200", "warm_up"),
    ],
)
def test_load_and_resume_warn_once_of_an_edited_class(project, nets, exp, old, new, name):
    recordable.Run(exp).save(1, state_of(nets))
    state = state_of(edited(project, old, new))
    for call in (lambda: recordable.load(exp), lambda: recordable.Run(exp).resume(state)):
        with pytest.warns(UserWarning, match=rf"The code of {project.name}\.{name} has changed") as given:
            call()
        assert len(given) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("nn.Linear(2, 2)", "nn.Linear(  # In, then out.\n    2,\n    0x2,\n    )"),
        ('"""One layer."""', "'Another text.'"),
        ("return step / 100", "return (step/100)\n\n    def unrelated(): pass"),
        ("    import dataclasses", "\n\n    # A licence.\n    import dataclasses"),
    ],
)
def test_comments_and_formatting_are_no_change(project, nets, exp, old, new):
    recordable.Run(exp).save(1, state_of(nets))
    assert recordable.Run(exp).resume(state_of(edited(project, old, new))) == 1
    assert recordable.load(exp)["config"].rate == 0.1


def test_only_what_is_loaded_counts_and_restore_expects_other_code(project, nets, exp):
    recordable.save(state_of(nets), exp)
    state = state_of(edited(project, "/ self.heads", "* self.heads"))
    assert recordable.load(exp, at="config").rate == 0.1
    assert recordable.restore(state, exp) == recordable.RestoreReport()


def test_a_renamed_class_has_not_changed(project, nets, exp):
    recordable.save(nets.Block(), exp)
    renamed = edited(project, "class Block", "class Layer").Layer
    assert type(recordable.load(exp, aliases={f"{project.name}.Block": renamed})) is renamed


@pytest.mark.parametrize(("old", "new"), [("x * 2", "x * 3"), ("gain=1.0", "gain=2.0")])
def test_the_digest_is_that_of_the_running_code(project, nets, exp, old, new):
    """Edited before its first save, so that the source that it runs is nowhere to be read."""
    project.write("PKG.py", NETS.replace(old, new))
    recordable.save(nets.Block(), exp)
    recordable.load(exp)
    importlib.reload(nets)
    with pytest.warns(UserWarning, match="Block has changed"):
        recordable.load(exp)


def test_a_class_that_saves_itself_and_what_it_saves_are_covered(project, exp):
    source = """
        import recordable

        class Inner:
            def answer(self): return 1

        class Outer(recordable.Recordable):
            def save(self, folder): recordable.save(Inner(), folder / "inner")
            @classmethod
            def load(cls, folder): return recordable.load(folder / "inner") and cls()
    """
    project.write("PKG.py", source)
    project.module().Outer().save(exp)
    project.write("PKG.py", source.replace("return 1", "return 2"))
    project.restart()
    with pytest.warns(UserWarning, match=r"The code of \w+\.Inner has changed") as given:
        project.module().Outer.load(exp)
    assert len(given) == 1


def test_of_two_definitions_in_a_file_the_one_that_ran_counts(project, exp):
    source = """
        if {}:
            class Net:
                def f(self): return 1
        else:
            class Net:
                def f(self): return 2
    """
    project.write("PKG.py", source.format(True))
    recordable.save(project.module().Net(), exp)
    project.write("PKG.py", source.format(False))
    project.restart()
    with pytest.warns(UserWarning, match="Net has changed"):
        recordable.load(exp)


def test_a_notebooks_class_that_was_defined_anew_is_noticed(exp, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))

    def run_cell(name, text):  # As IPython does.
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), vars(notebook))

    run_cell("<cell-1>", "class Net:\n    def f(self): return 1")
    recordable.save(notebook.Net(), exp)
    run_cell("<cell-2>", "x = 1\nclass Net:  # Again.\n    def f(self): return 1")
    recordable.load(exp)
    run_cell("<cell-3>", "class Net:\n    def f(self): return 2")
    with pytest.warns(UserWarning, match="__main__.Net has changed"):
        recordable.load(exp)


@pytest.mark.parametrize(
    "body", [" + ".join("x" * 600), "600\n    f.__wrapped__ = f"], ids=["too deep to hash", "wraps itself"]
)
def test_an_odd_method_does_not_stop_a_save(project, exp, body):
    project.write("PKG.py", f"class Net:\n    def f(self, x): return {body}")
    recordable.save(project.module().Net(), exp)
    assert recordable.load(exp).f(1) == 600


def test_a_run_wakes_no_lazy_module(project, exp, monkeypatch):
    monkeypatch.syspath_prepend(project.write("site-packages/PKG_installed.py", "raise OSError").parent)
    project.write("PKG.py", "raise OSError")
    for name in (project.name, f"{project.name}_installed"):
        spec = importlib.util.find_spec(name)
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    assert recordable.Run(exp).steps() == []


def test_a_base_class_from_a_broken_install_does_not_stop_a_save(project):
    project.write("site-packages/broken-1.dist-info/top_level.txt", "library")
    folder = project.write("site-packages/library.py", "class Base: pass").parent
    source = f"""
        import sys; sys.path.append({str(folder)!r})
        import library, recordable
        class Net(library.Base): pass
        print(type(recordable.loads(recordable.dumps(Net()))).__name__)
    """
    assert project.run(project.write("train.py", source)).stdout == "Net\n"


def test_a_digest_is_the_same_in_every_python_and_every_release(project):
    source = """
        class Net(dict, metaclass=type):
            limits: tuple = (1, 2.0, "é", b"x", None, ...)

            async def f(self, a, /, *b, c=-1, **d):
                with a as (e, f):
                    return [f"{g!r:>{c}} {g}{g=}" async for g in b if g], lambda: {**d}
    """
    project.write("PKG.py", source)
    assert digests_of({"net": project.module().Net, "torch's": torch.nn.Linear}) == {
        "net": "36d7395fb5750174"
    }


def test_a_save_keeps_no_closure_alive(project):
    source = """
        def build(tensor):
            class Net:
                def f(self): return tensor
            return Net()
    """
    project.write("PKG.py", source)
    reference = weakref.ref(tensor := torch.ones(2))
    with pytest.warns(UserWarning, match="will not find"):
        recordable.dumps(project.module().build(tensor))
    del tensor
    gc.collect()
    assert reference() is None
