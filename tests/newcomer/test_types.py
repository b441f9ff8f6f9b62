"""The documented calls pass mypy and pyright as a user's code, and wrong ones do not."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import ROOT, environment
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

PYRIGHT = Path(sys.prefix, "pyright", "node_modules", ".bin", "pyright")
CHECKERS = {
    "mypy": [sys.executable, "-m", "mypy", "--ignore-missing-imports", "--check-untyped-defs", "."],
    "pyright": [PYRIGHT, "--pythonpath", sys.executable, "."],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_a_checker_refuses_just_the_wrong_calls(checker, tmp_path):
    if checker == "pyright" and not PYRIGHT.exists():
        pytest.skip("`make test` installs pyright if it finds npm")
    usage = Path(shutil.copy(Path(__file__).with_name("typed_usage.py"), tmp_path))
    for page in (ROOT / "README.md", ROOT / "docs" / "tutorial.md"):
        for number, code in enumerate(blocks(page, "python")):
            (tmp_path / f"{page.stem.lower()}{number}.py").write_text(code)

    result = subprocess.run(
        CHECKERS[checker], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )

    refused = set(re.findall(r"(\w+\.py):(\d+):(?:\d+ -)? error", result.stdout))
    lines = enumerate(usage.read_text().splitlines(), 1)
    wrong = {(usage.name, str(number)) for number, line in lines if line.endswith("# wrong")}
    assert refused == wrong, result.stdout + result.stderr
