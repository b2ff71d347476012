"""`ardor build` and `ardor init`: from inputs to entries and artifacts."""

import json

import jsonschema
import pytest

from ardor.catalog import media
from ardor.catalog.artifacts import read_artifact
from ardor.catalog.entry import compute_digest
from tests.support.artifacts import AGENT, CARD, REPOSITORY, SKILL
from tests.support.repository import Repository

PROJECT = 'publisher = "acme.example"\nout = "site"\n'


def test_each_artifact_type_becomes_an_entry_with_a_matching_digest(repo):
    result = repo.build_site()
    entries = repo.read_entries()
    assert {name: entry["type"] for name, entry in entries.items()} == {
        "agent:rail-agent": media.A2A,
        "api:invoices": media.OPENAPI,
        "mcp:pager": media.MCP,
        "skill:pdf-forms": media.SKILL,
    }
    for name, entry in entries.items():
        assert entry["digest"] == compute_digest(repo.read_artifact(name).read_bytes())
    assert entries["mcp:pager"]["capabilities"] == ["page_on_call", "acknowledge"]
    assert json.loads(repo.read_artifact("api:invoices").read_bytes())["info"]["version"] == "2.10"
    assert repo.read_artifact("skill:pdf-forms").read_text() == SKILL
    assert repo.read_catalog("ai-catalog.json") == repo.read_catalog()
    assert ".nojekyll" in repo.read_output()
    for line in (
        "Agentmap: https://acme.example/.well-known/ard.json",
        '<link rel="ard"',
        "IN TXT",
    ):
        assert line in result.out
        assert line in (repo.site / "ard-discovery.txt").read_text()
    assert repo.run_ardor("validate", "site", "--strict").code == 0


def test_queries_come_only_from_artifact_examples(repo):
    single_example_agent = {**AGENT, "name": "Lone", "skills": AGENT["skills"][1:]}
    repo.write_files({"lone.json": single_example_agent})
    assert "mcp:pager has no representative queries" in repo.build_site().err
    queries = {
        name: entry.get("representativeQueries") for name, entry in repo.read_entries().items()
    }
    assert queries.pop("agent:rail-agent") == [
        "book a train to Lyon",
        "cancel my ticket",
        "get me to Turin by noon",
    ]
    assert set(queries.values()) == {None}


def test_output_is_independent_of_location_input_order_and_line_endings(repo, tmp_path_factory):
    repo.build_site()
    files_with_bom = {
        name: "\ufeff" + (text if isinstance(text, str) else json.dumps(text, indent=4))
        for name, text in REPOSITORY.items()
    }
    windows_files = {name: text.replace("\n", "\r\n") for name, text in files_with_bom.items()}
    other_repo = Repository(tmp_path_factory.mktemp("other"), windows_files)
    other_repo.build_site(paths=[*reversed(REPOSITORY), "pager"])
    assert other_repo.read_output() == repo.read_output()


def test_directory_search_skips_ignored_and_excluded_files(repo):
    repo.write_files(
        {
            "node_modules/x/server.json": "{broken",
            ".hidden/server.json": "{broken",
            "fixtures/server.json": "{broken",
            "tsconfig.json": "// comment",
            "chart.yaml": "{{ template",
            "data.json": [1],
            "npm-shrinkwrap.json": {"name": "app", "packages": {}},
            "ardor-catalog.toml": 'exclude = ["fixtures/"]',
        }
    )
    repo.build_site()
    assert len(repo.read_entries()) == 4
    assert "up to date" in repo.build_site().out


def test_output_directory_may_be_the_input_directory(repo):
    flags = ("build", ".", "--publisher", "acme.example", "--out", ".")
    assert repo.run_ardor(*flags).code == 0
    assert repo.run_ardor(*flags, "--check").code == 0


def test_identifier_collision_fails_and_names_both_inputs(repo):
    repo.write_files({"copy/server.json": {**CARD, "version": "2.0.0"}})
    error = repo.build_site(code=1).err
    assert "copy/server.json" in error and "pager/server.json" in error
    assert not repo.site.exists()


