"""Connections and transactions, with the same behavior on SQLite and PostgreSQL."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from ardor.config import MIB
from ardor.errors import InvalidArgument, Unavailable
from ardor.extras import require_extra

if TYPE_CHECKING:  # a process loads only the dialect that it uses
    from sqlalchemy.dialects import postgresql, sqlite


MAX_IN_LIST_SIZE = 500
"""Number of values to bind in one `IN` list."""

_POOL_OPTIONS = {"pool_size": 8, "max_overflow": 24, "hide_parameters": True}
# A process that hangs or is disconnected while it holds a lock must not block the others forever.
_SET_IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '30s'"
_LOCK_TIMEOUT_SECONDS = 60
_QUERY_TIMEOUT_SECONDS = _LOCK_TIMEOUT_SECONDS  # a query may wait that long for a lock
_POSTGRES_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10}
"""Defaults for libpq parameters. `tcp_user_timeout` is in milliseconds, the others in seconds."""
_MAX_WAL_BYTES = 64 * MIB
_WAL_RETRY_SECONDS = 0.02


class StoreFailure(Unavailable):
    """The database is unreachable, full or corrupt. No transaction is partially applied."""


class Database:
    """A connection pool. Its transactions raise `StoreFailure` for any database error."""

    def __init__(self, url: str | Path) -> None:
        """Prepare connections to `url`: a PostgreSQL URL, a SQLite URL or a SQLite file's path.

        Raises `InvalidArgument` for any other value.
        """
        self.url = _parse_url(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.name = str(self.url.database) if self.is_sqlite else _format_without_secrets(self.url)
        """The file path, or the URL without its password and parameters. Safe to display."""
        self._engine = (
            _create_sqlite_engine(self.url) if self.is_sqlite else _create_postgres_engine(self.url)
        )
        self._write_lock = threading.Lock()

    @contextmanager
    def begin_read(self, timeout_seconds: float = _QUERY_TIMEOUT_SECONDS) -> Iterator[Connection]:
        """Open a transaction that reads one consistent snapshot of the database.

        A query fails once PostgreSQL has been unresponsive for `timeout_seconds`.
        """
        with self._open_connection(timeout_seconds) as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def begin_write(
        self, *, serialized: bool = False, timeout_seconds: float = _QUERY_TIMEOUT_SECONDS
    ) -> Iterator[Connection]:
        """Open a write transaction. Use `changelog.begin_change` if replicas must learn of it.

        `serialized` writers, which would contend for one database lock, queue on a process lock
        instead, so that they hold no connection while they wait. On SQLite all writers do.
        """
        lock = self._write_lock if serialized or self.is_sqlite else nullcontext()
        with lock, self._open_connection(timeout_seconds) as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else _SET_IDLE_TIMEOUT)
            yield connection
            connection.commit()

    def checkpoint_wal(self) -> None:
        """Move SQLite's write-ahead log into the main file. Unlike `close`, report a failure."""
        with self._open_connection() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _open_connection(
        self, timeout_seconds: float = _QUERY_TIMEOUT_SECONDS
    ) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                if not self.is_sqlite:
                    driver_connection: Any = connection.connection.driver_connection
                    driver_connection.timeout_seconds = timeout_seconds
                yield connection
        except DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0]  # later lines may quote rows
            raise StoreFailure(f"the database failed: {cause}") from error
        except PoolTimeout as error:
            raise StoreFailure("the database connection pool is exhausted; try again") from error


def build_upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT into `table` that accepts an ON CONFLICT clause."""
    dialect = import_module(f"sqlalchemy.dialects.{connection.dialect.name}")
    return dialect.insert(table)  # type: ignore[no-any-return]


def upsert_rows(connection: Connection, table: Table, rows: Sequence[dict[str, Any]]) -> None:
    """Insert rows, replacing those with the same primary key."""
    if rows:
        insert = build_upsert(connection, table)
        values = {name: insert.excluded[name] for name in rows[0] if not table.c[name].primary_key}
        connection.execute(
            insert.on_conflict_do_update(index_elements=table.primary_key, set_=values), rows
        )


def _parse_url(url: str | Path) -> URL:
    if isinstance(url, Path):
        return URL.create("sqlite", database=str(url))
    try:
        parsed = make_url(url)
    except ArgumentError, ValueError:
        parsed = URL.create("unknown")
    if parsed.get_backend_name() in ("postgresql", "postgres"):
        if "@" in f"{parsed.host}{parsed.database}":  # messages would show part of the password
            raise InvalidArgument("in the database URL, write an @ in the password as %40")
        return parsed.set(drivername="postgresql+psycopg")
    if parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed
    raise InvalidArgument(
        "the database URL is invalid; use postgresql://USER@HOST/NAME or sqlite:///FILE"
    )


def _format_without_secrets(url: URL) -> str:
    return str(URL.create("postgresql", url.username, None, url.host, url.port, url.database))


def _create_sqlite_engine(url: URL) -> Engine:
    options = {"timeout": _LOCK_TIMEOUT_SECONDS, "isolation_level": None}
    engine = create_engine(url, connect_args=options, **_POOL_OPTIONS)

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: Any) -> None:
        _enable_write_ahead_log(connection)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute(f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES}")

    _reject_replaced_file(engine, Path(str(url.database)).absolute())
    return engine


def _reject_replaced_file(engine: Engine, path: Path) -> None:
    """Fail once `path` names another file: open connections would keep using the unlinked one."""
    opened_inode: int | None = None

    @event.listens_for(engine, "checkout")
    def check_inode(*_: Any) -> None:
        nonlocal opened_inode
        try:
            inode = path.stat().st_ino
        except FileNotFoundError:
            inode = -1
        if opened_inode is None:
            opened_inode = inode
        if inode != opened_inode:
            raise StoreFailure(f"the database file {path} was replaced or deleted; restart Ardor")


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Enable WAL mode, with retries: if two processes do so at once, SQLite fails one."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_WAL_RETRY_SECONDS)


def _read_prepare_threshold(url: URL) -> int | None:
    """Return the number of executions after which psycopg prepares a statement, or None for never.

    The default is None, because a transaction pooler such as PgBouncer moves a client between
    server connections, and a prepared statement exists on only one.
    """
    value = str(url.query.get("prepare_threshold", "None"))
    if value.isdecimal():
        return int(value)
    if value.lower() != "none":
        raise InvalidArgument("in the database URL, prepare_threshold must be a count or None")
    return None


def _create_postgres_engine(url: URL) -> Engine:
    options: dict[str, int | None] = {
        name: value for name, value in _POSTGRES_TIMEOUTS.items() if name not in url.query
    }
    options["prepare_threshold"] = _read_prepare_threshold(url)
    require_extra("postgres", "a PostgreSQL database")
    from ardor.store.postgres_timeouts import enable_timeouts

    engine = create_engine(url, pool_pre_ping=True, connect_args=options, **_POOL_OPTIONS)
    enable_timeouts(engine)
    return engine
