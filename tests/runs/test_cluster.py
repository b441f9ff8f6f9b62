"""Any sequence of saves, divergences, requeues, outages and lost disks, against a model of what must survive."""

import itertools
import math
import shutil
import tempfile
import uuid
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from recordable import MismatchError, Run, StorageError
from recordable.runs import follower
from stores import locate
from tests.checkpoint.states import THOROUGH
from tests.cli.commands import contents
from tests.runs.parts import Link, as_process

MACHINES = st.sampled_from("ab")


@dataclass(frozen=True, eq=False)
class Save:
    serial: int
    step: int
    is_healthy: bool
    before: tuple
    """The saves that it went on from."""
    known: frozenset
    """Those, and the ones that its run had abandoned."""

    @property
    def line(self):
        return (*self.before, self)

    def knows(self, other):
        return other is None or other is self or other in self.known


@dataclass
class Job:
    name: str
    machine: str
    run: Run
    tip: Save | None
    """What its state is."""
    head: Save | None
    """The last save that it knows of."""
    seen: Save | None
    """The last save on its disk, when it last saved or resumed."""
    is_refused: bool = False


def state(serial=0, is_healthy=True):
    return {
        "serial": serial,
        "weight": torch.tensor([serial if is_healthy else math.nan], dtype=torch.float32),
    }


class Cluster(RuleBasedStateMachine):
    """Two machines, each with a disk, and one mirror. Each rule waits for the mirror, unless that is out."""

    @initialize(keep_last=st.sampled_from([1, 2]), background=st.booleans())
    def start(self, keep_last, background):
        self.root, self.far = Path(tempfile.mkdtemp()), locate(f"memory://{uuid.uuid4().hex}")
        self.rules, self.serials = {"keep_last": keep_last, "background": background}, itertools.count(1)
        self.saves, self.jobs, self.is_down = {}, [], False
        self.last = dict.fromkeys(["a", "b", "far"])
        """The last save in each place."""
        self.requeue("a")
        self.save(0, 1, is_healthy=True)

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)
            self.far.store.delete_tree(self.far.path)

    def settle(self, job, link):
        """Return whether the mirror took the job's last step."""
        try:
            job.run.close()
        except StorageError:
            assert link.is_down
        except MismatchError:
            job.is_refused = True
        else:
            return not job.is_refused
        return False

    @rule(machine=MACHINES, goes_back=st.booleans())
    def requeue(self, machine, goes_back=False):
        """Its predecessor lives on."""
        link, live, name = Link(self.far), state(), f"job{next(self.serials)}"
        link.is_down, run = self.is_down, Run(self.root / machine, mirror=link.location, **self.rules)
        if self.is_down:
            with pytest.raises(StorageError):
                run.resume(live)
            return
        near, far = self.last[machine], self.last["far"]
        tip = head = near if near and near.knows(far) else far
        with as_process(name), warnings.catch_warnings(record=True, action="always") as caught:
            assert (run.resume(live), live["serial"]) == ((tip.step, tip.serial) if tip else (0, 0))
            run.close()
            told = " ".join(str(each.message) for each in caught)
            assert ("forked" in told) == bool(near and not head.knows(near))
            assert ("NaN" in told) == bool(tip and not tip.is_healthy)
            if goes_back and tip and not tip.is_healthy:
                tip = next(each for each in reversed(tip.line) if each.is_healthy)
                assert (run.resume(live, tip.step), live["serial"]) == (tip.step, tip.serial)
        self.last["far"] = head
        self.jobs = [*self.jobs[-1:], (Job(name, machine, run, tip, head, near), link)]

    @precondition(lambda self: self.jobs)
    @rule(which=st.sampled_from([0, -1, -1]), stride=st.integers(1, 3), is_healthy=st.booleans())
    def save(self, which, stride, is_healthy):
        job, link = self.jobs[which]
        serial, step, disk = (
            next(self.serials),
            (job.tip.step if job.tip else 0) + stride,
            self.root / job.machine,
        )
        known = frozenset([*job.head.known, job.head]) if job.head else frozenset()
        save = Save(serial, step, is_healthy, job.tip.line if job.tip else (), known)
        link.is_down, before = self.is_down, (contents(locate(disk)), contents(self.far))
        with ExitStack() as stack:
            stack.enter_context(as_process(job.name))
            if job.is_refused or self.last[job.machine] is not job.seen:
                with pytest.raises(MismatchError, match="Another job"):
                    job.run.save(step, state(serial, is_healthy))
                assert (contents(locate(disk)), contents(self.far)) == before
                return
            job.run.save(step, state(serial, is_healthy))
            is_sent = self.settle(job, link)
        job.tip = job.head = job.seen = self.last[job.machine] = self.saves[serial] = save
        assert is_sent == (not self.is_down and save.knows(self.last["far"]))
        if is_sent:
            self.last["far"] = save
        else:
            assert contents(self.far) == before[1]

    @rule()
    def toggle_the_outage(self):
        self.is_down = not self.is_down

    @rule(machine=MACHINES)
    def lose(self, machine):
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / machine)
        self.last[machine] = None
        self.jobs = [each for each in self.jobs if each[0].machine != machine]

    @invariant()
    def each_place_lists_only_steps_of_its_last_saves_line(self):
        for place, last in self.last.items():
            run = Run(self.far if place == "far" else self.root / place)
            found = [self.saves[run.load(step)["serial"]] for step in run.steps()]
            assert [each.step for each in found] == run.steps()
            assert (found[-1] if found else None) is last
            assert {*found} <= {*(last.line if last else ())}
            assert len(found) <= self.rules["keep_last"] + 1

    @invariant()
    def the_mirror_has_the_last_healthy_step_of_its_line(self):
        healthy = next(each for each in reversed(self.last["far"].line) if each.is_healthy)
        assert Run(self.far).load(healthy.step)["weight"] == healthy.serial


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_sequence_of_two_writers_nans_and_outages_loses_the_good_step(monkeypatch):
    monkeypatch.setattr(follower, "PATIENCE", 0)
    effort = settings(
        max_examples=400 if THOROUGH else 25,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Cluster, settings=effort)
