"""Backup and restore on both databases, including those of earlier releases."""

import shutil
import sqlite3
from contextlib import closing
from itertools import count

import pytest
from sqlalchemy import MetaData, delete, insert, select

from ardor.errors import ArdorError, InvalidArgument
from ardor.policy.authorization import ADMIN
from ardor.registry.backup import create_backup, restore_backup
from ardor.registry.services.tokens import hash_token
from ardor.settings import Settings
from ardor.store.database import Database
from ardor.store.schema import REVISIONS, apply_migrations
from tests.support import released
from tests.support.cluster import repeat_in_background
from tests.support.commands import run_ardor, wait_until
from tests.support.operator import assert_registry_populated, populate_registry
from tests.support.registry import RegistryDriver

LATEST_BACKUP = released.SCHEMA_BACKUPS[-1]
NO_CRAWL_SETTINGS = {**released.SETTINGS, "server": {"crawl": False}}


def read_tables(location):
    """Return the rows of every table in the database at a URL or path, by table name."""
    with closing(Database(location)) as database, database.begin_read() as connection:
        metadata = MetaData()
        metadata.reflect(connection)
        return {
            name: connection.execute(select(table).order_by(*table.primary_key)).mappings().all()
            for name, table in metadata.tables.items()
        }


@pytest.fixture
def unmigrated_url(tmp_path, new_database):
    """The URL of a database at schema 0001 with the rows that release 0.1.0 wrote."""
    shutil.copy(released.DIRECTORY / "ardor.db", tmp_path / "released.db")
    database_url = new_database()
    with closing(Database(database_url)) as database, database.begin_write() as connection:
        apply_migrations(connection, "0001")
        metadata = MetaData()
        metadata.reflect(connection)
        for name, rows in read_tables(tmp_path / "released.db").items():
            connection.execute(delete(metadata.tables[name]))
            if rows:
                connection.execute(insert(metadata.tables[name]), [dict(row) for row in rows])
    return database_url


def test_round_trip_from_sqlite_through_postgres_keeps_every_row(tmp_path, postgres, web):
    postgres_url = postgres.create_database()
    sqlite_backup, postgres_backup = tmp_path / "sqlite.backup", tmp_path / "postgres.backup"
    with RegistryDriver(tmp_path, fetch=web.settings) as registry:
        token = populate_registry(registry, web)
        page_token = registry.browse_service.list_entries(ADMIN, "", "", 1)["pageToken"]
        chain_head = registry.audit_service.verify_chain(ADMIN).head
        result = run_ardor("backup", sqlite_backup, "--data", tmp_path / "data")
    assert result.returncode == 0, result.stderr
    assert chain_head in result.stdout
    assert sqlite_backup.stat().st_mode & 0o777 == 0o600
    assert token.encode() not in sqlite_backup.read_bytes()

    options = "--database", postgres_url, "--data", tmp_path / "postgres/data"
    result = run_ardor("restore", sqlite_backup, *options, "--keep-credentials")
    assert result.returncode == 0, result.stderr
    create_backup(Settings(database=postgres_url), postgres_backup)
    restore_backup(Settings(data=tmp_path / "sqlite/data"), postgres_backup, keep_credentials=True)
    expected_names = {"data", "postgres", "postgres.backup", "sqlite", "sqlite.backup"}
    assert {path.name for path in tmp_path.iterdir()} == expected_names

    expected_tables = read_tables(sqlite_backup)
    assert read_tables(postgres_url) == expected_tables
    assert read_tables(tmp_path / "sqlite/data/ardor.db") == expected_tables
    for directory_name, database_url in ("postgres", postgres_url), ("sqlite", None):
        with RegistryDriver(tmp_path / directory_name, database_url) as registry:
            assert_registry_populated(registry)
            assert registry.token_service.get_caller(hash_token(token))
            assert registry.browse_service.list_entries(ADMIN, "", "", 1, page_token)["items"]
            registry.add_revocation("urn:air:acme.example:pager")
            assert registry.audit_service.verify_chain(ADMIN, chain_head).fault is None


def test_backup_during_writes_is_a_consistent_snapshot(tmp_path, new_database):
    counter, event_counts = count(), set()
    with (
        RegistryDriver(tmp_path, new_database()) as registry,
        repeat_in_background(
            lambda: registry.add_revocation(f"urn:air:acme.example:n{next(counter)}")
        ),
    ):
        while len(event_counts) < 3:
            summary = create_backup(registry.settings, tmp_path / "backup", replace=True)
            assert summary.chain.fault is None
            assert summary.rows["revocations"] == summary.chain.acts
            event_counts.add(summary.chain.acts)


