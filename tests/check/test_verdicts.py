"""What `recordable check` says of a script that resumes exactly, and of each way to get it wrong."""

import contextlib
import sys
from pathlib import Path

import pytest

from tests.cli.test_conduct import on_a_terminal, without_colour

pytestmark = pytest.mark.slow

JOB = [sys.executable, Path(__file__).with_name("job.py"), "run"]


def kinds(report):
    return [cause["kind"] for cause in report["causes"]]


def test_an_unseeded_script_that_stores_the_time_and_a_nan_is_exact(check):
    """It also saves at step 0 and twice at each step, in the background, and catches every exception.

    Its optimizer is no entry of the state, but comes back with the scheduler that holds it.
    """
    habits = ["clock", "eager", "background", "stubborn", "workers", "gap", "no-optimizer"]
    report = check.report(*JOB, *habits, code=0)
    assert report["runs"] == [{"run": str(check.folder / "run"), "first": 4, "second": 8}]
    assert [(each["path"], each["varies"], each["counts"]) for each in report["differences"]] == [
        (["time"], True, False),
        (["(metadata)", "time"], True, False),
        (["(metrics)", "time"], True, False),
    ]
    assert (len(report["notes"]), report["causes"], report["gaps"]) == (1, [], ["model/report"])
    assert " ".join(report) == "outcome summary runs differences causes notes needs_trust gaps pickled"
    assert not list(check.folder.iterdir())


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        ("no-scheduler", "scheduler", "`scheduler` (StepLR)"),
        ("no-loader", "loader", "`loader` (ResumableLoader)"),
        ("no-optimizer unscheduled", "optimizer", "`optimizer` (Adam)"),
        ("no-generator", "generator", "`generator` (Generator)"),
        ("accumulate", "gradients", "accumulating"),
        ("DataLoader", "loader", "ResumableLoader"),
        ("off-by-one", "step", "what `resume` returns"),
        ("random-data", "nondeterminism", "Seed"),
        ("reseed", "global generators", "before `resume`"),
    ],
)
def test_the_one_cause_is_named(check, mistake, kind, words):
    report = check.report(*JOB, *mistake.split(), code=1)
    assert (report["outcome"], kinds(report)) == ("inexact", [kind])
    assert words in report["causes"][0]["message"]
    assert any(each["counts"] for each in report["differences"])


def test_a_lost_scaler_schedule_and_average_are_not_exact_before_they_change_the_weights(check):
    command = check.script("""
        model, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
        average = torch.optim.swa_utils.AveragedModel(model)
        state, run = {"model": model, "optimizer": optimizer}, recordable.Run("run")
        for step in range(run.resume(state), 9):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1))).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            average.update_parameters(model)
            run.save(step + 1, state)
    """)
    report = check.report(*command, code=1)
    assert (report["differences"], kinds(report)) == ([], ["scaler", "scheduler", "model"])


@pytest.mark.parametrize(("last", "code", "steps"), [(9, 1, (3, 4)), (3, 0, (2, 3))])
def test_accumulating_is_found_also_if_the_first_save_follows_an_update(check, last, code, steps):
    """If the script ends with the save that has gradients pending, they are a note."""
    command = check.script(f"""
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        state = dict(model=model, optimizer=optimizer, seen=0)
        run = recordable.Run("run")
        for step in range(run.resume(state) + 1, {last} + 1):
            model(torch.ones(1)).backward()
            state["seen"] += 1
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if step > 1:
                run.save(step, state)
    """)
    report = check.report(*command, code=code)
    assert [(each["first"], each["second"]) for each in report["runs"]] == [steps]
    (remark,) = [*report["notes"], *(cause["message"] for cause in report["causes"])]
    assert remark.startswith("Gradients were pending")


