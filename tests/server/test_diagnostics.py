"""The checks of `ardor doctor`."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from ardor.server.diagnostics import run_diagnostics
from ardor.settings import Settings
from tests.support import released
from tests.support.commands import find_free_port, run_ardor
from tests.support.mock_registry import MockRegistry


def collect_failures(data_directory, **options):
    """Run the diagnostics, and return the detail of each failed check by its name."""
    settings = Settings(data=data_directory, search={"keyword_only": True}, **options)
    return {
        diagnostic.check: diagnostic.detail
        for diagnostic in run_diagnostics(settings)
        if diagnostic.outcome == "failed"
    }


def test_first_run_passes_and_creates_no_files(tmp_path):
    result = run_ardor("doctor", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "encoded 32 texts" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_one_run_reports_every_failure_without_secrets(tmp_path):
    (tmp_path / "policy.toml").write_text("[[rules]]\nname = 'x'\neffect = 'deny'\nwhen = '1 +'")
    (tmp_path / "ardor.toml").write_text(f"""
        database = "postgresql://ardor:hunter2@127.0.0.1:{find_free_port()}/ardor"
        sources = ["./absent.json"]
        governance.policy_file = "policy.toml"
        search.model_folder = "."
        upstreams = [{{ url = "http://127.0.0.1:{find_free_port()}" }}]
    """)
    result = run_ardor("doctor", "--config", "ardor.toml", "--json", cwd=tmp_path)
    checks = json.loads(result.stdout)["checks"]
    failed_names = [check["check"].split()[0] for check in checks if check["outcome"] == "failed"]
    assert failed_names == ["settings", "database", "policy", "model", "upstream"]
    assert result.returncode == 1
    assert "hunter2" not in result.stdout + result.stderr


def test_only_an_upstream_with_forwarding_receives_a_query(tmp_path, new_database, web):
    forwarded_upstream, referral_upstream = MockRegistry(web), MockRegistry(web)
    protected_upstream = MockRegistry(web, token="t")
    upstreams = [
        {"url": forwarded_upstream.url, "forward": True},
        {"url": referral_upstream.url, "forward": False},
        {"url": protected_upstream.url, "forward": True},
    ]
    failures = collect_failures(tmp_path, upstreams=upstreams, database=new_database())
    assert list(failures) == [f"upstream {protected_upstream.url}/"]
    assert forwarded_upstream.site.get_requests("/search")
    assert [request.method for request in referral_upstream.site.get_requests()] == ["HEAD"]


@pytest.mark.parametrize(
    ("statement", "expected_detail"),
    [
        ("DELETE FROM acts WHERE number = 1", "event 1 is missing"),
        ("UPDATE alembic_version SET version_num = '9999'", "newer than Ardor"),
    ],
)
def test_broken_audit_chain_or_newer_schema_fails_the_database_check(
    tmp_path, statement, expected_detail
):
    shutil.copy(released.SCHEMA_BACKUPS[0], tmp_path / "ardor.db")
    assert collect_failures(tmp_path) == {}
    with closing(sqlite3.connect(tmp_path / "ardor.db")) as connection, connection:
        connection.execute(statement)
    assert expected_detail in collect_failures(tmp_path)["database"]
