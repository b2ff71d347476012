"""Manifest parsing: nesting, versions, limits, positions and arbitrary input."""

import copy
import json

import jsonschema
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.catalog.filters import extract_field_values
from ardor.catalog.manifest import read_document, read_manifest
from ardor.catalog.serialization import CORE_MEMBERS, PointerLocator
from ardor.config import Limits
from tests.support.artifacts import create_json_strategy
from tests.support.manifests import (
    ABSENT,
    create_entry,
    create_inline_catalog,
    encode_manifest,
    get_finding_codes,
    read_entries,
)

MEMBERS = [*sorted(CORE_MEMBERS), "@context", "entries", "host", "mediaType", "identity"]
VALUES = create_json_strategy(
    MEMBERS, [media.CATALOG, "urn:air:acme.example:x", "//[", "http://\t"]
)
CHANGES = st.dictionaries(st.sampled_from(MEMBERS), VALUES, max_size=3)

TRUST_MANIFEST = {
    "identity": "did:web:acme.example",
    "identityType": "did",
    "trustSchema": {
        "identifier": "urn:trust:acme",
        "version": "1",
        "governanceUri": "https://acme.example/rules",
        "verificationMethods": ["did"],
    },
    "attestations": [
        {"type": "SOC2", "uri": "https://a.example/", "mediaType": "a/b", "digest": ""}
    ],
    "provenance": [{"relation": "copiedFrom", "sourceId": "x", "sourceDigest": ""}],
    "signature": "a..b",
}
FULL_MANIFEST = {
    "specVersion": "1.0",
    "host": {
        "displayName": "Acme",
        "identifier": "x",
        "logoUrl": "a:b",
        "trustManifest": TRUST_MANIFEST,
    },
    "entries": [
        create_entry(
            tags=["a"], version="1", metadata={"a": 1}, trustManifest=copy.deepcopy(TRUST_MANIFEST)
        )
    ],
}


def get_entry_names(manifest):
    return [entry.identifier.name for entry in manifest.entries]


def test_inline_entries_follow_their_parents_and_inherit_the_host():
    host = {"displayName": "Acme"}
    manifest = read_entries(
        create_inline_catalog("bundle", create_entry("inner")), create_entry("outer"), host=host
    )
    bundle, _, inner = manifest.entries
    assert get_entry_names(manifest) == ["bundle", "outer", "inner"]
    assert (inner.depth, inner.host, inner.pointer) == (1, host, "/entries/0/data/entries/0")
    assert bundle.document["data"]["entries"] == []
    assert bundle.members == (("urn:air:acme.example:inner", ""),)


def test_parent_entry_takes_precedence_over_a_nested_one():
    manifest = read_entries(
        create_inline_catalog("bundle", create_entry(displayName="Inner")), create_entry()
    )
    assert manifest.entries[1].document["displayName"] == "Pager"
    assert get_finding_codes(manifest) == ["entry-overridden"]
    assert not manifest.errors


def test_nesting_stops_at_the_limit():
    nested = create_entry("leaf")
    for level in range(6, 0, -1):
        nested = create_inline_catalog(f"c{level}", nested)
    manifest = read_entries(nested)
    assert get_entry_names(manifest) == ["c1", "c2", "c3", "c4", "c5"]
    assert get_finding_codes(manifest) == ["nesting-too-deep"]


def test_invalid_inline_catalog_keeps_its_entry():
    manifest = read_entries(
        create_entry(type=media.CATALOG, url=ABSENT, data={"app": "shop"}), create_entry("other")
    )
    assert get_entry_names(manifest) == ["pager", "other"]
    assert get_finding_codes(manifest) == ["nested-not-catalog"]


def test_versions_may_share_an_identifier():
    manifest = read_entries(
        create_entry(version="1.0.0"), create_entry(version="2.0.0"), create_entry(version="1.0.0")
    )
    assert [entry.version for entry in manifest.entries] == ["1.0.0", "2.0.0"]
    assert get_finding_codes(manifest) == ["repeated-entry"]


