"""Behind right checksums, a malformed file is still one of our errors."""

import json
import sys

import pytest

from tests import processes
from tests.checkpoint.states import THOROUGH


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit is Linux's")
@pytest.mark.slow
def test_forged_files_raise_only_our_errors_quickly_and_in_bounded_memory():
    result = processes.run("-m", "tests.checkpoint.fuzzer", 20_000 if THOROUGH else 1500, 0, check=False)
    assert result.returncode == 0, result.stderr[-5000:]
    print(tally := json.loads(result.stdout))
    assert tally["escaped"] == {}
    assert tally["accepted"] and tally["refused"]