def test_gradients_that_the_script_throws_away_raise_no_alarm(check):
    """A GAN's generator leaves them in the critic."""
    command = check.script("""
        maker, critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, maker)]
        state, run = {"models": [maker, critic], "optimizers": optimizers}, recordable.Run("run")
        for step in range(run.resume(state), 9):
            for optimizer, sign in zip(optimizers, (1, -1)):
                optimizer.zero_grad()
                (sign * critic(maker(torch.randn(2)))).backward()
                optimizer.step()
            run.save(step + 1, state)
    """)
    assert check.report(*command, code=0)["notes"] == []


def test_a_lost_counter_is_not_excused_by_a_clock_and_the_report_fits_80_columns(check):
    command = check.script("""
        import shutil, time
        state, seen = {"weight": torch.zeros(1), "time": 0.0, "seen": 0, "remove": shutil.rmtree}, 0
        run = recordable.Run("run")
        with recordable.options(trusted=["shutil"]):
            for step in range(run.resume(state), 9):
                state["weight"] += 1
                state |= {"time": time.time(), "seen": (seen := seen + 1)}
                run.save(step + 1, state, metadata={"seen": seen})
    """)
    with contextlib.chdir(check.folder):
        lines = without_colour(on_a_terminal("check", "--", *command)).splitlines()
    assert lines[0].startswith("The command runs up to three times")
    assert [line[:13].strip() for line in lines[lines.index("") + 1 :] if line[0] != " "] == [
        *("not exact", "differs", "likely cause", "note", "load needs")
    ]
    shown = {line[13:] for line in lines}
    assert {"~ seen  2 -> 1", "~ (metadata)/seen  2 -> 1", "trusted=['shutil.rmtree']"} <= shown
    assert max(map(len, lines)) <= 80


def test_a_generator_in_the_state_is_never_taken_for_a_clock(check):
    command = check.script("""
        import numpy as np
        state, run = {"weight": torch.zeros(1), "noise": np.random.default_rng()}, recordable.Run("run")
        start = run.resume(state)
        state["noise"] = np.random.default_rng()
        for step in range(start, 9):
            state["weight"] += 1
            run.save(step + 1, state)
    """)
    assert all(each["varies"] and each["counts"] for each in check.report(*command, code=1)["differences"])


def test_plain_values_from_a_lost_generator_are_not_taken_for_a_clock(check):
    command = check.script("""
        import random
        explore = random.Random()
        state, run = {"weight": torch.zeros(1), "values": [0.0]}, recordable.Run("run")
        for step in range(run.resume(state), 9):
            state["weight"] += 1
            state["values"][0] += explore.random()
            run.save(step + 1, state)
    """)
    assert kinds(check.report(*command, code=1)) == ["generator"]


@pytest.mark.parametrize(("name", "code"), [("train_seconds", 0), ("time_step", 1)])
def test_a_rounded_time_is_known_by_its_name(check, name, code):
    command = check.script(f"""
        state, run = dict(weight=torch.zeros(1)), recordable.Run("run")
        for since_start, step in enumerate(range(run.resume(state), 9)):
            state["weight"] += 1
            run.save(step + 1, state, metadata=dict({name}=since_start))
    """)
    assert [each["counts"] for each in check.report(*command, code=code)["differences"]] == [bool(code)]


def test_winding_a_schedule_forward_is_not_taken_for_training_from_the_start(check):
    command = check.script("""
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        state, run = {"model": model}, recordable.Run("run")
        start = run.resume(state)
        for step in range(9):
            if step >= start:
                model(torch.ones(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step >= start:
                run.save(step + 1, state)
    """)
    assert check.report(*command, code=0)["differences"] == []


def test_pending_gradients_do_not_hide_a_plain_loader(check):
    assert kinds(check.report(*JOB, "DataLoader", "accumulate", code=1)) == ["gradients", "loader"]


def test_what_is_left_out_but_made_no_difference_is_a_note(check):
    command = check.script("""
        import random
        class Logger:
            sampler = None
        logger, unused = Logger(), random.Random(0)
        logger.sampler = random.Random(0)
        state, run = {"weight": torch.zeros(1)}, recordable.Run("run")
        for step in range(run.resume(state), 9):
            state["weight"] += 1
            logger.sampler.random()
            run.save(step + 1, state)
    """)
    (note,) = check.report(*command, code=0)["notes"]
    assert "`logger.sampler` (Random) is not in the state" in note


