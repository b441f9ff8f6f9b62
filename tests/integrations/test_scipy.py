"""SciPy's functions, as a transform or a link function holds them."""

import numpy as np
import pytest

import recordable
from tests.codecs.likeness import NOTHING_TO_REPORT
from tests.processes import run_code
from tests.trust.projects import naming

special = pytest.importorskip("scipy.special")


def test_every_ufunc_loads_with_default_trust(tmp_path):
    functions = [each for each in vars(special).values() if isinstance(each, np.ufunc)] + [special.softmax]
    recordable.save({"link": special.expit, "all": functions}, tmp_path)
    assert (
        run_code("import sys, recordable; print(recordable.load(sys.argv[1])['link'](0))", tmp_path).strip()
        == "0.5"
    )
    assert recordable.load(tmp_path, plain=True)["link"] == "scipy.special.expit"
    assert recordable.restore(live := {"link": special.expit, "all": []}, tmp_path) == NOTHING_TO_REPORT
    assert live["all"] == functions


@pytest.mark.parametrize("name", ["test", "seterr", "errstate", "cython_special"])
def test_what_else_the_module_has_is_not_allowlisted(name, tmp_path):
    with pytest.raises((recordable.UntrustedError, recordable.RebuildError)):
        recordable.load(naming(f"scipy.special.{name}", tmp_path))
