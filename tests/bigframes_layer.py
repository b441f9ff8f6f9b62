"""bigframes cannot share the tests' environment, so `make test` installs it in one inside that."""

import os
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.processes import ROOT, run

PACKAGES = Path(sysconfig.get_path("purelib", vars={"base": Path(sys.prefix, "bigframes")}))


def run_with_bigframes(*arguments, **keywords):
    if not ((PACKAGES / "bigframes").is_dir() or find_spec("bigframes")):
        pytest.skip("bigframes is not installed")
    return run(*arguments, PYTHONPATH=os.pathsep.join(map(str, (ROOT, PACKAGES))), **keywords)
