import contextlib
import os
import subprocess
import sys

import pytest
from loguru import logger

import recordable
from tests.processes import environment, run_code

BIG_SAVE = """
import sys, numpy, recordable.progress
recordable.progress.SMALLEST_SHOWN = 1 << 20
with recordable.options(progress=sys.argv[2] == "on"):
    recordable.save(numpy.zeros(1 << 20), sys.argv[1])
    recordable.load(sys.argv[1])
"""


def on_a_terminal(*arguments):
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stderr=theirs, env=environment(TERM="xterm")
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert process.wait() == 0
    return shown.decode()


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_bar_shows_on_a_terminal_only_and_can_be_switched_off(tmp_path):
    shown = on_a_terminal("-c", BIG_SAVE, tmp_path, "on")
    assert "Saving" in shown
    assert "Loading" in shown
    assert on_a_terminal("-c", BIG_SAVE, tmp_path, "off") == ""
    piped = subprocess.run([sys.executable, "-c", BIG_SAVE, tmp_path, "on"], capture_output=True, check=True)
    assert piped.stdout + piped.stderr == b""


def test_each_save_logs_one_line_once_logging_is_enabled(tmp_path):
    lines = []
    sink = logger.add(lines.append, format="{message}")
    try:
        recordable.save([1], tmp_path)
        assert lines == []
        logger.enable("recordable")
        recordable.save([2], tmp_path)
    finally:
        logger.disable("recordable")
        logger.remove(sink)
    (line,) = lines
    assert line.startswith(f"Saved {tmp_path}: ")
    assert " B in " in line


@pytest.mark.parametrize(
    ("start", "lines"),
    [
        ("import recordable; from loguru import logger", 0),
        ("import recordable; from loguru import logger; logger.enable('recordable')", 1),
        ("from loguru import logger; logger.enable('recordable'); import recordable", 1),
    ],
)
def test_only_enabling_turns_the_log_on_in_whatever_order_the_imports_come(tmp_path, start, lines):
    code = f"{start}; logger.add(print); recordable.save([1], {str(tmp_path)!r})"
    assert run_code(code).count("Saved") == lines


def test_importing_the_package_and_saving_plain_data_import_no_heavy_library(tmp_path):
    code = """
        import sys, recordable
        recordable.save({"a": (1, 2)}, sys.argv[1])
        assert recordable.load(sys.argv[1]) == {"a": (1, 2)}
        print(*{"torch", "numpy", "fsspec", "pyhocon", "loguru"} & sys.modules.keys())
    """
    assert run_code(code, tmp_path).strip() == ""
