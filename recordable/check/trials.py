"""Run the command once, with its writes in the scratch folder, and stop it when it has shown enough."""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from recordable.check import events, keeper
from recordable.check.events import Event
from recordable.check.hooks import SCRATCH_VARIABLE, SOCKET_VARIABLE
from recordable.checkpoint.handle import Checkpoint, Commit
from recordable.errors import NotFoundError, UnsupportedError, damaged
from recordable.format import layout
from stores import locate

_STANDARD_ERROR = 2
_TICK = 0.05
# A socket's path has room for about 100 bytes, and the sockets of DataLoader workers add 32 to the folder's.
_LONGEST_TEMPORARY_FOLDER = 50


@dataclass(frozen=True)
class Save:
    event: Event
    step: int
    everything: Path
    """A copy of the scratch folder as it was then, which no later save prunes."""
    folder: Path
    """The step's folder in that copy."""

    @property
    def has_pending_gradients(self) -> bool:
        return any(each.kind == "gradients" and each.fingerprint for each in self.event.holders.values())

    def open(self) -> Checkpoint:
        location = locate(self.folder)
        if commit := Commit.among(location, location.list()):
            return commit.open()
        raise damaged(f"Step {self.step} of {self.event.name}", "was removed as soon as it was saved")


@dataclass
class Trial:
    events: list[Event] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    status: int | None = None
    """The command's exit status, or None if it was stopped."""

    def where(self, action: str) -> list[Event]:
        return [event for event in self.events if event.action == action]


@dataclass(frozen=True)
class Sandbox:
    """The paths are the same in every trial, since a script may keep `run.path(step)` in its state."""

    command: Sequence[str]
    folder: Path
    temporary: Path
    """The command's TMPDIR, since a process that is killed leaves its temporary files behind."""
    signals: list[int]
    """Those that have asked the check to end."""

    def run(self, is_enough: Callable[[Trial], bool], start: Save | None = None) -> Trial:
        if start:
            _copy(start.everything, self._scratch)
        self._scratch.mkdir(exist_ok=True)
        trial = Trial()
        with self._started() as (process, listener, connections):
            while (status := process.poll()) is None:
                self._exit_if_asked()
                if select.select([listener], [], [], _TICK)[0]:
                    connection = connections.enter_context(listener.accept()[0])
                    if event := events.receive(connection):
                        self._add(event, trial)
                    if is_enough(trial):
                        break
                    events.let_go_on(connection)
        trial.status = status
        shutil.rmtree(self._scratch)
        return trial

    @property
    def _scratch(self) -> Path:
        return self.folder / "scratch"

    @contextmanager
    def _started(self) -> Iterator[tuple[subprocess.Popen[bytes], socket.socket, ExitStack]]:
        """The command ends before its connections close, so that it never runs past its last event."""
        self._exit_if_asked()
        address = self.temporary / "check"
        address.unlink(missing_ok=True)
        environment = os.environ | {
            SCRATCH_VARIABLE: str(self._scratch),
            SOCKET_VARIABLE: str(address),
            "TMPDIR": str(self.temporary),
            "PYTHONUNBUFFERED": "1",  # What is still in a buffer would be lost with the process.
        }
        with (
            socket.create_server(str(address), family=socket.AF_UNIX) as listener,
            ExitStack() as connections,
            subprocess.Popen(  # Leaving this closes the keeper's input, and waits for it.
                [sys.executable, "-I", keeper.__file__, *self.command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=_STANDARD_ERROR,
                start_new_session=True,  # Ctrl-C is for the check alone.
            ) as process,
        ):
            yield process, listener, connections

    def _add(self, event: Event, trial: Trial) -> None:
        trial.events.append(event)
        if event.action == "saved" and event.step is not None:
            copy = Path(tempfile.mkdtemp(dir=self.folder))
            _copy(self._scratch, copy)
            run = copy / Path(event.twin).relative_to(self._scratch)
            trial.saves.append(Save(event, event.step, copy, run / layout.step_name(event.step)))

    def _exit_if_asked(self) -> None:
        if self.signals:
            sys.exit(128 + self.signals[0])


@contextmanager
def sandbox(command: Sequence[str]) -> Iterator[Sandbox]:
    if os.name != "posix":
        raise UnsupportedError("`recordable check` needs Linux or macOS.", remedy="On Windows, use WSL.")
    if not shutil.which(command[0]):
        raise NotFoundError(
            f"There is no program {command[0]}.",
            remedy="Give the whole command, as in `recordable check -- python train.py`.",
        )
    short = "/tmp" if len(tempfile.gettempdir()) > _LONGEST_TEMPORARY_FOLDER else None
    with (
        _signals_noted() as signals,
        tempfile.TemporaryDirectory(prefix="recordable-check-") as folder,
        tempfile.TemporaryDirectory(prefix="check-", dir=short) as temporary,
    ):
        yield Sandbox(command, Path(folder).resolve(), Path(temporary), signals)


@contextmanager
def _signals_noted() -> Iterator[list[int]]:
    """They only take effect between events, so that not even a second Ctrl-C cuts the cleaning up short."""
    received: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under `nohup`.
                previous = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, previous)
        yield received


def _copy(source: Path, target: Path) -> None:
    # Files come and go if another process is in the middle of a save. That one is copied when it reports.
    with suppress(shutil.Error):
        shutil.copytree(source, target, symlinks=True, copy_function=_link, dirs_exist_ok=True)


def _link(file: str, name: str) -> None:
    """A link will do, since a checkpoint's files are replaced but never changed."""
    try:
        os.link(file, name)
    except OSError:
        shutil.copy(file, name)