def test_versions_share_an_explicitly_assigned_name(repo):
    table = '[[resources]]\npath = "{}/server.json"\nname = "pager"\n'
    project = PROJECT + table.format("pager") + table.format("next")
    repo.write_files(
        {"next/server.json": {**CARD, "version": "2.0.0"}, "ardor-catalog.toml": project}
    )
    assert repo.run_ardor("build").code == 0
    assert [entry["version"] for entry in repo.read_catalog()["entries"]] == ["1.2.0", "2.0.0"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bad.json", '{"remotes": ', "malformed at line 1"),
        ("server.json", '{"name": ', "malformed at line 1"),
        ("server.json", "{}", "has no name"),
        ("SKILL.md", "# No front matter", "between lines of ---"),
        ("bad.yaml", "openapi: 3.1.0\ninfo: [", "malformed"),
        ("nan.json", json.dumps({**CARD, "name": "a/b", "n": float("nan")}), "NaN"),
        ("long.json", json.dumps({**CARD, "name": "a/b", "version": "1" * 300}), "over 256"),
    ],
)
def test_unreadable_input_is_named_and_leaves_output_unchanged(repo, name, content, cause):
    repo.build_site()
    before = repo.read_output()
    repo.write_files({f"new/{name}": content, "pager/server.json": {**CARD, "version": "9.0.0"}})
    error = repo.build_site(code=1).err
    assert f"new/{name}" in error and cause in error
    assert repo.read_output() == before


@pytest.mark.parametrize("path", ["absent.json", "other", "other/data.json"])
def test_explicit_input_without_an_artifact_fails(repo, path):
    repo.write_files({"other/data.json": {"rows": []}})
    assert path in repo.build_site(paths=["pager", path], code=1).err


def test_missing_or_invalid_flags_are_rejected(repo):
    assert repo.run_ardor("build", "pager").code == 2
    assert (
        "domain" in repo.run_ardor("build", "pager", "--publisher", "localhost", "--out", "x").err
    )


def test_project_file_overrides_entry_fields_and_inventory(repo):
    project = """
[defaults]
owner = "platform"
region = "eu"
dataClassification = "internal"

[[resources]]
path = "skills/pdf-forms"
name = "docs:forms"
display_name = "Forms"
queries = ["fill in this tax form", "which fields are empty"]
owner = "legal"
scopes = ["files:read", "files:write"]
status = "deprecated"
updated_at = 2026-05-01T11:00:00+02:00
metadata = { tier = 2 }
attestations = [{ type = "SOC2", uri = "https://acme.example/a", media_type = "application/pdf" }]
"""
    repo.write_files({"ardor-catalog.toml": "\ufeff" + project.replace("\n", "\r\n")})
    repo.build_site()
    forms = repo.read_entries()["docs:forms"]
    assert (forms["displayName"], forms["updatedAt"]) == ("Forms", "2026-05-01T09:00:00Z")
    assert forms["representativeQueries"] == ["fill in this tax form", "which fields are empty"]
    assert forms["trustManifest"]["attestations"][0]["mediaType"] == "application/pdf"
    attestation = {"type": "SOC2", "uri": "https://acme.example/a"}
    assert forms["trustManifests"] == [
        {"contributor": "did:web:acme.example", "attestations": [attestation]}
    ]
    assert forms["metadata"] == {
        "dataClassification": "internal",
        "owner": "legal",
        "region": "eu",
        "scopes": "files:read files:write",
        "status": "deprecated",
        "tier": 2,
    }
    assert repo.read_entries()["mcp:pager"]["metadata"]["owner"] == "platform"


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('path = "pager/server.json"\nqueries = ["only one"]', "resources.0.queries"),
        ('path = "pager/server.json"\nonwer = "me"', "onwer: unknown key"),
        ('path = "moved/server.json"', "moved/server.json"),
        ('path = "pager/server.json"\nupdated_at = "03/04/2026"', "a date such as 2026-03-04"),
        ('name = "nothing"', "`path`"),
        ("path = ", "not valid TOML"),
    ],
)
def test_invalid_project_file_error_names_the_cause(repo, table, cause):
    repo.write_files({"ardor-catalog.toml": f"[[resources]]\n{table}"})
    assert cause in repo.build_site(code=1).err


@pytest.mark.parametrize("timestamp", ["2026-03-04", '"2026-03-04"', "2026-03-04T01:00:00+01:00"])
def test_date_without_time_zone_is_utc(repo, timestamp):
    table = f'[[resources]]\npath = "pager/server.json"\nupdated_at = {timestamp}'
    repo.write_files({"ardor-catalog.toml": table})
    repo.build_site()
    assert repo.read_entries()["mcp:pager"]["updatedAt"] == "2026-03-04T00:00:00Z"


