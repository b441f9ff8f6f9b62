"""The keywords of `resume`, its report, and the warnings that spare a requeued job a surprise."""

import argparse
import collections
import dataclasses
import datetime
import json
import time
import warnings

import pytest
import torch
from torch import nn

import recordable
from recordable import NotFoundError, RestoreReport, Run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build(lr=0.1, length=10, max_steps=100, data="/old/disk"):
    optimizer = torch.optim.AdamW((model := nn.Linear(2, 1)).parameters(), lr=lr)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length),
        "args": argparse.Namespace(max_steps=max_steps, data=data),
        "best": float("inf"),
        "losses": [],
    }


def job(where, state, *, after_resume=lambda state: None, **keywords):
    with Run(where) as run:
        step = run.resume(state, **keywords)
        after_resume(state)
        (loss := state["model"](torch.ones(2)).square().sum()).backward()
        state["optimizer"].step()
        state["scheduler"].step()
        state["best"] = loss.item()
        state["losses"].append(loss.item())
        run.save(step + 1, state)
    return run.report


def test_an_ordinary_resume_has_nothing_to_say(tmp_path):
    assert Run(tmp_path).report == RestoreReport()
    assert [job(tmp_path, build()) for _ in range(3)] == [RestoreReport()] * 3


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"lr": 0.01}, "optimizer/param_groups/0/initial_lr"),
        ({"length": 20}, "scheduler/T_max"),
        ({"max_steps": 500}, "args/max_steps"),
        ({"data": "/new/disk"}, "args/data"),
    ],
)
def test_a_changed_setting_is_reported_for_as_long_as_it_is_overwritten(tmp_path, change, path):
    job(tmp_path, build())
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"saved values were restored: .*{path}") as caught:
            assert path in job(tmp_path, build(**change)).overwritten
        assert len(caught) == 1


@pytest.mark.parametrize("clock", [time.time, time.perf_counter, datetime.datetime.now])
def test_a_start_time_is_no_setting(tmp_path, clock):
    job(tmp_path, first := build() | {"start": clock()})
    second = build() | {"start": clock()}
    assert (job(tmp_path, second).overwritten, second["start"]) == ([], first["start"])


def test_the_warning_ends_when_the_change_is_taken_back(tmp_path):
    job(tmp_path, build())
    with pytest.warns(UserWarning, match="args/data"):
        job(tmp_path, build(data="/new/disk"))
    assert job(tmp_path, build()) == RestoreReport()


def test_a_setting_that_is_left_out_or_set_afterwards_becomes_the_saved_one(tmp_path):
    job(tmp_path, build())
    assert job(tmp_path, build(max_steps=200), exclude=["args/max_steps"]) == RestoreReport()
    with pytest.warns(UserWarning, match="args/max_steps"):
        job(
            tmp_path,
            build(max_steps=300),
            after_resume=lambda state: setattr(state["args"], "max_steps", 300),
        )
    assert job(tmp_path, build(max_steps=300)) == RestoreReport()


def test_with_no_note_configs_and_an_optimizers_defaults_are_compared(tmp_path):
    Run(tmp_path).save(1, build() | {"best": 0.5})
    with pytest.warns(UserWarning, match="saved values were restored"):
        report = job(tmp_path, build(lr=0.01, max_steps=500))
    assert report == RestoreReport(overwritten=["args/max_steps", "optimizer/param_groups/0/lr"])


class Client:
    def __init__(self, token):
        self.token, self.retries = token, 3

    def __getstate__(self):
        return {"retries": self.retries}


def test_the_note_has_only_hashes_and_only_of_what_is_stored(tmp_path):
    notes = []
    for token in ("secret", "other"):
        with Run(tmp_path / token) as run:
            run.resume(state := {"client": Client(token), "name": "plain text"})
            run.save(1, state)
        (manifest,) = (tmp_path / token).glob("step-*/manifest-*.json")
        assert "plain text" not in manifest.read_text()
        notes.append(json.loads(manifest.read_text())["run"]["settings"])
    assert notes[0] == notes[1] and len(notes[0]) == 2


