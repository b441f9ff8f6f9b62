"""Every codec goes through load, restore, show and diff, on what this release writes.

The values are those of the golden cases, which `test_golden.py` requires to cover every tag.
"""

import pytest

from tests.format import conformance, goldens
from tests.processes import run

pytestmark = pytest.mark.filterwarnings("ignore:Saved without")

CASES = [
    pytest.param(name, marks=[pytest.mark.slow] if name in goldens.IN_A_CHILD else [])
    for name in sorted(
        goldens.STORED.keys()
        - {"generators", "mirrored", "run", "noted", "trainer", "omegaconf_objects", "polars_object"}
    )
]


@pytest.mark.parametrize("name", CASES)
def test_a_codec_keeps_the_same_promises_as_every_other(name, tmp_path):
    if package := goldens.lacking(name):
        pytest.skip(f"{package} is not installed")
    if name in goldens.IN_A_CHILD:
        assert "conforms" in run("-m", conformance.__name__, name, tmp_path, KERAS_HOME=str(tmp_path)).stdout
    else:
        conformance.check(name, tmp_path)
