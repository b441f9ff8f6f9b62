"""What the tests of runs share."""

import shutil
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from recordable import Run
from recordable.runs import writers
from tests.checkpoint.injection import watched

NAN = float("nan")


def state(value=0):
    return {"weight": torch.full((3,), float(value)), "n": value}


def fill(run, steps, losses=None, mark=0):
    for step in steps:
        run.save(
            step, state(step + mark), metrics={"loss": losses[step]} if losses and step in losses else None
        )


def resumed(*arguments, **keywords):
    run = Run(*arguments, **keywords)
    run.resume(state())
    return run


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)


def spoil_manifest(step):
    flip_a_bit(next(Path(step).glob("manifest-*")))


def spoil_tensors(step):
    flip_a_bit(next(file for file in Path(step).rglob("*.safetensors") if "generators" not in file.parts))


def delete_manifest(step):
    (name,) = (entry.name for entry in step.list() if entry.name.startswith("manifest-"))
    step.store.delete((step / name).path)


def files_of(folder):
    return {entry.name for entry in folder.walk() if not entry.is_folder}


def as_process(name):
    """Inside, this process passes for another. Real ones are used where the time allows."""
    return mock.patch.object(writers, "_process_id", lambda _: f"{name:x>8}")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def recorded():
    """The messages of the warnings inside, from any thread."""
    messages = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_, **__: messages.append(str(message))
        yield messages


def released_run(folder):
    """Steps 1, 3 (abandoned), 2 and 4, as the first release wrote them."""
    shutil.unpack_archive(Path(__file__).parents[1] / "format" / "golden" / "run.zip", folder)
    return folder


class Link:
    """A location that can be cut off, or whose writes can be held up."""

    def __init__(self, location):
        self.is_down, self.is_open, self.is_waited_at, self.log = (
            False,
            threading.Event(),
            threading.Event(),
            [],
        )
        self.is_open.set()
        self.location = watched(location, self._around)

    def _around(self, name, call, arguments):
        if name == "write" and arguments[1] and not self.is_open.is_set():
            self.is_waited_at.set()
            assert self.is_open.wait(60)
        if self.is_down:
            raise ConnectionResetError("the link is down")
        self.log.append((name, *arguments))
        return call(*arguments)
