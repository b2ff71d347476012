"""A registry whose PostgreSQL database is behind PgBouncer in transaction pooling mode."""

from contextlib import closing

import pytest
from sqlalchemy import text

from ardor.errors import InvalidArgument
from ardor.policy.authorization import ADMIN
from ardor.store.audit.queries import TrailQuery
from ardor.store.database import Database
from tests.support.pgbouncer import run_pgbouncer
from tests.support.registry import RegistryDriver
from tests.support.web import create_entry


@pytest.mark.parametrize("query", ["", "?prepare_threshold=None"])
def test_registry_migrates_crawls_revokes_and_audits_through_the_pooler(postgres, tmp_path, query):
    entries = [create_entry("acme.example", f"ledger-{number}") for number in range(12)]
    with (
        run_pgbouncer(postgres.create_database(), pool_size=4) as url,
        RegistryDriver(tmp_path, url + query) as driver,
    ):
        driver.add_catalog_file("catalog", *entries)
        for revoked_count, entry in enumerate(entries, 1):
            driver.add_revocation(entry["identifier"])
            assert len(driver.search_names("ledger")) == len(entries) - revoked_count
            driver.recorder.flush_records()
        driver.start()
        assert driver.list_names() == set()
        assert len(driver.audit_service.list_records(ADMIN, TrailQuery())) == len(entries)
        assert driver.audit_service.verify_chain(ADMIN).fault is None


@pytest.mark.parametrize(("query", "is_prepared"), [("", False), ("?prepare_threshold=5", True)])
def test_statements_are_prepared_only_on_request(postgres, query, is_prepared):
    statement = text("SELECT count(*) FROM pg_prepared_statements")
    with (
        closing(Database(postgres.get_url() + query)) as database,
        database.begin_read() as connection,
    ):
        counts = [connection.scalar(statement) for _ in range(10)]
    assert bool(counts[-1]) == is_prepared


def test_invalid_prepare_threshold_is_rejected():
    with pytest.raises(InvalidArgument, match="prepare_threshold"):
        Database("postgresql://ardor@127.0.0.1/ardor?prepare_threshold=never")
