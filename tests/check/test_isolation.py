"""A check writes to no real place, and leaves neither a process nor a file."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import recordable
from recordable.check.hooks import SCRATCH_VARIABLE, SOCKET_VARIABLE
from stores import locate
from tests import processes
from tests.cli.commands import cli, contents, make_run
from tests.servers import Place

JOB = Path(__file__).with_name("job.py")

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")


@pytest.mark.slow
def test_real_checkpoints_are_read_but_never_written(check):
    teacher = recordable.Run(check.folder / "teacher", metric="loss", mode="min")
    for step in (1, 2):
        teacher.save(step, {"weight": torch.tensor(step)}, metrics={"loss": step})
    recordable.Run(check.folder / "run").save(9, {"weight": torch.ones(1), "last": ""})
    for name in ("best", "run/vocabulary", "parts/real", "old.ckpt"):
        recordable.save({"weight": torch.tensor(-1)}, check.folder / name)
    command = check.script("""
        from recordable.cli import build_app
        from recordable.integrations._lightning.plugin import Plugin

        teacher = recordable.Run("teacher")
        assert teacher.load("best") == recordable.load(teacher.path(1)) == {"weight": 1}
        assert recordable.load("teacher") == {"weight": 2}

        state, run = {"weight": torch.zeros(1), "last": ""}, recordable.Run("run", keep_last=1)
        start = run.resume(state)
        assert recordable.load("best", at="weight") == (start or -1)
        assert recordable.load("run/vocabulary") == {"weight": -1}
        for step in range(start + 1, 10):
            state["weight"] += 1
            recordable.save({"weight": state["weight"]}, "best")
            recordable.DictRecordable({"step": step}).save("parts/new")
            for words in "export best best.safetensors --replace", "copy best copy --replace":
                assert not build_app()(words.split(), standalone_mode=False)
            build_app()(["prune", "teacher", "--keep-last", "1"], standalone_mode=False)
            Plugin().remove_checkpoint("old.ckpt")

            recordable.verify("copy")
            assert recordable.load("best") == recordable.load("copy") == {"weight": step}
            assert recordable.runtime_load_recordable_mapping("parts") == {
                "new": {"step": step}, "real": {"weight": -1}
            }
            state["last"] = run.path(step)
            run.save(step, state)
            assert run.load()["weight"] == recordable.load("run")["weight"] == step
    """)
    before = contents(locate(check.folder)), sorted(check.folder.rglob("*"))
    assert check.report(*command, code=0)["notes"] == []
    assert (contents(locate(check.folder)), sorted(check.folder.rglob("*"))) == before


@pytest.mark.slow
def test_a_run_in_a_bucket_stays_as_it_is(check, gcs_place):
    make_run(gcs_place, [1.0])
    before = contents(gcs_place.location.parent)
    report = check.report(
        sys.executable, JOB, gcs_place.url, code=0, STORAGE_OPTIONS=json.dumps(gcs_place.options)
    )
    assert report["runs"][0]["run"] == gcs_place.url
    assert contents(gcs_place.location.parent) == before


@linux
@pytest.mark.slow
@pytest.mark.parametrize(("words", "causes"), [(["background"], []), (["rank-0"], ["ranks"])])
def test_a_torchrun_job_is_exact_unless_it_loses_what_a_rank_has_alone(check, words, causes):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launcher.split(), *rendezvous.split(), JOB, "run", *words]
    report = check.report(*command, code=len(causes), GLOO_SOCKET_IFNAME="lo")
    assert [cause["kind"] for cause in report["causes"]] == causes
    assert not list(check.folder.iterdir())


SPRAWLING = """
import multiprocessing, os, signal, subprocess, sys, tempfile

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
tempfile.mkdtemp()
lock = multiprocessing.get_context("spawn").Lock()
child = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
orphan = subprocess.check_output("sleep 600 >&2 & echo $!", shell=True, start_new_session=True, text=True)
print("started", os.getpid(), child.pid, orphan.strip(), lock._semlock.name)
child.wait()
"""


@linux
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_a_signal_ends_every_process_of_the_command(check, number):
    (check.folder / "sprawl.py").write_text(SPRAWLING)
    process = check.start("--", "sh", "-c", f"{sys.executable} sprawl.py; touch went-on")
    _, *started, semaphore = next(line for line in process.stderr if line.startswith("started")).split()
    os.killpg(process.pid, number)  # As a terminal does, to the whole group.
    result = check.finish(process)
    assert not any(Path("/proc", each).exists() for each in started)
    assert not Path("/dev/shm", f"sem.{semaphore[1:]}").exists()
    assert not (check.folder / "went-on").exists()
    assert (result.out, "Traceback" in result.err) == ("", False)
    if number != signal.SIGKILL:
        assert (result.code, list(check.temporary.iterdir())) == (128 + number, [])


def test_a_command_that_does_not_exist_is_one_message():
    result = cli("check", "--", "no-such-program", code=2)
    assert result.err.startswith("Error: There is no program no-such-program.")


def test_a_process_that_cannot_reach_the_check_writes_nothing(tmp_path):
    variables = {SCRATCH_VARIABLE: str(tmp_path / "scratch"), SOCKET_VARIABLE: str(tmp_path / "gone")}
    code = "import recordable; recordable.save(1, 'exp')"
    assert "cannot reach" in processes.run("-c", code, cwd=tmp_path, check=False, **variables).stderr
    assert not list(tmp_path.iterdir())


def test_a_script_that_is_not_checked_imports_only_the_hooks(tmp_path):
    code = """
        import sys, recordable
        run = recordable.Run("run")
        run.save(run.resume({}) + 1, {})
        print(*sorted(name for name in sys.modules if name.startswith("recordable.check.")))
    """
    assert processes.run_code(code, cwd=tmp_path).split() == ["recordable.check.hooks"]


@pytest.mark.slow
def test_a_mirror_is_never_written_and_saves_by_the_clock_follow_a_count(check):
    with recordable.Run(check.folder / "gone", mirror=check.folder / "teacher") as teacher:
        teacher.save(3, {"weight": torch.ones(1)})
    make_run(Place(str(check.folder / "far")), [1.0])
    command = check.script("""
        state = {"weight": torch.zeros(1)}
        rate = recordable.Run("empty", mirror="teacher").load()["weight"]
        with recordable.Run("run", mirror="far", interval=3600, keep_last=1) as run:
            for step in range(run.resume(state), 20):
                state["weight"] += rate * torch.rand(1)
                if run.due:
                    run.save(step + 1, state)
                    assert recordable.inspect("far").step == step + 1
    """)
    before = contents(locate(check.folder))
    assert check.report(*command, code=0)["outcome"] == "exact"
    assert contents(locate(check.folder)) == before