def test_a_crash_after_the_resume_is_a_failed_resume(check):
    result = check.run("--json", "--", *JOB, "crash", code=1)
    assert (result.json["outcome"], "status 1" in result.json["summary"]) == ("failed", True)
    assert "the script's own bug" in result.err


@pytest.mark.parametrize(
    ("where", "remedy"), [("'run'", "Call `run.resume"), ("str(os.getpid())", "same folder")]
)
def test_a_repeatable_script_that_starts_afresh_does_not_pass(check, where, remedy):
    command = check.script(f"""
        torch.manual_seed(0)
        run = recordable.Run({where})
        if {where} != "run":
            run.resume({{}})
        for step in range(1, 9):
            if step not in run.steps():
                run.save(step, torch.tensor(step))
    """)
    report = check.report(*command, code=1)
    assert (report["outcome"], remedy in report["causes"][0]["message"]) == ("failed", True)


@pytest.mark.parametrize(
    ("reading", "kind"), [("run.steps() and run.load()", "resume"), ("run.resume({}, strict=False)", "step")]
)
def test_a_repeatable_script_that_reads_its_step_and_starts_afresh_does_not_pass(check, reading, kind):
    command = check.script(f"""
        run = recordable.Run("run")
        {reading}
        torch.manual_seed(0)
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        for step in range(1, 9):
            weight.backward()
            optimizer.step()
            if step not in run.steps():
                run.save(step, dict(weight=weight))
    """)
    report = check.report(*command, code=1)
    assert (report["outcome"], kinds(report)) == ("failed", [kind])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("sys.exit(3)", "failed with status 3 before its second save"),
        ("for step in (0, 1): recordable.Run('run').save(step, step)", "not counting step 0"),
        ("while True: recordable.save(torch.ones(1), 'last')", "saves without a Run"),
        (
            "run = recordable.Run('run')\nfor step in range(run.resume({}), 9): run.save(step + 1, {})",
            "The state is the same in steps 1 and 2",
        ),
        (
            "run = recordable.Run('run')\nstart = run.resume({})\n"
            "for step in range(start + 2 + bool(start), 99, 2): run.save(step, {})",
            "did not save step 4",
        ),
    ],
)
def test_a_script_that_gives_nothing_to_compare_gets_no_verdict(check, source, reason):
    report = check.report(*check.script(source), code=2)
    assert (report["outcome"], reason in report["summary"]) == ("undecided", True)
    assert [path.name for path in check.folder.iterdir()] == ["train.py"]


def test_each_of_several_runs_is_compared(check):
    command = check.script("""
        states = {name: {"weight": torch.zeros(1)} for name in ("first", "second", "rare")}
        runs = {name: recordable.Run(name, keep_last=1) for name in states}
        start, *_ = [runs[name].resume(states[name]) for name in states]
        for count, step in enumerate(range(start, 9)):
            states["first"]["weight"] += 1
            states["second"]["weight"] += count
            for name in ("first", "second"):
                runs[name].save(step + 1, states[name])
    """)
    report = check.report(*command, code=1)
    assert [Path(each["run"]).name for each in report["runs"]] == ["first", "second"]
    assert [Path(each["run"]).name for each in report["differences"]] == ["second"]
    assert "rare was not checked" in report["notes"][0]


def test_a_command_that_restarts_between_its_saves_is_not_taken_for_an_unbroken_one(check):
    python, script = check.script("""
        state, run = {"weight": torch.zeros(1)}, recordable.Run("run")
        step = run.resume(state)
        run.save(step, state)
        state["weight"] += 1
        run.save(step + 1, state)
    """)
    report = check.report("sh", "-c", f"{python} {script}; {python} {script}", code=2)
    assert "twice in one process" in report["summary"]
