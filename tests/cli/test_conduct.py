"""What holds for every command: exit codes, imports, hostile text, and the terminal."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

import recordable
from recordable.cli import build_app
from tests import processes
from tests.cli.commands import SavesItself, cli, experiment, make_run, open_run

HOSTILE = "[bold red]x[/] \x1b[2J\x1b]0;title\x07\x9b\r\u202e:smile: {0}"
ESCAPED = r"[bold red]x[/] \x1b[2J\x1b]0;title\x07\x9b\r\u202e:smile: {0}"


def on_a_terminal(*arguments):
    """What a terminal of 80 columns is sent, on both streams."""
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    variables = processes.environment(TERM="xterm")
    for name in ("COLUMNS", "NO_COLOR"):
        variables.pop(name, None)
    command, output = [sys.executable, "-m", "recordable", *map(str, arguments)], b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables):
        os.close(theirs)
        try:
            while data := os.read(ours, 1 << 16):
                output += data
        except OSError:  # How Linux says that the other end has closed.
            pass
    os.close(ours)
    return output.decode().replace("\r\n", "\n")


def without_colour(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


@pytest.mark.parametrize("command", ["ls", "show", "verify", "prune", "diff", "copy", "convert", "export"])
def test_a_missing_path_is_one_line_on_standard_error(place, tmp_path, command):
    second = [tmp_path / "other"] if command in ("diff", "copy", "convert", "export") else []
    result = cli(command, place, *second, "--json", code=2)
    assert not result.out
    assert result.err.startswith("Error: ")
    assert place.url in result.err
    assert result.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["show"],
        ["frobnicate"],
        ["show", ""],
        ["show", "nothing://x"],
        ["show", "x", "--storage-options", "secret"],
    ],
)
def test_wrong_use_exits_with_2(arguments):
    result = cli(*arguments, code=2)
    assert result.err
    assert "secret" not in result.err


def test_five_commands_import_neither_torch_nor_a_stored_class(local_place, tmp_path):
    with open_run(local_place) as run:
        for step in (1, 2):
            run.save(step, experiment() | {"own": SavesItself()})
    code = """
        import contextlib, io, sys
        import recordable
        from recordable.cli import build_app

        app = build_app()
        run, copy = sys.argv[1:]
        with contextlib.redirect_stdout(io.StringIO()):
            for words in ["ls", run], ["show", run, "--tensors"], ["verify", run], ["copy", run, copy]:
                assert not app(words, standalone_mode=False)
            assert not app(["prune", copy, "--keep-last", "1"], standalone_mode=False)
        recordable.verify(run), str(recordable.inspect(run))
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    imported = processes.run_code(code, local_place.url, tmp_path / "copy").split()
    assert "typer" in imported
    assert {"torch", "tests", "numpy", "pyhocon", "fsspec", "loguru", "rich"}.isdisjoint(imported)
    assert recordable.Run(tmp_path / "copy").steps() == [2]


@pytest.fixture
def hostile(tmp_path):
    with recordable.Run(tmp_path / "run") as run, recordable.options(metadata={HOSTILE: HOSTILE}):
        for step in (1, 2):
            run.save(step, {HOSTILE: {"\n" + HOSTILE: torch.ones(1) * step}}, metrics={"[red]\x1b[2J": step})
    return run


def test_stored_text_prints_as_text(hostile, tmp_path):
    first, second = hostile.path(1), hostile.path(2)
    outputs = [
        cli("show", first, "--tensors").out,
        cli("diff", first, second, code=1).out,
        cli("export", first, tmp_path / "out", "--at", HOSTILE.replace("/", ""), code=2).err,
        str(recordable.inspect(first)),
    ]
    for output in outputs:
        assert ESCAPED in output
        assert output.replace("\n", "").isprintable()
    assert r"[red]\x1b[2J" in cli("ls", tmp_path / "run").out
    as_json = cli("show", first, "--json").out
    assert as_json.isascii()
    assert json.loads(as_json)["metadata"] == {HOSTILE: HOSTILE}


def test_a_terminal_is_sent_no_stored_escape_code(hostile):
    output = on_a_terminal("show", hostile.path(1), "--tensors")
    assert output != without_colour(output)
    assert ESCAPED in without_colour(output)
    assert without_colour(output).replace("\n", "").isprintable()


def test_ls_and_show_fit_80_columns(tmp_path):
    metrics = {f"validation_metric_{index}": 1 / 3 for index in range(6)}
    with recordable.Run(tmp_path, metric="validation_metric_5", mode="min") as run:
        for step in (1, 2):
            run.save(step, experiment() | {"text": "漢字" * 100}, metrics=metrics)
    listed, shown = (without_colour(on_a_terminal(command, tmp_path)) for command in ("ls", "show"))
    assert listed.splitlines()[0].split()[3] == "validation_metric_5"
    assert "No room for" in listed
    assert max(len(line) + len(re.findall("[漢字]", line)) for line in (listed + shown).splitlines()) <= 80


def test_messages_wrap_at_words_on_a_terminal(local_place, tmp_path_factory):
    make_run(local_place, range(30))
    folder = tmp_path_factory.mktemp("a") / ("long-name" * 10)
    for words in (["prune", local_place.url, "--keep-last", "1", "--dry-run"], ["ls", folder]):
        piped, shown = cli(*words, code=None), without_colour(on_a_terminal(*words))
        assert shown.split() == (piped.out + piped.err).split()
        assert all(len(line) <= 80 or str(folder) in line for line in shown.splitlines())
        assert shown.count("\n") > (piped.out + piped.err).count("\n")


def test_help_fits_80_columns_whole_and_gives_no_flag_a_type():
    for command in [[], *([each.callback.__name__] for each in build_app().registered_commands)]:
        text = cli(*command, "--help").out
        assert max(map(len, text.splitlines())) <= 80
        assert not re.search(r"bool|[a-z]\.\.\.$", text, re.MULTILINE)


def test_version_is_printed_without_importing_torch():
    result = processes.run("-X", "importtime", "-m", "recordable", "--version")
    assert result.stdout == f"recordable {recordable.__version__}\n"
    assert "typer" in result.stderr and not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_progress_is_shown_on_a_terminal_only(tmp_path):
    recordable.save(torch.zeros(70 << 20), tmp_path)
    assert "Checking" in on_a_terminal("verify", tmp_path)
    piped = processes.run("-m", "recordable", "verify", tmp_path)
    assert (piped.stdout.count("\n"), piped.stderr) == (1, "")


def test_a_narrow_encoding_is_no_error(local_place):
    make_run(local_place, [1, 2])
    result = processes.run("-m", "recordable", "ls", local_place.url, PYTHONIOENCODING="ascii")
    assert "latest" in result.stdout
