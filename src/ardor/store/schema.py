"""Opens a registry's database, migrates it to this release's schema and checks its integrity."""

import threading
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, inspect, select, text

from ardor import __version__
from ardor.data_directory import DATABASE_FILE, create_data_directory
from ardor.errors import InvalidArgument, NotFound
from ardor.settings import Settings
from ardor.store.database import Database

REVISIONS = ("0001", "0002", "0003")
"""Every migration, oldest first."""

_MIGRATION_TIMEOUT_SECONDS = 3600
_ADVISORY_LOCK_ID = 0x4152_444F
_VERSION_TABLE = Table(
    "alembic_version", MetaData(), Column("version_num", String(32), primary_key=True)
)

_alembic_lock = threading.Lock()
"""Alembic keeps the running migration in module globals."""


def migrate_database(database: Database) -> None:
    """Create or upgrade the tables in one transaction, under a lock shared by all processes."""
    with database.begin_read() as connection:
        if get_revision(connection) == REVISIONS[-1]:
            return
    with database.begin_write(timeout_seconds=_MIGRATION_TIMEOUT_SECONDS) as connection:
        if not database.is_sqlite:
            connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": _ADVISORY_LOCK_ID})
        if get_revision(connection) != REVISIONS[-1]:  # another process may have migrated it
            apply_migrations(connection)


def apply_migrations(connection: Connection, revision: str = "head") -> None:
    """Apply the missing migrations, up to and including `revision`."""
    from alembic import command  # Alembic takes 7 MB, and most starts do not need it
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    script_directory = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", script_directory.replace("%", "%%"))
    with _alembic_lock:
        command.upgrade(config, revision)


def get_revision(connection: Connection) -> str | None:
    """Return the schema revision, or None if the database is empty.

    Raises `InvalidArgument` if a newer release wrote the database.
    """
    if not inspect(connection).has_table(_VERSION_TABLE.name):
        return None
    revision: str | None = connection.scalar(select(_VERSION_TABLE))
    if revision is not None and revision not in REVISIONS:
        raise InvalidArgument(
            f"the database has schema {revision}, which is newer than Ardor {__version__} "
            f"knows ({REVISIONS[-1]}). Upgrade Ardor, or restore an earlier backup"
        )
    return revision


def find_corruption(connection: Connection) -> str | None:
    """Return SQLite's first integrity error. PostgreSQL reports corruption when it reads it."""
    if connection.dialect.name != "sqlite":
        return None
    result = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one()
    return None if result == "ok" else " ".join(result.split())


def prepare_data_directory(settings: Settings) -> None:
    create_data_directory(settings.data_location)


def open_database(settings: Settings) -> Database:
    """Open the database that `settings` names, creating or migrating it as needed."""
    prepare_data_directory(settings)
    database = _create_connection_pool(settings)
    if database.is_sqlite and not Path(database.name).exists():
        Path(database.name).touch(mode=0o600)
    migrate_database(database)
    return database


def open_existing_database(settings: Settings) -> Database:
    """Open the database that `settings` names, unchanged. Raise `NotFound` if it has no file."""
    database = _create_connection_pool(settings)
    if database.is_sqlite and not Path(database.name).exists():
        raise NotFound(f"there is no database at {database.name}; use --data or --database")
    return database


def _create_connection_pool(settings: Settings) -> Database:
    url = settings.database
    return Database(url.get_secret_value() if url else settings.data / DATABASE_FILE)
