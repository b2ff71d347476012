"""Filter matching: media type aliases, paths and JSON-LD prefixes."""

import pytest

from ardor.catalog import media
from ardor.catalog.filters import extract_field_values, is_filter_match, parse_conditions
from ardor.catalog.serialization import ARD_NAMESPACE
from ardor.errors import InvalidArgument
from tests.support.manifests import ABSENT, create_entry, create_inline_catalog, read_entries

ALIASES = {
    media.MCP: ["mcp-server-card+json", "mcp-server+json", "application/vnd.mcp.server+json"],
    media.A2A: ["a2a-agent-card+json", " Application/A2A-Agent-Card+JSON; charset=utf-8"],
    media.SKILL: ["ai-skill+md", 'text/markdown; profile="urn:air:agent-skills"', "ai-skill"],
    media.OPENAPI: ["application/vnd.oai.openapi+json;version=3.1", "openapi+json"],
    media.REGISTRY: ["application/ai-registry"],
    media.CATALOG: ["application/ai-catalog"],
}
VOCABULARY = "https://vocabulary.example/ns#"


def is_match(published, filter, context=None, **root):
    entry = read_entries(published, **root).entries[-1]
    return is_filter_match(
        extract_field_values(entry.document, entry.host), parse_conditions(filter, context)
    )


@pytest.mark.parametrize("canonical", ALIASES)
def test_type_alias_matches_only_its_canonical_type(canonical):
    for published in [canonical, *ALIASES[canonical]]:
        assert media.canonicalize_type(published) == canonical
        for media_type, aliases in ALIASES.items():
            for requested in [media_type, *aliases]:
                assert is_match(create_entry(type=published), {"type": [requested]}) == (
                    media_type == canonical
                )


@pytest.mark.parametrize("packaging", ["md", "json", "zip", "gzip"])
def test_generic_skill_type_matches_every_packaging(packaging):
    skill = create_entry(type=f"application/agent-skills+{packaging}")
    assert is_match(skill, {"type": "application/ai-skill"})
    assert is_match(skill, {"type": media.SKILL}) == (packaging == "md")


def test_plain_markdown_is_not_a_skill():
    assert not is_match(create_entry(type="text/markdown"), {"type": "ai-skill"})


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({"tags": ["nope", "ops"]}, True),
        ({"tags": "ops", "metadata.tier": 3}, False),
        ({"metadata.tier": "2"}, True),
        ({"metadata.tier": 2.0}, True),
        ({"metadata.free": "true"}, True),
        ({"metadata.free": 1}, False),
        ({"trustManifest.attestations.type": "HIPAA"}, True),
        ({"publisher": "ACME.example"}, True),
        ({"identifier": "urn:ai:Acme.example:pager"}, True),
        ({"host.displayName": "Acme"}, True),
        ({"custom.deep": "value"}, True),
        ({"absent": "value"}, False),
    ],
)
def test_filter_matches_values_by_dotted_path(filter, expected):
    claims = [{"type": kind, "uri": "https://a.example/"} for kind in ("SOC2", "HIPAA")]
    published = create_entry(
        tags=["ops", "alerts"],
        metadata={"tier": 2, "free": True},
        trustManifest={"identity": "did:web:acme.example", "attestations": claims},
        custom=[{"deep": ["value"]}],
    )
    assert is_match(published, filter, host={"displayName": "Acme"}) == expected


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({"$.tags[*]": "ops"}, True),
        ({"$.tags.*": "ops"}, True),
        ({"$.tags": "ops"}, False),
        ({"$.metadata.*": 2}, True),
        ({"$.metadata.tier": "2"}, False),
        ({"$.metadata.tier": 2.0}, True),
        ({"$.type": "application/mcp-server+json"}, True),
        ({"$.type": media.MCP}, False),
        ({"$.identifier": "urn:air:acme.example:pager"}, True),
        ({"$.publisher.identifier": "did:web:parent.example"}, True),
        ({"$.publisher": "acme.example"}, False),
        ({"publisher": "did:web:parent.example"}, False),
        ({"publisher": "acme.example"}, True),
        ({"$.host.displayName": "Acme"}, False),
        ({"$['com.example.rating']": "high"}, True),
        ({"com.example.rating": "high"}, True),
        ({"$.com.example.rating": "high"}, False),
        ({"$['ard:tags'][*]": "ops", "ard:mediaType": media.MCP}, True),
        ({"$.trustManifests.attestations.type": "SOC2"}, False),
        (
            {
                "$.trustManifests[*].contributor": "did:web:acme.example",
                "$.trustManifests[*].attestations[*].type": "SOC2",
            },
            True,
        ),
    ],
)
def test_path_key_selects_nodes_and_compares_json_values(filter, expected):
    attestation = {"type": "SOC2", "uri": "https://auditor.example/"}
    published = create_entry(
        type="application/mcp-server+json",
        tags=["ops"],
        metadata={"tier": 2},
        publisher={"identifier": "did:web:parent.example", "displayName": "Parent"},
        trustManifests=[
            {"contributor": "did:web:acme.example"},
            {"contributor": "did:web:auditor.example", "attestations": [attestation]},
        ],
        **{"com.example.rating": "high"},
    )
    assert is_match(published, filter, host={"displayName": "Acme"}) == expected


