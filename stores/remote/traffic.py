"""Ends a call to an async file system once no byte moves on its connections.

The clients' own timeouts cannot do that. aiohttp has none for sending, and starts its read timeout while
the kernel still holds much of a slow upload. But fsspec runs each call as a task on an event loop, in the
context of the calling thread. So `observe` hooks into the loop's tasks and sockets, and `watching` marks
the calls that are ours. Other calls on the loop run as they did.
"""

from __future__ import annotations

import asyncio
import functools
import os
import socket
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from fsspec.asyn import get_loop, reset_lock

from stores import system

if hasattr(os, "register_at_fork"):
    # The loop's thread does not survive a fork. Older releases of fsspec would wait for it for ever.
    os.register_at_fork(after_in_child=reset_lock)


class StalledError(Exception):
    """No `OSError`, which the clients would take for a reason to try again by themselves."""


@dataclass
class Watch:
    """The calls that one thread makes in one attempt."""

    limit: Callable[[Watch], float]
    """The seconds of silence that end a call. It is asked again and again, so it may change meanwhile."""
    stalled_for: float = 0.0
    """The silence of the calls that were ended, which a client may have hidden behind another result."""


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)
_call: ContextVar[_Call | None] = ContextVar("call", default=None)
_users: WeakKeyDictionary[socket.socket, WeakSet[_Call]] = WeakKeyDictionary()


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


def observed_loop() -> asyncio.AbstractEventLoop:
    """A loop to give a client: fsspec's, unless that is Windows's or uvloop's, which bypass `socket`."""
    loop: asyncio.AbstractEventLoop = get_loop()
    if not isinstance(loop, asyncio.SelectorEventLoop):
        loop = _own_loop(os.getpid())
    observe(loop)
    return loop


@functools.cache
def _own_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="stores-io", daemon=True).start()
    return loop


def observe(loop: asyncio.AbstractEventLoop) -> None:
    """Install the hooks, once, if the loop is of the kind whose traffic they see."""
    if not isinstance(loop, asyncio.SelectorEventLoop) or "sock_connect" in vars(loop):
        return
    connect, make_task = loop.sock_connect, loop.get_task_factory()

    async def sock_connect(sock: socket.socket, address: Any) -> None:
        if type(sock) is socket.socket:
            sock.__class__ = _Socket  # the caller goes on with this very object
            _enlist(sock)
        await connect(sock, address)

    def task_factory(loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if (watch := _watch.get()) and not _call.get():  # the tasks that a call starts are part of it
            coroutine = _Call(coroutine, watch)
        if make_task:
            return make_task(loop, coroutine, **options)
        return asyncio.Task(coroutine, loop=loop, **options)

    loop.set_task_factory(task_factory)
    vars(loop)["sock_connect"] = sock_connect


class _Call(Coroutine[Any, Any, Any]):
    """A coroutine that fails with `StalledError` after a silence.

    Cancelling alone would not do: fsspec returns None from a cancelled call, as if a write had worked.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], watch: Watch) -> None:
        self.sockets: set[socket.socket] = set()
        self._coroutine, self._watch = coroutine, watch
        self._timer: asyncio.TimerHandle | None = None
        self._has_stalled = False
        self._queued = 0
        self._silence = self._longest = self._carried = 0.0

    def send(self, value: Any, /) -> Any:
        if not self._timer and (task := asyncio.current_task()):
            _call.set(self)
            self._look_later(task)
            task.add_done_callback(self._finish)
        return self._coroutine.send(value)

    def throw(self, error: Any, /, *_: Any) -> Any:
        if self._has_stalled and isinstance(error, asyncio.CancelledError):
            error = StalledError()
        return self._coroutine.throw(error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def saw_bytes(self) -> None:
        self._silence = 0.0

    def saw_hangup(self) -> None:
        """A client that starts over after a silence sends bytes again, but that is no progress."""
        self._carried += self._longest
        self._silence = self._longest = 0.0

    def _look_later(self, task: asyncio.Task[Any]) -> None:
        pause = 0.01 if self._has_stalled else min(1.0, self._watch.limit(self._watch) / 20)
        self._timer = task.get_loop().call_later(pause, self._look, task, pause)

    def _look(self, task: asyncio.Task[Any], pause: float) -> None:
        queued = sum(map(system.unacknowledged_bytes, self.sockets))
        if queued != self._queued:
            self._queued = queued
            self.saw_bytes()
        elif self.sockets:  # without any, it works in a way that we cannot see: in a thread, or by gRPC
            self._silence += pause  # not by the clock, which goes on while this process is suspended
            self._longest = max(self._longest, self._silence)
        if not self._has_stalled and self._carried + self._silence >= self._watch.limit(self._watch):
            self._has_stalled = True
            self._watch.stalled_for += self._watch.limit(self._watch)
            self._hang_up()
        if self._has_stalled:
            task.cancel()  # at each look, since a client may catch the error and go on
        self._look_later(task)

    def _hang_up(self) -> None:
        """The client's own close would wait for ever to send the rest, and hold on to it."""
        for sock in self.sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _finish(self, task: asyncio.Task[Any]) -> None:
        if self._timer:
            self._timer.cancel()
        for sock in self.sockets:
            _users[sock].discard(self)
        self.sockets.clear()


class _Socket(socket.socket):
    """Tells the calls that have sent on it what happens to it."""

    __slots__ = ()

    def send(self, *arguments: Any) -> int:
        _enlist(self)
        return self._report(super().send(*arguments))

    def sendmsg(self, *arguments: Any) -> int:
        _enlist(self)
        return self._report(super().sendmsg(*arguments))

    def recv(self, *arguments: Any) -> bytes:
        data = super().recv(*arguments)
        self._report(len(data))
        return data

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        return self._report(super().recv_into(*arguments, **options))

    def close(self) -> None:
        for call in _users.get(self, ()):
            call.saw_hangup()
        super().close()

    def _report(self, count: int) -> int:
        for call in _users.get(self, ()) if count else ():
            call.saw_bytes()
        return count


def _enlist(sock: socket.socket) -> None:
    if (call := _call.get()) and sock not in call.sockets:
        call.sockets.add(sock)
        _users.setdefault(sock, WeakSet()).add(call)
