"""The tutorial's scripts do what its text says."""

import sys

import pytest

import recordable
from tests.processes import ROOT, run
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "tutorial.md"


def check(script, folder):
    (folder / "train.py").write_text(script)
    return run("-m", "recordable", "check", "--", sys.executable, "train.py", cwd=folder, check=False)


def test_the_script_resumes_and_another_program_uses_its_result(tmp_path):
    _, train, use = blocks(PAGE, "python")
    starts = [run("-W", "error::UserWarning", "-c", train, cwd=tmp_path).stdout for _ in range(2)]
    assert [each.splitlines()[0] for each in starts] == ["starting at step 0", "starting at step 100"]
    assert recordable.Run(tmp_path / "runs" / "first").steps()[-1] == 100
    run("-W", "error::UserWarning", "-c", use, cwd=tmp_path)
    assert (tmp_path / "final.safetensors").is_file()


@pytest.mark.parametrize("is_complete", [True, False])
def test_check_gives_the_verdicts_that_are_shown(is_complete, tmp_path):
    train = blocks(PAGE, "python")[1]
    result = check(train if is_complete else train.replace('"scheduler": scheduler, ', ""), tmp_path)
    assert result.returncode == (0 if is_complete else 1)
    assert result.stdout.strip().splitlines()[0] in PAGE.read_text()
    assert ("The scheduler `scheduler`" in result.stdout) is not is_complete


def test_check_notices_a_loop_that_counts_its_epochs_from_0_again(tmp_path):
    result = check(blocks(PAGE, "python")[1].replace("range(loader.epoch, 5)", "range(5)"), tmp_path)
    assert result.returncode == 0 and "`epoch` was 2 at that step, but 1 after" in result.stdout
