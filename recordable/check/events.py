"""What the command's processes tell the checking one. Each waits for the answer, which lets it go on."""

from __future__ import annotations

import json
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias

from recordable.errors import StorageError

Kind: TypeAlias = Literal["model", "optimizer", "gradients", "scheduler", "scaler", "loader", "generator"]


@dataclass(frozen=True)
class Holder:
    """A live object of a kind that holds training state."""

    kind: Kind
    class_name: str
    is_in_state: bool
    fingerprint: str | None
    """It changes when the object's state does. None if that cannot be read."""


@dataclass(frozen=True)
class Event:
    action: Literal["opened", "resumed", "saved", "wrote", "read"]
    """The first three are a `Run`'s."""
    name: str
    """The place, as the user knows it."""
    twin: str
    """Its path in the scratch folder."""
    step: int | None = None
    holders: dict[str, Holder] = field(default_factory=dict)
    """By the expression that leads to each, such as `self.scheduler`."""
    updates: int = 0
    """How many optimizer steps the process has taken since it opened its first `Run`."""
    epochs: dict[str, int] = field(default_factory=dict)
    """The script's variables that count epochs."""
    process: int = field(default_factory=os.getpid)


def send(event: Event, address: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)  # The script may have set a default.
        try:
            connection.connect(address)
        except OSError as error:
            raise StorageError(
                "This process was started by a `recordable check` that it cannot reach.",
                remedy="Run the check on the machine, and in the container, where the script runs.",
            ) from error
        connection.sendall(json.dumps(asdict(event)).encode() + b"\n")
        if not connection.recv(1):  # The check itself was killed, and nobody else would end this process.
            os._exit(1)


def receive(connection: socket.socket) -> Event | None:
    """None if the sender died meanwhile."""
    with connection.makefile("rb") as stream:
        line = stream.readline()
    if not line.endswith(b"\n"):
        return None
    fields = json.loads(line)
    holders = {name: Holder(**holder) for name, holder in fields.pop("holders").items()}
    return Event(**fields, holders=holders)


def let_go_on(connection: socket.socket) -> None:
    with connection, suppress(ConnectionError):
        connection.sendall(b"\n")