def test_publishers_compare_in_lowercase_and_names_exactly():
    spellings = ["urn:air:acme.example:x", "urn:air:ACME.example:x", "urn:air:acme.example:X"]
    manifest = read_entries(*(create_entry(identifier=spelling) for spelling in spellings))
    assert get_entry_names(manifest) == ["x", "X"]


@pytest.mark.parametrize("limit", [{"manifest_bytes": 500}, {"manifest_entries": 2}])
def test_manifest_over_a_limit_is_rejected_naming_the_setting(limit):
    raw = encode_manifest(create_inline_catalog("bundle", create_entry("a"), create_entry("b")))
    manifest = read_manifest(raw, limits=Limits(**limit))
    assert not manifest.is_readable
    assert f"limits.{next(iter(limit))}" in manifest.errors[0].message


@pytest.mark.parametrize(
    ("data", "setting"),
    [({"a": "x" * 2000}, "entry_bytes"), ({"a": [[[[[[1]]]]]]}, "entry_depth")],
)
def test_only_the_entry_over_a_limit_is_rejected(data, setting):
    raw = encode_manifest(create_entry(url=ABSENT, data=data), create_entry("small"))
    manifest = read_manifest(raw, limits=Limits(entry_bytes=1000, entry_depth=5))
    assert get_entry_names(manifest) == ["small"]
    assert f"limits.{setting}" in manifest.errors[0].message


def test_too_many_values_are_rejected_before_parsing():
    [error] = read_manifest(b'{"entries": [' + b"{}," * 6_000_000).errors
    assert "more values than limits.manifest_bytes" in error.message


def test_nesting_near_the_recursion_limit_is_rejected():
    host = {"displayName": "Acme", "trustManifest": "DEEP"}
    raw = encode_manifest(create_entry(tags="DEEP", updatedAt="DEEP", x="DEEP"), host=host)
    for depth in range(800, 1010):
        manifest = read_manifest(raw.replace(b'"DEEP"', b"[" * depth + b"]" * depth))
        assert manifest.errors
        assert not manifest.entries


def test_deeply_nested_host_is_ignored():
    nested_value = json.loads("[" * 500 + "]" * 500)
    manifest = read_entries(
        create_entry(), host={"displayName": "Acme", "trustManifest": {"x": nested_value}}
    )
    assert manifest.entries[0].host is None
    assert "host-shape" in get_finding_codes(manifest)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_finding_position_points_at_its_value(line_end):
    lines = (
        encode_manifest(create_entry("a"), create_entry(updatedAt="2026-05-01"))
        .decode()
        .split("\n")
    )
    [finding] = read_manifest(line_end.join(lines).encode("utf-8-sig")).findings
    assert lines[finding.line - 1][finding.column - 1 :] == '"2026-05-01"'


def test_syntax_error_has_a_position():
    [error] = read_manifest(b'{\n  "entries": [\n    {"a" 1}\n  ]\n}').findings
    assert (error.line, error.column) == (3, 10)


def test_duplicate_member_is_reported():
    raw = encode_manifest(create_entry()).replace(
        b'"displayName"', b'"displayName": "A", "displayName"'
    )
    manifest = read_manifest(raw)
    assert get_finding_codes(manifest) == ["repeated-member"]
    assert manifest.entries[0].document["displayName"] == "Pager"


def iter_pointers(value, pointer=""):
    yield pointer, value
    if isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            token = str(name).replace("~", "~0").replace("/", "~1")
            yield from iter_pointers(child, f"{pointer}/{token}")


@given(create_json_strategy(["a/b", "~", "", "]"]), st.sampled_from([None, 0, 2]))
def test_every_pointer_is_located(value, indent):
    text = json.dumps(value, indent=indent)
    for pointer, expected in iter_pointers(value):
        line, column = PointerLocator(text).get_position(pointer)
        rest = "\n".join(text.split("\n")[line - 1 :])[column - 1 :]
        assert json.dumps(json.JSONDecoder().raw_decode(rest)[0]) == json.dumps(expected)