def test_backup_overwrites_neither_an_existing_file_nor_the_database(tmp_path):
    settings, existing_file = Settings(data=tmp_path), tmp_path / "notes"
    with pytest.raises(ArdorError, match="there is no database"):
        create_backup(settings, tmp_path / "backup")
    restore_backup(settings, LATEST_BACKUP)
    existing_file.write_text("original")
    with pytest.raises(InvalidArgument, match="--force"):
        create_backup(settings, existing_file)
    with pytest.raises(InvalidArgument, match=r"ardor\.db"):
        create_backup(settings, tmp_path / "ardor.db", replace=True)
    assert existing_file.read_text() == "original"


def test_backup_copies_and_reports_a_broken_audit_chain(tmp_path):
    restore_backup(Settings(data=tmp_path), LATEST_BACKUP)
    with closing(sqlite3.connect(tmp_path / "ardor.db")) as connection, connection:
        connection.execute("UPDATE acts SET actor = 'someone' WHERE number = 2")
    result = run_ardor("backup", tmp_path / "backup", "--data", tmp_path)
    assert (result.returncode, (tmp_path / "backup").exists()) == (1, True)
    assert "event 2 was altered" in result.stderr


def test_running_empty_registry_serves_a_restored_backup(tmp_path, new_database):
    with RegistryDriver(tmp_path, new_database(), **NO_CRAWL_SETTINGS) as registry:
        restore_backup(registry.settings, LATEST_BACKUP)
        wait_until(lambda: registry.list_names() and registry.revocation_watcher.active_revocations)
        assert_registry_populated(registry)


def test_restore_rejects_a_non_empty_database(tmp_path, new_database):
    database_url = new_database()
    with RegistryDriver(tmp_path, database_url) as registry:
        registry.add_revocation("urn:air:acme.example:leaky")
    expected_tables = read_tables(database_url)
    with pytest.raises(InvalidArgument, match="is not empty"):
        restore_backup(Settings(**registry.options), LATEST_BACKUP)
    assert read_tables(database_url) == expected_tables


@pytest.mark.parametrize(
    "corrupt_content",
    [
        pytest.param(lambda _: b"", id="empty"),
        pytest.param(lambda _: b"{}\r\n", id="text"),
        pytest.param(lambda content: content.replace(b"leaky", b"leakz"), id="altered"),
        pytest.param(lambda content: content[:-100], id="truncated"),
    ],
)
def test_restore_rejects_a_corrupt_backup(tmp_path, corrupt_content):
    backup_file = tmp_path / "backup"
    backup_file.write_bytes(corrupt_content(LATEST_BACKUP.read_bytes()))
    with pytest.raises(InvalidArgument, match="is damaged") as raised:
        restore_backup(Settings(data=tmp_path / "data"), backup_file)
    assert str(backup_file) in str(raised.value)
    assert not (tmp_path / "data/ardor.db").exists()


def test_each_released_schema_has_a_backup():
    unreleased_revisions = ("0002", "0003")
    assert (*(path.stem for path in released.SCHEMA_BACKUPS), *unreleased_revisions) == REVISIONS


@pytest.mark.parametrize("backup_file", released.SCHEMA_BACKUPS, ids=lambda path: path.name)
def test_backup_of_each_released_schema_opens_as_a_database(tmp_path, backup_file):
    (tmp_path / "data").mkdir()
    shutil.copy(backup_file, tmp_path / "data/ardor.db")
    with RegistryDriver(tmp_path, **NO_CRAWL_SETTINGS) as registry:
        assert_registry_populated(registry)
        assert registry.search_names("pager") == ["pager"]


def test_backup_of_an_unmigrated_database_keeps_its_schema_and_rows(tmp_path, unmigrated_url):
    expected_tables = read_tables(unmigrated_url)
    result = run_ardor("backup", tmp_path / "backup", "--database", unmigrated_url)
    assert result.returncode == 0, result.stderr
    assert read_tables(unmigrated_url) == expected_tables

    backup_tables = read_tables(tmp_path / "backup")
    assert backup_tables["alembic_version"] == [{"version_num": "0001"}]
    assert backup_tables.keys() == expected_tables.keys()
    for name in expected_tables.keys() - {"head", "changes"}:
        assert backup_tables[name] == expected_tables[name], name


def test_restore_of_an_unmigrated_backup_equals_an_in_place_upgrade(tmp_path, unmigrated_url):
    backup_file = tmp_path / "backup"
    create_backup(Settings(database=unmigrated_url), backup_file)
    restore_backup(Settings(data=tmp_path / "restored/data"), backup_file, keep_credentials=True)
    identifiers = released.read_json("expected.json")["entries"]
    summaries = {}
    for name, database_url in ("restored", None), ("upgraded", unmigrated_url):
        with RegistryDriver(tmp_path / name, database_url, **NO_CRAWL_SETTINGS) as registry:
            assert registry.audit_service.verify_chain(ADMIN).fault is None
            summaries[name] = released.summarize_registry(registry, identifiers)
    assert summaries["restored"]["listed"]
    assert summaries["restored"] == summaries["upgraded"]
