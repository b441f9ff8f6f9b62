import json
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.cli.commands import Result
from tests.processes import environment

PRELUDE = "import os, sys, torch, recordable\n"


class Checker:
    """Runs `recordable check` as a user would, in a folder of its own."""

    def __init__(self, folder, temporary):
        self.folder, self.temporary = folder, temporary

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [sys.executable, "-m", "recordable", "check", *map(str, arguments)],
            cwd=self.folder,
            env=environment(TMPDIR=str(self.temporary), **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's `pytest &` ignores Ctrl-C, and the check would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def finish(self, process):
        """The pipes close only once every process that inherited them has ended."""
        try:
            out, err = process.communicate(timeout=150)
        finally:
            process.terminate()
        return Result(process.returncode, out, err)

    def run(self, *arguments, code, **variables):
        result = self.finish(self.start(*arguments, **variables))
        assert result.code == code, f"{result.out}\n{result.err}"
        assert not list(self.temporary.iterdir())
        return result

    def report(self, *command, code, **variables):
        return json.loads(self.run("--json", "--", *command, code=code, **variables).out)

    def script(self, source):
        """Return the command that runs it."""
        (self.folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
        return [sys.executable, "train.py"]


@pytest.fixture
def check(tmp_path):
    with tempfile.TemporaryDirectory() as temporary:
        yield Checker(tmp_path, Path(temporary))