def test_init_writes_a_buildable_project_and_never_overwrites_one(repo):
    repo.write_files({'co"py/server.json': CARD})
    assert repo.run_ardor("init", "--publisher", "acme.example").code == 0
    assert repo.run_ardor("build").code == 0
    assert {"pager:mcp", "pager-2:mcp"} < repo.read_entries().keys()
    assert "exists" in repo.run_ardor("init", "--publisher", "other.example").err


def test_project_from_init_mints_name_then_kind_for_unlisted_inputs(repo):
    assert repo.run_ardor("init", "pager", "--publisher", "acme.example").code == 0
    repo.build_site()
    expected = {"pager:mcp", "rail-agent:agent", "invoices:api", "pdf-forms:skill"}
    assert repo.read_entries().keys() == expected


def test_every_public_artifact_builds_into_a_conforming_catalog(tmp_path, shared):
    repo, artifacts = Repository(tmp_path, {}), shared / "data/artifacts"
    assert repo.run_ardor("init", artifacts, "--publisher", "acme.example").code == 0
    schema = json.loads((shared / "spec/schemas/ai-catalog.schema.json").read_bytes())
    assert repo.run_ardor("build").code == 0
    assert len(repo.read_entries()) == len(list(artifacts.glob("*__*")))
    jsonschema.validate(repo.read_catalog(), schema)
    for options in ((), ("--key", repo.generate_key())):
        assert repo.run_ardor("build", *options).code == 0
        assert repo.run_ardor("validate", "site", "--strict").code == 0
        jsonschema.validate(repo.read_catalog("ai-catalog.json"), schema)


def test_skill_that_clients_reject_produces_a_note(repo):
    assert "will not install" not in repo.build_site().err
    repo.write_files({"other/SKILL.md": SKILL, "other/aux.txt": "a Windows device name"})
    assert "will not install it: the skill's archive" in repo.build_site(paths=["other"]).err


def test_number_that_rfc_8785_cannot_represent_fails_an_unsigned_build(repo):
    repo.write_files({"ardor-catalog.toml": f"[defaults]\nmetadata = {{ account = {2**60} }}"})
    assert "RFC 8785 cannot represent the member 'account'" in repo.build_site(code=1).err


@pytest.mark.parametrize("path", ["pager/server.json", "api/invoices.yaml"])
def test_version_override_is_written_to_the_artifact_too(repo, path):
    table = f'[[resources]]\npath = "{path}"\nname = "ops/a"\nversion = "7.0.0"'
    repo.write_files({"ardor-catalog.toml": table})
    repo.build_site()
    assert read_artifact(repo.read_artifact("ops/a").read_bytes()).version == "7.0.0"
    assert repo.read_entries()["ops/a"]["version"] == "7.0.0"


def test_headers_file_sets_the_media_type_unless_the_site_has_its_own(repo):
    repo.build_site()
    headers = (repo.site / "_headers").read_text()
    for name in ("ard.json", "ai-catalog.json"):
        assert f"/.well-known/{name}\n  Content-Type: application/ai-catalog+json\n" in headers
    repo.write_files({"site/_headers": "/*\n  X-Frame-Options: DENY"})
    repo.build_site("--check")
    repo.build_site()
    assert "DENY" in (repo.site / "_headers").read_text()


def test_built_entries_have_the_members_that_the_spec_requires(repo):
    repo.write_files({"plain/SKILL.md": "---\nname: plain\ndescription: Has no version.\n---\n"})
    assert '<link rel="ai-catalog"' in repo.build_site("--key", repo.generate_key()).out
    catalog = repo.read_catalog("ai-catalog.json")
    assert (catalog["specVersion"], len(catalog["entries"])) == ("1.0", 5)
    for entry in catalog["entries"]:
        assert entry.keys() >= {"identifier", "displayName", "type", "url"} and "data" not in entry
        [manifest] = entry["trustManifests"]
        assert manifest["signature"]["signer"] == manifest["contributor"] == "did:web:acme.example"
        assert manifest["subject"].get("version") == entry.get("version")
