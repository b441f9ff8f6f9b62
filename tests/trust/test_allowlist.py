"""The default allowlist is narrow."""

import pytest

from recordable import RebuildError, UntrustedError, load
from tests.trust.projects import naming

REFUSED = """
    builtins.eval builtins.exec builtins.open builtins.getattr builtins.type builtins.__import__
    builtins.str.format builtins.object.__subclasses__ _operator.attrgetter _operator.methodcaller _operator.call
    os.system pickle.loads functools.reduce types.FunctionType argparse.FileType collections.namedtuple
    numpy.ndarray numpy.load numpy.fromfile numpy.memmap numpy.ndarray.tofile numpy.ndarray.dump
    numpy.lib.npyio.DataSource numpy.rec.recarray numpy.ma.mrecords.MaskedRecords
    torch.load torch.save torch.from_file torch.compile torch.hub.load torch.jit.load torch.fx.GraphModule
    torch.serialization.load torch.storage.UntypedStorage torch.Tensor.share_memory_ torch.Tensor.apply_
    torch.nn.modules.module.Module.compile torch.nn.modules.module.Module.get_submodule
    torch.nn.modules.container.ParameterDict.get torch.nn.modules.module.torch.load
    torch.nn.functional.handle_torch_function torch.nn.functional.importlib.import_module
    torch.optim.optimizer.Optimizer.profile_hook_step torch.utils.cpp_extension.load
    recordable.load recordable.runtime_import recordable.Run recordable.DictRecordable.load
    recordable.protocol.configs._Origin stores.locate
"""
ALLOWED = """
    builtins.len collections.OrderedDict math.sqrt numpy.tanh torch.relu torch.nn.functional.relu
    torch.nn.modules.linear.Linear torch.optim.adamw.AdamW recordable.RecordableMapping
"""


@pytest.mark.parametrize("name", REFUSED.split())
def test_nothing_that_reaches_files_code_or_attributes_is_allowlisted(exp, name):
    with pytest.raises(UntrustedError):
        load(naming(name, exp))


@pytest.mark.parametrize("name", ALLOWED.split())
def test_layers_optimizers_and_maths_load_without_trust(exp, name):
    assert load(naming(name, exp))["named"].__name__ == name.rpartition(".")[2]


@pytest.mark.parametrize("name", ["", "os", ".os.system", "os..system", "../x.Y", "a.b c", "a.b\\n"])
def test_what_is_no_dotted_name_is_refused(exp, name):
    with pytest.raises(RebuildError, match="not the name of a class"):
        load(naming(name, exp))