MEMBERS += ["attestations", "provenance", "identityType", "info", "a:b"]


@settings(max_examples=200)
@given(CHANGES, CHANGES, st.booleans())
def test_accepted_entries_can_be_stored_indexed_and_reread(changes, root, inline):
    changed = {**create_entry(), **changes}
    document = {
        **root,
        "entries": [create_inline_catalog("bundle", changed) if inline else changed],
    }
    manifest = read_manifest(json.dumps(document).encode())
    assert manifest.entries or manifest.errors
    for entry in manifest.entries:
        assert entry.key in {text for _, text in extract_field_values(entry.document, entry.host)}
        stored = msgspec.json.decode(msgspec.json.encode(entry.document))
        assert read_document({"entries": [stored]}).entries[0].document == entry.document


@given(st.binary() | VALUES.map(lambda value: json.dumps(value).encode()))
def test_arbitrary_bytes_never_raise(raw):
    manifest = read_manifest(raw)
    assert manifest.is_readable or manifest.errors


@given(st.data())
def test_corrupt_manifest_never_raises(data):
    raw = bytearray(encode_manifest(create_inline_catalog("bundle", create_entry(tags=1))))
    for index in data.draw(st.lists(st.integers(0, len(raw) - 1), min_size=1, max_size=3)):
        raw[index] = data.draw(st.integers(0, 255))
    manifest = read_manifest(bytes(raw))
    assert manifest.is_readable or manifest.errors


def test_official_schema_violations_are_reported(shared):
    schema = json.loads((shared / "spec/schemas/ai-catalog.schema.json").read_bytes())
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(FULL_MANIFEST)
    assert read_document(FULL_MANIFEST, "ai-catalog.json").findings == []
    missed_violations = []
    for pointer, value in list(iter_pointers(FULL_MANIFEST))[1:]:
        extended = {**value, "extra": {}} if isinstance(value, dict) else "other text"
        for replacement in (ABSENT, None, 7, [7], {}, extended):
            changed = replace_at_pointer(FULL_MANIFEST, pointer, replacement)
            findings = read_document(changed, "ai-catalog.json").findings
            if not findings and not validator.is_valid(changed):
                missed_violations.append((pointer, replacement))
    assert missed_violations == []


def replace_at_pointer(document, pointer, replacement):
    parent = root = copy.deepcopy(document)
    *tokens, last = (int(token) if token.isdigit() else token for token in pointer.split("/")[1:])
    for token in tokens:
        parent = parent[token]
    if replacement is ABSENT:
        del parent[last]
    else:
        parent[last] = replacement
    return root


@pytest.mark.parametrize("note", ["x" * 20_000, "\ud800"])
def test_unstorable_context_is_ignored(note):
    manifest = read_entries(
        create_entry(), **{"@context": {"a": "https://ns.example/", "note": note}}
    )
    assert "wrong-type" in get_finding_codes(manifest)
    assert "@context" not in manifest.entries[0].document


@pytest.mark.parametrize(
    ("text", "expected_fix"),
    [
        ('{"a": 1 "entries": []}', "Add a comma"),
        ('{"entries": [1,]}', "Remove the comma"),
        ('{"entries": [1}, "a": 1}', "Correct the brackets"),
        ('{"entries" []}', "Add a colon"),
        ("{entries: []}", "Put the name in double quotes"),
        ('{"entries": [True]}', "Write a JSON value"),
        ('{"a": "b\n", "entries": []}', "Close the string"),
        ('{"a": "C:\\d", "entries": []}', "Write a backslash"),
        ('{"entries": []} x', "Remove the text"),
        ('{"entries": [', "Add the missing end"),
        ('{"entries": [] // none\n}', "Remove the comment"),
    ],
)
def test_syntax_error_has_a_fix_for_its_cause(text, expected_fix):
    [finding] = read_manifest(text.encode()).findings
    assert finding.fix.startswith(expected_fix)
