import io
import json
import tarfile
import zipfile

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.catalog.artifacts import (
    MAX_PART_DESCRIPTION_LENGTH,
    Endpoint,
    extract_parts,
    read_artifact,
)
from ardor.catalog.entry import ArtifactPart
from ardor.catalog.safe_yaml import parse_yaml
from ardor.errors import InvalidArgument
from tests.support.artifacts import AGENT, API, CARD, SKILL, create_json_strategy

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{index + 1}: &a{index + 1} [*a{index}, *a{index}]\n" for index in range(60)
)
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(
    f"a{index + 1}: &a{index + 1} [*a{index}]\n" for index in range(500)
)

MEMBER_NAMES = (
    "name tools skills info paths get remotes transport serverInfo examples tags servers url"
)
TYPES = st.sampled_from([media.MCP, media.A2A, media.SKILL, media.OPENAPI])


def test_server_card_yields_endpoints_and_tools():
    card = read_artifact(json.dumps(CARD).encode())
    assert (card.type, card.name, card.title) == (media.MCP, "example.acme/pager", "Pager")
    assert card.version == "1.2.0"
    assert card.endpoints == (Endpoint("https://mcp.acme.example/pager", "streamable-http"),)
    assert card.parts[0] == ArtifactPart("page_on_call", "Wake the engineer who is on call.")


def test_legacy_card_reads_server_info():
    card = read_artifact(
        {
            "version": "1.0",
            "serverInfo": {"name": "pager", "version": "3.1.0", "description": "Pages people."},
            "transport": {"type": "sse", "endpoint": "https://acme.example/sse"},
            "tools": ["page", {"name": "ack"}, {"description": "nameless"}, None],
        }
    )
    assert (card.name, card.version, card.description) == ("pager", "3.1.0", "Pages people.")
    assert card.endpoints == (Endpoint("https://acme.example/sse", "sse"),)
    assert [part.name for part in card.parts] == ["page", "ack"]


def test_agent_card_examples_exclude_json_payloads():
    agent = read_artifact(AGENT)
    assert agent.type == media.A2A
    assert agent.tags == ("travel", "rail", "refunds")
    assert agent.parts[0].examples == ("book a train to Lyon", "get me to Turin by noon")
    assert agent.endpoints == (Endpoint("https://agents.acme.example/rail", "JSONRPC"),)