def test_going_back_within_a_job_overwrites_no_setting(tmp_path):
    with Run(tmp_path, metric="loss", mode="min") as run:
        run.resume(state := build())
        for step, loss in ((1, 0.25), (2, 0.5)):
            state["optimizer"].param_groups[0]["lr"] = loss
            run.save(step, state, metrics={"loss": loss}, metadata={"tried": step})
        assert (run.path("best"), run.path("latest")) == (run.path(1), run.path(2))
        assert recordable.inspect(run.path("latest")).metadata == {"tried": 2}
        assert (run.resume(state, "latest"), run.resume(state, "best")) == (2, 1)
    assert state["optimizer"].param_groups[0]["lr"] == 0.25 and run.report == RestoreReport()


def test_a_new_run_has_no_best_step_but_starts_from_its_latest(tmp_path):
    run = Run(tmp_path, metric="loss", mode="min")
    assert run.resume({}, "latest") == 0
    for call in (lambda: run.resume({}, "best"), lambda: run.path("latest")):
        with pytest.raises(NotFoundError):
            call()


def test_copies_of_state_dicts_are_named(tmp_path):
    def state_dicts():
        return {name: each.state_dict() for name, each in build().items() if hasattr(each, "state_dict")}

    Run(tmp_path).save(1, state_dicts())
    with pytest.warns(UserWarning, match="copies from `state_dict.*: optimizer, scheduler. "):
        Run(tmp_path).resume(state_dicts())


def test_a_class_that_the_resume_will_need_trust_for_is_named_at_the_first_save_that_has_it(tmp_path):
    with Run(tmp_path) as run:
        run.resume(state := {"parser": None})
        run.save(1, state)
        state["parser"] = json.JSONEncoder()
        with pytest.warns(UserWarning, match=r"will need trust.*trusted=\['json.encoder.JSONEncoder'\]"):
            run.save(2, state)
        run.save(3, state)
    with pytest.raises(recordable.UntrustedError):
        Run(tmp_path).resume({"parser": None})
    with recordable.options(trusted=["json.encoder.JSONEncoder"]), Run(tmp_path) as run:
        run.resume(state := {"parser": None})
        run.save(4, state)


Misnamed = collections.namedtuple("Transition", "reward")


@pytest.mark.parametrize("value", [Misnamed(1), dataclasses.make_dataclass("Settings", ["rate"])(1)])
def test_a_class_that_cannot_be_found_again_is_reported_when_it_is_saved(tmp_path, value):
    with pytest.warns(UserWarning, match=f"will not find .*{type(value).__name__}"):
        recordable.save({"value": value}, tmp_path)


def test_a_save_that_drops_records_warns_before_they_are_lost(tmp_path):
    recordable.save({"model": nn.Linear(1, 1), "head": nn.Linear(1, 1), "step": 1}, tmp_path)
    with pytest.raises(UserWarning, match="drops head from"):
        recordable.save({"model": nn.Linear(1, 1)}, tmp_path)
    assert "head" in recordable.load(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        recordable.save({"model": nn.Linear(1, 1), "step": 1}, tmp_path)
    assert list(recordable.load(tmp_path)) == ["model", "step"]


@pytest.mark.parametrize(
    ("entries", "keywords"),
    [
        ({"model": nn.Conv1d(1, 1, 1), "losses": []}, {}),
        ({"model": nn.Linear(1, 1), "more": nn.Linear(1, 1)}, {}),
        ({}, {"replace": True}),
    ],
    ids=["other classes and less data", "a new entry", "replace"],
)
def test_any_other_save_over_a_checkpoint_is_quiet(tmp_path, entries, keywords):
    recordable.save({"model": nn.Linear(1, 1), "losses": [0.5] * 2000}, tmp_path)
    recordable.save(entries, tmp_path, **keywords)
    assert list(recordable.load(tmp_path)) == list(entries)
