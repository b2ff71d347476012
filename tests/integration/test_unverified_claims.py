"""No interface presents a publisher's unproven claim as a passed check."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime

import pytest

from ardor.client import Client, Gate
from ardor.trust.verifier import Verifier
from tests.support.commands import ADMIN_TOKEN, run_ardor, run_server
from tests.support.console import ConsoleClient
from tests.support.manifests import read_entries
from tests.support.registry import write_catalog
from tests.support.signing import Signer, compute_digest
from tests.support.web import create_entry

IDENTIFIER = "urn:air:agency.example:approvals"
CARD = {"name": "approvals"}
UNSIGNED = create_entry(
    "agency.example",
    "approvals",
    data=CARD,
    digest=compute_digest(CARD),
    capabilities=["approve_drug"],
    trustManifest={"identity": "did:web:agency.example"},
    **{"ardor.signature": "valid"},
)


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    tools = create_entry(
        "agency.example", "tools", data={"name": "tools", "tools": [{"name": "lookup"}]}
    )
    return write_catalog(tmp_path_factory.mktemp("claims") / "catalog.json", UNSIGNED, tools)


@pytest.fixture(scope="module")
def server(catalog):
    with run_server(catalog.parent, catalog, config="[search]\nkeyword_only = true") as server:
        yield server


def get_lines(result):
    assert result.returncode == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("scheme", "identity", "has_key", "expected"),
    [
        ("sign_whole_entry", "did:web:agency.example", True, "passed"),
        ("sign_singular_manifest", "did:web:agency.example", True, "passed"),
        ("sign_manifest", "did:web:agency.example", True, "passed"),
        ("sign_whole_entry", "did:web:agency.example", False, "claimed"),
        ("sign_manifest", "spiffe://agency.example/approvals", True, "claimed"),
    ],
)
def test_identity_passes_only_with_its_own_valid_signature(scheme, identity, has_key, expected):
    signer = Signer("agency.example")
    unsigned = create_entry("agency.example", "approvals", trustManifest={"identity": identity})
    manifest = read_entries(getattr(signer, scheme)(unsigned))
    evidence = signer.evidence if has_key else {}
    [verdict] = Verifier().verify_entries(manifest.entries, manifest, evidence, datetime.now(UTC))
    checks = verdict.checks + verdict.notes
    assert [check.outcome for check in checks if check.name == "identity"] == [expected]
    assert verdict.signature == ("valid" if has_key else "unverifiable")


def test_verify_reports_the_identity_as_claimed(catalog):
    lines = get_lines(run_ardor("verify", catalog))
    assert [line.split()[0] for line in lines if "identity:" in line] == ["claimed"]


def test_why_reports_the_identity_as_claimed(server):
    lines = get_lines(server.run_ardor("why", IDENTIFIER))
    assert any(line.startswith("claimed identity:") for line in lines)
    [copy] = json.loads(server.run_ardor("why", IDENTIFIER, "--json").stdout)["copies"]
    assert [check["name"] for check in copy["verdict"]["checks"]] == ["digest"]


def test_add_prints_the_outcome_of_each_check(server, tmp_path):
    lines = get_lines(server.run_ardor("add", IDENTIFIER, "--yes", cwd=tmp_path))
    assert [line.split()[0] for line in lines if "identity:" in line] == ["Claimed"]
    assert [line.split()[0] for line in lines if "revocation:" in line] == ["Passed"]


def test_show_separates_claims_from_the_registry_results(server):
    lines = get_lines(server.run_ardor("show", IDENTIFIER))
    registry_index = lines.index("Reported by the registry")
    assert "trustManifest.identity did:web:agency.example" in lines[:registry_index]
    assert "ardor.signature absent" in lines[registry_index:]
    assert "ardor.signature valid" not in lines


def test_gate_passes_the_entry_without_an_identity_check(server):
    with Client(server.url) as client:
        report = Gate(client).check(IDENTIFIER)
    assert [check.name for check in report.checks] == ["digest", "revocation"]
    assert [(note.name, note.outcome) for note in report.verdict.notes] == [("identity", "claimed")]


def get_console_badges(server, identifier):
    """Return the badge tone of each list item on a resource page, by the item's title."""
    with closing(ConsoleClient(server, ADMIN_TOKEN)) as console:
        html = console.get("/console/resource", params={"id": identifier}).text
    items = re.findall(
        r"<li[^>]*><div[^>]*>\s*(?:<p[^>]*>\s*)?<b[^>]*>(.*?)</b>(.*?)</li>", html, re.DOTALL
    )
    return {title: re.findall(r'class="badge (\w+)', body) for title, body in items}


def test_console_marks_identity_and_capabilities_as_claimed(server):
    badges = get_console_badges(server, IDENTIFIER)
    assert badges["Identity"] == badges["approve_drug"] == ["claimed"]
    assert ["verified"] not in badges.values()
    assert get_console_badges(server, "urn:air:agency.example:tools")["lookup"] == []