def test_legacy_agent_card_lists_its_main_url_first():
    agent = read_artifact(
        {
            "name": "Rail",
            "skills": [],
            "url": "https://acme.example/rest",
            "preferredTransport": "HTTP+JSON",
            "additionalInterfaces": [{"url": "acme.example:443", "transport": "GRPC"}],
        }
    )
    assert [endpoint.transport for endpoint in agent.endpoints] == ["HTTP+JSON", "GRPC"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_encoding_and_line_endings_do_not_change_the_result(encoding, line_end):
    for source in (SKILL, API, json.dumps(CARD, indent=2)):
        content = source.replace("\n", line_end).encode(encoding)
        assert read_artifact(content) == read_artifact(source.encode())


def test_skill_is_read_from_front_matter():
    skill = read_artifact(SKILL.encode())
    assert (skill.type, skill.name, skill.version) == (media.SKILL, "pdf-forms", "1.10")
    assert skill.description == "Fill in PDF forms and check them."


def test_skill_is_read_from_zip_and_gzip_archives():
    zip_buffer, tar_buffer = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zip_buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("SKILL.md", SKILL)
    with tarfile.open(fileobj=tar_buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo("./SKILL.md")
        member.size = len(SKILL.encode())
        archive.addfile(member, io.BytesIO(SKILL.encode()))
    for packaging, content in (("zip", zip_buffer.getvalue()), ("gzip", tar_buffer.getvalue())):
        skill = read_artifact(content)
        assert (skill.type, skill.name) == (f"application/agent-skills+{packaging}", "pdf-forms")
        with pytest.raises(InvalidArgument, match="no readable SKILL"):
            read_artifact(content[:40])


def test_openapi_yaml_and_json_are_equivalent():
    api = read_artifact(API.encode())
    assert (api.type, api.name, api.version) == (media.OPENAPI, "Invoices", "2.10")
    assert api.parts == (
        ArtifactPart("listInvoices", "List unpaid invoices"),
        ArtifactPart("POST /invoices", "Send an invoice to a customer"),
    )
    assert read_artifact(json.dumps(api.document).encode()) == api
    assert read_artifact(f"---\n{API}".encode(), "application/vnd.oai.openapi") == api


def test_yaml_scalars_follow_json():
    source = "a: no\nb: 2026-05-01\n200: 1.5\nd: ~\ne: True\nf: '7'\ng: 010\nh: !!python/name:id x"
    expected = {"a": "no", "b": "2026-05-01", "200": 1.5, "d": None, "e": True, "f": "7"}
    assert parse_yaml(source) == {**expected, "g": "010", "h": "x"}


def test_yaml_aliases_and_merge_keys_match_pyyaml():
    source = "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: [*a]"
    assert parse_yaml(source) == yaml.safe_load(source)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ALIAS_BOMB.encode(), "aliases are expanded"),
        (ALIAS_CHAIN.encode(), "nests over"),
        (b"a: &a [*a]", "alias 'a'"),
        (b"a: " + b"[" * 500_000, "nests over|nesting depth"),
        (b"- " * 500_000, "nests over"),
        (b"[" * 500_000, "nests too deeply"),
        (b"? [a]\n: b", "key that is not a string"),
        (b"a: 1\n---\nb: 2", "several documents"),
        (b'{"name": "x",\n "tools": }', "line 2, column 11"),
        (b"---\nname: a\nno colon here\nversion: 1\n---\n", "line 4"),
        ("name: café".encode("cp1252"), "not UTF-8"),
        (b"a: !%ed%a0%80 x", "not UTF-8|malformed"),
        (b"  \n", "empty"),
        (b"// Our card\n{}", "a comment"),
        (b"<!doctype html><p>Not found", "is not an MCP server card"),
        (b'{"name": "@acme.dev/tool", "version": "1", "description": "npm"}', "is not an MCP"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_artifact_error_names_the_cause(content, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read_artifact(content)


def test_summary_part_is_added_only_for_new_text():
    entry = {"type": "mcp-server+json", "data": CARD}
    assert extract_parts(entry)[0] == ArtifactPart("Pager", CARD["description"])
    described = {**entry, "description": f"{CARD['description']} And more."}
    assert [part.name for part in extract_parts(described)] == ["page_on_call", "acknowledge"]


def test_parts_come_from_fetched_bytes_unless_invalid():
    entry = {"type": media.OPENAPI, "url": "https://acme.example/api.yaml"}
    assert "listInvoices" in [part.name for part in extract_parts(entry, API.encode())]
    assert (
        extract_parts(entry) == extract_parts(entry, b"<html>") == extract_parts(entry, b"{") == ()
    )


def test_parts_are_bounded_and_serializable():
    tools = [{"name": f"t{index}\ud800", "description": "x" * 5000} for index in range(1000)]
    parts = extract_parts({"type": media.MCP, "data": {"tools": tools}})
    assert len(parts) == len(tools)
    assert len(parts[0].description) == MAX_PART_DESCRIPTION_LENGTH
    assert msgspec.json.decode(msgspec.json.encode(parts))[0][0] == "t0?"


def test_public_artifact_types_are_detected(shared):
    types = {"a2a": media.A2A, "mcp": media.MCP, "ski": media.SKILL}
    files = sorted((shared / "data/artifacts").glob("*__*"))
    assert files
    for file in files:
        artifact = read_artifact(file.read_bytes())
        assert artifact.type == types[file.name[:3]]
        assert artifact.name and artifact.description


@given(
    st.dictionaries(
        st.sampled_from(MEMBER_NAMES.split()), create_json_strategy(MEMBER_NAMES.split())
    ),
    TYPES,
)
def test_any_object_can_be_read_as_any_type(document, type):
    assert read_artifact(document, type).type == type
    assert msgspec.json.encode(read_artifact(document, type).tools)


@given(st.binary() | st.text("-:&*[]{}<?!|\n a1'").map(str.encode), st.none() | TYPES)
def test_arbitrary_bytes_raise_only_invalid_argument(content, type):
    try:
        assert isinstance(read_artifact(content, type).document, dict)
    except InvalidArgument:
        assert extract_parts({"type": type}, content) == ()
