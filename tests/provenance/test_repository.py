import json
import platform
import shutil
import subprocess

import pytest

import recordable
from tests.cli.commands import cli

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git to make a repository")

SCRIPT = """
    import json, recordable
    recordable.save({"step": 1}, "exp")
    print(json.dumps(recordable.inspect("exp").provenance))
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


@pytest.fixture
def commit(project):
    project.write("jobs/train.py", SCRIPT)
    project.write("notes.txt", "one")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(project.folder, *command)
    return git(project.folder, "rev-parse", "HEAD")


def provenance(project, script="project/jobs/train.py", *arguments, **variables):
    return json.loads(project.run(script, *arguments, **variables).stdout)


def test_a_save_names_the_commit_of_its_script_wherever_it_is_run_from(project, commit, exp):
    project.write("untracked.log")
    python = platform.python_version()
    assert provenance(project) == {"commit": commit, "dirty": False, "script": "train.py", "python": python}
    project.write("notes.txt", "two")
    assert provenance(project)["dirty"] is True
    assert f"train.py, commit {commit[:12]} with uncommitted changes" in cli("show", exp).out
    assert cli("show", exp, "--json").json["provenance"]["commit"] == commit


def test_the_commit_is_found_without_git(project, commit):
    def found(*script):
        return [provenance(project, *script, PATH="")[name] for name in ("commit", "dirty")]

    assert found() == [commit, None]
    git(project.folder, "worktree", "add", "-q", "-b", "other", "../tree")
    git(project.folder, "pack-refs", "--all")
    assert found() == found("tree/jobs/train.py") == [commit, None]
    git(project.folder, "checkout", "-q", "--detach")
    assert found() == [commit, None]


def test_a_script_outside_a_repository_or_before_its_first_commit_has_none(project):
    project.write("jobs/train.py", SCRIPT)
    assert provenance(project)["commit"] is None
    git(project.folder, "init", "-q")
    assert provenance(project)["commit"] is provenance(project, PATH="")["commit"] is None


def test_a_run_names_the_commit_that_it_started_from(project, commit):
    project.write(
        "jobs/long.py",
        """
        import json, subprocess, recordable
        run = recordable.Run("run")
        git = "git -C project -c user.name=test -c user.email=test@example.com"
        subprocess.check_call(f"{git} commit -qm Later --allow-empty".split())
        run.save(1, {})
        print(json.dumps(recordable.inspect("run").provenance))
        """,
    )
    assert provenance(project, "project/jobs/long.py")["commit"] == commit


def test_no_argument_variable_or_path_is_stored(project, commit, exp):
    provenance(project, "project/jobs/train.py", "--token=hunter2", API_KEY="hunter3")
    stored = b"".join(file.read_bytes() for file in exp.rglob("*.json"))
    assert b"hunter" not in stored and bytes(project.folder) not in stored


def test_copy_keeps_it_and_diff_ignores_it(project, commit, exp, tmp_path):
    saved = provenance(project)
    recordable.save({"step": 1}, tmp_path / "here")
    cli("copy", exp, tmp_path / "copy")
    cli("diff", exp, tmp_path / "here")
    assert (
        recordable.inspect(tmp_path / "copy").provenance
        == saved
        != recordable.inspect(tmp_path / "here").provenance
    )
