"""The package installs, and the programs that release 1.0 came with run against it unchanged."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import recordable
from tests.processes import ROOT, run
from tests.test_docs import blocks

FIRST_RELEASE = Path(__file__).with_name("first_release")
"""Copies from commit d06ca42. Never edit them."""


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == recordable.__version__


@pytest.mark.slow
def test_the_readme_example_of_the_first_release_runs_twice_without_a_warning(tmp_path):
    for _ in range(2):
        run("-W", "error::UserWarning", FIRST_RELEASE / "readme_example.py", cwd=tmp_path)
    assert recordable.Run(tmp_path / "runs" / "exp").steps()[-3:] == [60, 80, 100]
    assert recordable.load(tmp_path / "exp", at="config") == {"batch_size": 32}


@pytest.mark.slow
def test_the_demo_of_the_first_release_resumes_bit_for_bit(tmp_path):
    shorter = "training { steps = 40, save_every = 10, batch_size = 4 }"
    (config := tmp_path / "short.conf").write_text(
        f"{(FIRST_RELEASE / 'configs' / 'demo.conf').read_text()}\n{shorter}"
    )
    result = run(FIRST_RELEASE / "examples" / "demo" / "demo.py", tmp_path / "runs", "--config", config)
    assert re.search(r"killed\n.*\n *starting at step [1-4]0", result.stdout)
    assert "bit-identical" in result.stdout and "UserWarning" not in result.stderr


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for package in ("recordable", "stores"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, folder)
    return folder


def pip(command, *arguments):
    run("-m", "pip", command, "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", *arguments)


def as_wheel(source):
    pip("wheel", "--wheel-dir", source.parent, source)
    return source.parent / f"recordable-{recordable.__version__}-py3-none-any.whl"


def as_git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ("init", "add .", "commit --message release"):
        subprocess.run([*git, *command.split()], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_installed_copy_runs_the_readme_example(packaged, source, tmp_path):
    pip("install", "--target", site := tmp_path / "site", packaged(source))
    shutil.rmtree(source)
    (example,) = blocks(ROOT / "README.md", "python")
    (tmp_path / "example.py").write_text(f"{example}\nprint(recordable.__file__)")

    def output(*arguments):
        variables = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=variables, text=True)

    assert Path(output("example.py").strip()).is_relative_to(site)
    assert recordable.__version__ in output(site / "bin" / "recordable", "--version")
    assert recordable.inspect(tmp_path / "runs" / "exp").packages["recordable"] == recordable.__version__
    assert (site / "recordable" / "py.typed").exists()
