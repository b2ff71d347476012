"""Concurrency primitives: periodic background threads, and counters shared between processes."""

import copy
import ctypes
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from itertools import compress
from typing import Any, Self, override

from ardor.errors import ArdorError
from ardor.settings import Settings

log = logging.getLogger("ardor")

SHUTDOWN_TIMEOUT_SECONDS = 10
"""Maximum time to wait for one background thread to stop."""

_MIN_RETRY_SECONDS = 0.5
_RUNNING_COLUMN, _READY_COLUMN = 0, 1
_BASE_COLUMN_COUNT = 128
_COLUMNS_PER_UPSTREAM = 4
_M_ARENA_MAX = -8
"""The `mallopt` parameter, from glibc's `malloc.h`."""


def share_malloc_arena() -> None:
    """Make new threads reuse the memory that others have freed, unless `MALLOC_ARENA_MAX` is set.

    glibc gives each thread its own arena, so the peaks of crawling, encoding and indexing add up.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_ARENA_MAX, 1)  # musl has none


class PeriodicTask(threading.Thread):
    """Calls `step` at intervals, or when woken, until `stopping` is set. Failures are retried.

    All of its timestamps use the monotonic clock.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], object],
        interval_seconds: float,
        stopping: threading.Event,
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._step, self._interval_seconds, self._stopping = step, interval_seconds, stopping
        self._wakeup = threading.Event()
        self.failing_since: float | None = None
        """The time of the first of the current consecutive failures."""
        self.succeeded_at = -math.inf
        """The start time of the last successful step."""
        self.on_success: Callable[[float], None] = lambda _: None
        """Called with the start time of each successful step."""

    def request_run(self) -> None:
        self._wakeup.set()

    def get_failure_seconds(self) -> float:
        """Return the time for which every step has failed."""
        failing_since = self.failing_since
        return time.monotonic() - failing_since if failing_since else 0

    @override
    def run(self) -> None:
        while not self._stopping.is_set():
            self._wakeup.clear()
            started_at = time.monotonic()
            try:
                self._step()
            except Exception as error:
                self._record_failure(error)
                self._wakeup.wait(max(self._interval_seconds, _MIN_RETRY_SECONDS))
            else:
                self._record_success(started_at)
                self._wakeup.wait(self._interval_seconds)

    def wait_until_stopped(self) -> None:
        """Wait for the last step to end. Set `stopping` first."""
        self.request_run()
        if self.is_alive():
            self.join(SHUTDOWN_TIMEOUT_SECONDS)

    def _record_success(self, started_at: float) -> None:
        self.succeeded_at = started_at
        self.on_success(started_at)
        if self.failing_since:
            log.info("%s has recovered", self.name)
        self.failing_since = None

    def _record_failure(self, error: Exception) -> None:
        """Log only the first of consecutive failures, with a traceback if it is unexpected."""
        if self.failing_since is None and not self._stopping.is_set():
            exc_info = None if isinstance(error, ArdorError) else error
            log.error("%s failed, and will be retried: %s", self.name, error, exc_info=exc_info)
        self.failing_since = self.failing_since or time.monotonic()


class SharedCounters:
    """A table in shared memory, with a row for each process of a server and a column per counter.

    A process writes only its own row, and reads all rows. Every process must allocate its
    counters in the same order, so that a counter has the same column in each.
    """

    def __init__(self, settings: Settings, process_count: int = 1) -> None:
        self.process_count, self.process_index = process_count, 0
        self._column_count = _BASE_COLUMN_COUNT + _COLUMNS_PER_UPSTREAM * len(settings.upstreams)
        self._last_column = _READY_COLUMN
        self.table: Any = [0.0] * (process_count * self._column_count)
        if process_count > 1:
            from multiprocessing.sharedctypes import RawArray

            self.table = RawArray("d", len(self.table))

    def register_process(self, process_index: int) -> Self:
        """Mark the process at `process_index` as running, and return its handle on the table."""
        handle = copy.copy(self)
        handle.process_index = process_index
        self.table[self._get_offset(process_index, _RUNNING_COLUMN)] = 1
        return handle

    def mark_stopped(self, process_index: int) -> None:
        """Mark a process as stopped. Its counts remain for the process that replaces it."""
        self.table[self._get_offset(process_index, _RUNNING_COLUMN)] = 0

    def allocate_counter(self) -> SharedCounter:
        column = self._last_column = self._last_column + 1
        assert column < self._column_count
        return SharedCounter(self, column, self._get_offset(self.process_index, column))

    def read_column(self, column: int, *, running_only: bool = False) -> list[float]:
        values: list[float] = self.table[column :: self._column_count]
        if running_only and self.process_count > 1:
            return list(compress(values, self.read_column(_RUNNING_COLUMN)))
        return values

    def report_ready(self) -> bool:
        """Mark this process as ready, and return `has_every_process_been_ready()`."""
        self.table[self._get_offset(self.process_index, _READY_COLUMN)] = 1
        return self.has_every_process_been_ready()

    def has_every_process_been_ready(self) -> bool:
        return all(self.read_column(_READY_COLUMN))

    def _get_offset(self, process_index: int, column: int) -> int:
        return process_index * self._column_count + column


class SharedCounter:
    """One column of `SharedCounters`. Its methods change only this process's value."""

    def __init__(self, counters: SharedCounters, column: int, offset: int) -> None:
        self._counters, self._table = counters, counters.table
        self._column, self._offset = column, offset

    def add_amount(self, amount: float = 1) -> None:
        self._table[self._offset] += amount

    def set_value(self, value: float) -> None:
        self._table[self._offset] = value

    def get_total(self) -> float:
        """Return the sum over all processes, including stopped ones."""
        return sum(self._counters.read_column(self._column))

    def get_values(self) -> list[float]:
        """Return the value of each running process."""
        return self._counters.read_column(self._column, running_only=True)


class ChangeLogProgress:
    """The start time, in each process, of the last successful step of `task`."""

    def __init__(self, counters: SharedCounters, task: PeriodicTask) -> None:
        self.task, self._polled_at = task, counters.allocate_counter()
        task.on_success = self._polled_at.set_value
        self._polled_at.set_value(
            time.monotonic()
        )  # a new process serves nothing before its first step

    def has_every_process_passed(self, instant: float) -> bool:
        """Return True if every process has applied what was committed before `instant`."""
        return all(started_at > instant for started_at in self._polled_at.get_values())

    def get_lag_seconds(self) -> float:
        """Return the age of the oldest view of the database among the running processes."""
        now = time.monotonic()
        return now - min(filter(None, self._polled_at.get_values()), default=now)
