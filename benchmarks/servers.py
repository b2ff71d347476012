"""A server under measurement: its process, its memory and a minimal HTTP client."""

import http.client
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import msgspec

from ardor.catalog.serialization import Json
from ardor.errors import ArdorError, Unavailable
from ardor.evaluate.datasets import EvaluationQuery
from ardor.evaluate.metrics import RESULT_DEPTH

CORES = sorted(os.sched_getaffinity(0))
SERVER_CORES, CLIENT_CORES = CORES[-1:], CORES[:-1] or CORES
START_TIMEOUT_SECONDS = 3600
REQUEST_TIMEOUT_SECONDS = 600
STOP_TIMEOUT_SECONDS = 60
MAX_IDLE_SECONDS = 2
POLL_INTERVAL_SECONDS = 0.05
BACKLOG_POLL_SECONDS = 1
LOG_EXCERPT_CHARACTERS = 2000


class BenchmarkServer:
    """The HTTP client used for every contender. It adds little latency."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.process, self.url = process, f"http://127.0.0.1:{port}"
        self.token: str | None = None
        self.filter: Json = {}
        """The default for queries that have no filter."""
        self.start_seconds = 0.0
        self._connection = http.client.HTTPConnection(
            "127.0.0.1", port, timeout=REQUEST_TIMEOUT_SECONDS
        )
        self._last_used = 0.0

    def send_request(self, method: str, path: str, body: Any = None, **headers: str) -> Any:
        if time.monotonic() - self._last_used > MAX_IDLE_SECONDS:  # the server may have closed it
            self._connection.close()
        headers = {"Content-Type": "application/json", **headers}
        if self.token:
            headers.setdefault("Authorization", f"Bearer {self.token}")
        content = None if body is None else msgspec.json.encode(body)
        self._connection.request(method, path, content, headers)
        response = self._connection.getresponse()
        content, self._last_used = response.read(), time.monotonic()
        if response.status >= 300:
            error_type = Unavailable if response.status == 503 else ArdorError
            raise error_type(
                f"{method} {path} returned {response.status}: {content[:LOG_EXCERPT_CHARACTERS]!r}"
            )
        return msgspec.json.decode(content) if content else None

    def search_entries(self, query: EvaluationQuery) -> list[Json]:
        filter = query.filter or self.filter
        query_body = {"text": query.text, **({"filter": filter} if filter else {})}
        body = {"query": query_body, "pageSize": RESULT_DEPTH}
        return self.send_request("POST", "/search", body)["results"]

    def is_ready(self, path: str) -> bool:
        """Return True if a GET request for `path` succeeds."""
        try:
            self.send_request("GET", path)
        except Unavailable, OSError, http.client.HTTPException:
            self._connection.close()
            return False
        return True

    def wait_for_encoding(self, token: str) -> None:
        """Block until an Ardor server has every embedding, so that no measurement competes."""
        request = Request(f"{self.url}/metrics", headers={"Authorization": f"Bearer {token}"})
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with build_opener(ProxyHandler({})).open(request) as response:
                if b"\nardor_encoding_backlog 0.0" in response.read():
                    return
            time.sleep(BACKLOG_POLL_SECONDS)
        raise ArdorError(f"the encoding backlog was not empty after {START_TIMEOUT_SECONDS} s")

    def read_peak_megabytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return round(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start_server(
    command: Sequence[object],
    port: int,
    ready_path: str,
    env: dict[str, str],
    log_file: Path,
    pinned: bool,
) -> Iterator[BenchmarkServer]:
    """Run `command` and wait for `ready_path` to respond. If `pinned`, it gets one core."""
    started = time.perf_counter()
    with log_file.open("w") as output:
        process = subprocess.Popen(
            [str(argument) for argument in command],
            env=env,
            stdout=output,
            stderr=output,
            preexec_fn=partial(os.sched_setaffinity, 0, SERVER_CORES if pinned else CORES),
        )
    try:
        server = BenchmarkServer(process, port)
        while not server.is_ready(ready_path):
            if process.poll() is not None or time.perf_counter() - started > START_TIMEOUT_SECONDS:
                excerpt = log_file.read_text()[-LOG_EXCERPT_CHARACTERS:]
                raise ArdorError(f"the server did not start:\n{excerpt}")
            time.sleep(POLL_INTERVAL_SECONDS)
        server.start_seconds = round(time.perf_counter() - started, 2)
        yield server
    finally:
        process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_SECONDS)
        finally:
            process.kill()
            process.wait()


@contextmanager
def pin_to_client_cores() -> Iterator[None]:
    os.sched_setaffinity(0, CLIENT_CORES)
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)
