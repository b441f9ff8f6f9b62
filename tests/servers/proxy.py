"""A bad or slow network in front of a local server."""

from __future__ import annotations

import json
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_SIP = 1 << 16


@dataclass
class Fault:
    """What happens to the next `times` requests whose "METHOD /path?query" matches a pattern."""

    pattern: str
    status: int | None = None
    """Answer with this error."""
    message: str = "injected"
    lands: bool = False
    """Let the server carry the request out, although the answer is an error."""
    body: str | None = None
    """Send half the body: "broken" announces all of it, and "short" only that half."""
    times: int = 1
    stall: str | None = None
    """Go silent with the connection open: before reading the "request", before the "answer", or in its "body"."""
    stall_seconds: float | None = None
    """Then hang up, as a load balancer does."""
    trickle: float | None = None
    """Read the request and send the answer bit by bit, at so many bytes a second."""


@dataclass
class Proxy:
    upstream: str
    latency: float = 0.0
    bandwidth: float = float("inf")
    """Bytes a second, for each connection."""
    endpoint: str = ""
    faults: list[Fault] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)
    round_trips: int = 0
    """The longest chain of requests in which each came after the answer to the one before. It takes a `latency`
    for those that are sent together to overlap, and a busy machine can only lengthen it."""
    closed: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def admit(self, request: str) -> Fault:
        with self._lock:
            self.requests.append(request)
            for fault in self.faults:
                if fault.times and re.search(fault.pattern, request):
                    fault.times -= 1
                    return fault
        return Fault("")

    def note_answer(self, round_trips_before: int) -> None:
        with self._lock:
            self.round_trips = max(self.round_trips, round_trips_before + 1)

    def reset_counts(self) -> None:
        self.requests.clear()
        self.round_trips = 0


@contextmanager
def proxy(upstream: str, *, latency: float = 0.0, bandwidth: float = float("inf")) -> Iterator[Proxy]:
    with _Listener(("127.0.0.1", 0), _Handler) as listener:
        listener.proxy = Proxy(upstream, latency, bandwidth, f"http://127.0.0.1:{listener.server_port}")
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield listener.proxy
        finally:
            listener.proxy.closed.set()
            listener.shutdown()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128
    proxy: Proxy

    def handle_error(self, request, client_address):
        """Clients hang up on the faults that they are given."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        network = self.server.proxy
        fault, round_trips_before = network.admit(f"{self.command} {self.path}"), network.round_trips
        self.stall_at("request", fault)
        sent = self.receive(int(self.headers.get("Content-Length", 0)), fault.trickle)
        self.stall_at("answer", fault)
        if not fault.status or fault.lands:
            status, headers, body = self.forward(network.upstream, sent)
        if fault.status:
            status, headers, body = fault.status, {}, self.error_body(fault)
        time.sleep(network.latency + (len(sent) + len(body)) / network.bandwidth)
        network.note_answer(round_trips_before)
        half = body[: len(body) // 2]
        if self.command != "HEAD" or fault.status:
            headers["content-length"] = str(len(half if fault.body == "short" else body))
        self.send_response_only(status)
        for name, value in headers.items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.send(half if fault.body or fault.stall else body, fault.trickle)
        self.stall_at("body", fault)
        self.close_connection = fault.body == "broken"

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    def stall_at(self, point, fault):
        if fault.stall == point:
            self.server.proxy.closed.wait(fault.stall_seconds)
            raise ConnectionAbortedError

    def receive(self, size, rate):
        if not rate:
            return self.rfile.read(size)
        # Or the kernel would take megabytes at once, and the client would see no progress after that.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SIP)
        return b"".join(self.rfile.read(min(_SIP, size - at)) for at in _paced(size, rate))

    def send(self, data, rate):
        if not rate:
            self.wfile.write(data)
            return
        for at in _paced(len(data), rate):
            self.wfile.write(data[at : at + _SIP])

    def forward(self, upstream, body):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        with closing(HTTPConnection(urlsplit(upstream).netloc)) as connection:
            connection.request(self.command, self.path, body, headers)
            answer = connection.getresponse()
            return answer.status, {name.lower(): value for name, value in answer.getheaders()}, answer.read()

    def error_body(self, fault):
        if "/storage/v1/" in self.path:
            return json.dumps({"error": {"code": fault.status, "message": fault.message}}).encode()
        code = {403: "AccessDenied", 404: "NoSuchUpload", 503: "ServiceUnavailable"}.get(
            fault.status, "Other"
        )
        return f"<Error><Code>{code}</Code><Message>{fault.message}</Message></Error>".encode()


def _paced(size, rate):
    for at in range(0, size, _SIP):
        yield at
        time.sleep(_SIP / rate)
