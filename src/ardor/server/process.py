"""Server processes: serving on a socket, and supervising several processes that share one."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from ardor.data_directory import PORT_FILE
from ardor.errors import ArdorError
from ardor.net.listener import KEEP_ALIVE_SECONDS
from ardor.registry.concurrency import SharedCounters
from ardor.settings import Settings

if TYPE_CHECKING:  # the supervisor does not need these slow imports
    import uvicorn

    from ardor.registry.app import Registry

log = logging.getLogger("ardor")

_SHUTDOWN_TIMEOUT_SECONDS = 10
_KILL_TIMEOUT_SECONDS = 25
"""Time that a child has to finish its requests and flush its audit records before it is killed."""
_POLL_SECONDS = 0.1
_INDEX_POLL_SECONDS = 0.05
_RESTART_DELAY_SECONDS = 1
_ERROR_EXIT_CODE = 1
_MAX_ERROR_LENGTH = 2000
"""Keeps a child's error message within the pipe's buffer, so that sending it cannot block."""
_SPAWN_CONTEXT = multiprocessing.get_context("spawn")  # a fork would copy other threads' locks

ServeFunction = Callable[[SharedCounters, bool], None]
"""Serves until a stop signal. The flag is True if the process replaces one that exited."""


def handle_stop_signals(callback: Callable[[], None]) -> None:
    """Call `callback` on SIGINT and SIGTERM."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: callback())


def run_server(registry: Registry, listener: socket.socket, *, load_first: bool = False) -> None:
    """Serve until a stop signal, then finish open requests and flush the audit trail.

    With `load_first`, accept no connection until the index is loaded. The other processes that
    share `listener` serve in the meantime.
    """
    server = create_server(registry)
    # uvicorn re-raises the signal when it stops, which must not end the process before the
    # registry has closed.
    handle_stop_signals(lambda: setattr(server, "should_exit", True))
    with registry:
        while load_first and not registry.inspector.is_loaded and not server.should_exit:
            time.sleep(_INDEX_POLL_SECONDS)
        server.run([listener])


def create_server(registry: Registry) -> uvicorn.Server:
    """Return the HTTP server of `registry`, and record its port for local commands."""
    import uvicorn

    from ardor.server.app import create_app

    config = uvicorn.Config(
        create_app(registry),
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        forwarded_allow_ips=list(registry.settings.server.trusted_proxies),
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    _write_port_file(registry.settings)
    return uvicorn.Server(config)


def _write_port_file(settings: Settings) -> None:
    """Record the port for local commands. Skip an unchanged file, which one may be reading."""
    port_file, port = settings.data / PORT_FILE, str(settings.server.port)
    with suppress(FileNotFoundError):
        if port_file.read_text() == port:
            return
    port_file.write_text(port)


class Supervisor:
    """Runs server processes and replaces any that exits. No child outlives the supervisor."""

    def __init__(self, serve: ServeFunction, counters: SharedCounters) -> None:
        self._serve, self._counters = serve, counters
        self._children: dict[int, tuple[BaseProcess, Connection]] = {}
        """By process index: the process, and the pipe on which it reports an error."""
        self._stop_event = threading.Event()

    def run_processes(self) -> None:
        """Run until a stop signal. Raise `ArdorError` if a child fails to start or to stop."""
        handle_stop_signals(self._stop_event.set)
        try:
            for index in range(self._counters.process_count):
                self._start_child(index, is_replacement=False)
            while not self._stop_event.is_set():
                indexes = {child.sentinel: index for index, (child, _) in self._children.items()}
                for sentinel in wait(list(indexes), timeout=_POLL_SECONDS):
                    self._replace_child(indexes[sentinel])  # type: ignore[index]
        finally:
            exit_causes = self._stop_children()
        if exit_causes:
            raise ArdorError("; ".join(exit_causes))

    def _start_child(self, index: int, *, is_replacement: bool) -> None:
        error_reader, error_writer = _SPAWN_CONTEXT.Pipe(duplex=False)
        arguments = (
            self._serve,
            self._counters.register_process(index),
            is_replacement,
            error_writer,
        )
        child = _SPAWN_CONTEXT.Process(target=_run_child, args=arguments)
        with error_writer:
            child.start()
        self._children[index] = child, error_reader

    def _replace_child(self, index: int) -> None:
        child, error_reader = self._children[index]
        self._counters.mark_stopped(index)
        child.join()
        has_failed = child.exitcode == _ERROR_EXIT_CODE
        if self._stop_event.wait(_RESTART_DELAY_SECONDS if has_failed else _POLL_SECONDS):
            return
        del self._children[index]
        cause = _read_exit_cause(child, error_reader)
        if has_failed and not self._counters.has_every_process_been_ready():
            raise ArdorError(cause)
        log.error("%s; starting another process", cause)
        self._start_child(index, is_replacement=self._counters.has_every_process_been_ready())

    def _stop_children(self) -> list[str]:
        """Stop every child, and return the exit cause of each one that did not stop cleanly."""
        children = self._children.values()
        for child, _ in children:
            child.terminate()
        for child, _ in children:
            child.join(_KILL_TIMEOUT_SECONDS)
            child.kill()
            child.join()
        # SIGTERM ends only a child that is still starting, and so has no search records.
        return [
            _read_exit_cause(child, error_reader)
            for child, error_reader in children
            if child.exitcode not in (0, -signal.SIGTERM)
        ]


def _read_exit_cause(child: BaseProcess, error_reader: Connection) -> str:
    with error_reader:
        try:
            return str(error_reader.recv())
        except EOFError:
            return f"process {child.pid} ended with status {child.exitcode}"


def _run_child(
    serve: ServeFunction, counters: SharedCounters, is_replacement: bool, error_writer: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor forwards Ctrl-C as SIGTERM
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        serve(counters, is_replacement)
    except (ArdorError, OSError) as error:
        error_writer.send(str(error)[:_MAX_ERROR_LENGTH])
        raise SystemExit(_ERROR_EXIT_CODE) from None


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