def test_only_the_first_segment_of_a_path_key_is_a_term():
    published = create_entry(**{"@context": {"b": VOCABULARY}, "b:plan": [{"b:tier": "gold"}]})
    assert is_match(published, {"$['a:plan'][*]['b:tier']": "gold"}, {"a": VOCABULARY})
    assert not is_match(published, {"$['a:plan'][*]['a:tier']": "gold"}, {"a": VOCABULARY})
    assert is_match(published, {"$.plan[*].*": "gold"}, {"plan": f"{VOCABULARY}plan"})


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("$", "must start with a member name"),
        ("$.*", "must start with a member name"),
        ("$.okf:taxonomy", "not a valid JSONPath"),
        ("$['tags'", "not a valid JSONPath"),
        ("$.tags ", "not a valid JSONPath"),
        ("$.a[?" + "(" * 1000, "not a valid JSONPath"),
        ("$..type", "outside the ARD Filter Path Profile"),
        ("$.tags[0]", "outside the ARD Filter Path Profile"),
        ("$.tags[0:2]", "outside the ARD Filter Path Profile"),
        ("$['tags','capabilities']", "outside the ARD Filter Path Profile"),
        ("$.trustManifests[?@.contributor=='a'].type", "outside the ARD Filter Path Profile"),
        ("$.ardor.*", "must name a member of `ardor`"),
    ],
)
def test_unsupported_path_key_is_rejected(key, cause):
    with pytest.raises(InvalidArgument, match=cause):
        parse_conditions({key: "x"})


def test_prefixes_match_by_namespace():
    published = create_entry(**{"@context": {"b": VOCABULARY}, "b:tier": "gold"})
    assert is_match(published, {"a:tier": "gold"}, {"a": VOCABULARY})
    assert is_match(published, {f"{VOCABULARY}tier": "gold"})
    assert not is_match(published, {"b:tier": "gold"}, {"b": "https://other.example/#"})


def test_entry_inherits_manifest_prefixes():
    root = {"@context": ["https://remote.example/context", {"b": VOCABULARY}]}
    inner = create_entry(**{"b:tier": {"@value": "gold"}})
    for published in (inner, create_inline_catalog("bundle", inner)):
        assert is_match(published, {"a:tier": "gold"}, {"a": VOCABULARY}, **root)


def test_metadata_paths_are_not_expanded():
    published = create_entry(**{"@context": {"b": VOCABULARY}, "metadata": {"b:tier": "gold"}})
    assert is_match(published, {"metadata.b:tier": "gold"}, {"b": VOCABULARY})
    assert not is_match(published, {"metadata.a:tier": "gold"}, {"a": VOCABULARY})


def test_prefixed_core_member_is_recognized():
    published = create_entry(
        displayName=ABSENT, **{"@context": {"x": ARD_NAMESPACE}, "x:displayName": "Bell"}
    )
    assert read_entries(published).entries[0].document["displayName"] == "Bell"


@pytest.mark.parametrize(
    ("members", "filter"),
    [
        ({"ardor.signature": "valid"}, {"ardor.signature": "valid"}),
        ({f"{ARD_NAMESPACE}ardor": {"signature": "valid"}}, {"ardor.signature": "valid"}),
        ({"@context": {"x": "ardor"}, "x": {"signature": "valid"}}, {"ardor.signature": "valid"}),
        ({f"{ARD_NAMESPACE}ardor": {"signature": "valid"}}, {"$.ardor.signature": "valid"}),
        ({"ardor.signature": "valid"}, {"$.ardor.signature": "valid"}),
        ({"ard:identifier": "urn:air:bank.example:x"}, {"$.identifier": "urn:air:bank.example:x"}),
        ({"publisher": "bank.example"}, {"publisher": "bank.example"}),
        ({"publisher": {"@value": "bank.example"}}, {"publisher": "bank.example"}),
    ],
)
def test_publisher_cannot_spoof_derived_fields(members, filter):
    assert not is_match(create_entry(**members), filter)


@pytest.mark.parametrize(
    "members",
    [
        {"metadata": {"k" * 50_000: dict.fromkeys(map(str, range(2000)), 1)}},
        {"@context": {"a": "k" * 50_000}, **{f"a:{index}": 1 for index in range(2000)}},
    ],
)
def test_long_name_is_not_copied_for_each_nested_member(members):
    [entry] = read_entries(create_entry(**members)).entries
    assert sum(len(path[0] or "") for path, _ in extract_field_values(entry.document)) < 50_000


@pytest.mark.parametrize("key", ["k" * 1025, ".".join("a" * 100)])
def test_overlong_filter_path_is_rejected(key):
    with pytest.raises(InvalidArgument, match="1,024"):
        parse_conditions({key: 1}, {"a": VOCABULARY})
