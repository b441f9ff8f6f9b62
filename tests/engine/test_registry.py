import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import recordable
from recordable import plugins
from recordable.engine import registry
from recordable.engine.codec import Codec
from tests.processes import run, run_code

LIBRARIES = sorted(plugins._LANDMARKS)


def test_a_taken_tag_is_refused_and_its_codec_stays():
    class Impostor(Codec):
        tag, types = "torch.tensor", (torch.Tensor,)

    before = registry.codec_for(torch.Tensor)
    with pytest.raises(ValueError, match=r"'torch\.tensor' is taken by TensorCodec"):
        registry.add(Impostor())
    assert registry.codec_for(torch.Tensor) is registry.codec_named("torch.tensor") is before


def resume(model, folder):
    with recordable.Run(folder / "run", background=True) as run:
        run.save(1, {"model": model})
        run.resume({"model": model})
    return run


USES = {
    "dumps": lambda model, folder: recordable.dumps(model),
    "save": lambda model, folder: recordable.save(model, folder),
    "restore": recordable.restore,
    "resume": resume,
}


@pytest.mark.parametrize("use", USES)
def test_a_parametrized_model_can_be_freed_afterwards(use, tmp_path):
    """Its class is made for it alone, and refers to it."""
    recordable.save(weight_norm(nn.Linear(4, 4)), tmp_path)
    model = weight_norm(nn.Linear(4, 4))
    references = [weakref.ref(each) for each in (model, type(model), *model.parameters())]
    result = USES[use](model, tmp_path)
    del model
    gc.collect()
    assert [each() for each in references] == [None] * 5, result


def test_a_loaded_model_can_be_freed():
    model = recordable.loads(recordable.dumps(weight_norm(nn.Linear(4, 4))))
    recordable.dumps(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
def test_a_module_of_the_user_that_is_named_like_a_library_is_the_users(file, tmp_path):
    for name in LIBRARIES:
        (path := tmp_path / file.format(name)).parent.mkdir(exist_ok=True)
        path.write_text("class Mine:\n    def __init__(self, size):\n        self.size = size\n")
    (tmp_path / "write.py").write_text(
        f"import recordable\nrecordable.save([__import__(name).Mine(3) for name in {LIBRARIES}], 'exp')"
    )
    (tmp_path / "read.py").write_text(
        "import recordable\nprint([(type(each).__module__, each.size) for each in recordable.load('exp')])"
    )
    run("write.py", cwd=tmp_path)
    assert run("read.py", cwd=tmp_path).stdout.strip() == str([(name, 3) for name in LIBRARIES])


def test_every_plugin_has_a_landmark_which_the_real_library_has():
    assert plugins._modules().keys() - plugins._CORE.keys() == {*LIBRARIES} - {"torchdata"}
    code = f"from recordable.plugins import is_namesake; print(*filter(is_namesake, {LIBRARIES}))"
    assert run_code(code).split() == []


@pytest.mark.parametrize("plugin", ["python", "numpy", "torch"])
def test_a_plugin_brings_all_of_its_codecs_whatever_else_is_imported(plugin):
    code = """
        import importlib, pkgutil, sys
        from recordable.engine.registry import readers
        package = importlib.import_module(f"recordable.codecs.{sys.argv[1]}")
        before = {*readers()}
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
        print(*sorted(tag for tag in readers().keys() - before if tag.startswith(sys.argv[1]) or "." not in tag))
    """
    assert run_code(code, plugin).split() == []
