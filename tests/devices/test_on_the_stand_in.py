"""Run the tests in `cuda/` on the stand-in. It would change every other test, so each file gets a process."""

from pathlib import Path

import pytest

from tests.devices import stand_in
from tests.devices.stand_in.build import COMPILER, build
from tests.processes import ROOT, run

FILES = sorted(Path(__file__).with_name("cuda").glob("test_*.py"))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not COMPILER:
        pytest.skip("the stand-in needs Linux and a C++ compiler")
    return build(tmp_path_factory.mktemp("stand_in"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_device_tests_pass(file, library, tmp_path):
    variables = {stand_in.VARIABLE: str(library), "CUDA_VISIBLE_DEVICES": ""}
    result = run("-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}", file, cwd=ROOT, **variables)
    assert " passed" in result.stdout
