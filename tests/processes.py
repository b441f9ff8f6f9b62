"""Run code in a new Python process, as someone who was sent a checkpoint would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**extra):
    """The tests' own modules are importable there, as a user's code would be."""
    return {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **extra}


def run(*arguments, cwd=None, timeout=600, check=True, **variables):
    """Run `python *arguments`. Unless `check` is off, it has to succeed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, f"{result.stdout}\n{result.stderr}"
    return result


def run_code(code, *arguments, **keywords):
    """Run source text, with the arguments in `sys.argv[1:]`, and return what it printed."""
    return run("-c", textwrap.dedent(code), *arguments, **keywords).stdout
