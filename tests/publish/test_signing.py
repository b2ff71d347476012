"""Keys, signing, and `ardor keys`."""

import json
from datetime import UTC, datetime, timedelta

import jsonschema
import pytest
import rfc8785
from joserfc import jwk, jws

from ardor.catalog.manifest import read_manifest
from ardor.errors import InvalidArgument
from ardor.publish.signing import (
    KEY_VARIABLE,
    build_did_document,
    convert_to_v09,
    create_key_file,
    generate_key,
    load_signing_key,
    sign_catalog,
    strip_signatures,
)
from ardor.settings import TrustSettings
from ardor.trust.verifier import Verifier
from tests.support.commands import run_ardor
from tests.support.signing import compute_digest
from tests.support.web import create_entry, create_manifest

NOW = datetime(2027, 1, 1, tzinfo=UTC)
EXPIRY = NOW + timedelta(days=30)
KEY = generate_key()
CARD_URL, CARD = "https://acme.example/card.json", b'{"name": "pager"}'
ATTESTATION = {
    "type": "SOC2",
    "uri": "https://acme.example/soc2.pdf",
    "mediaType": "application/pdf",
}
CATALOG = create_manifest(
    create_entry(
        "acme.example", "pager", url=CARD_URL, digest=compute_digest(CARD), version="1.0.0"
    ),
    create_entry(
        "acme.example",
        "meteo",
        description="Météo",
        data={"n": 1.0},
        digest=compute_digest({"n": 1.0}),
        trustManifest={
            "identity": "did:web:acme.example",
            "identityType": "did",
            "attestations": [ATTESTATION],
        },
    ),
    host={"displayName": "Acme"},
)

parametrize_format = pytest.mark.parametrize("is_v09", [False, True])


def build_signed_catalog(is_v09=False, key=KEY, root=CATALOG):
    catalog = sign_catalog(root, "acme.example", key, now=NOW, expires_at=EXPIRY)
    return convert_to_v09(catalog) if is_v09 else catalog


def verify_catalog(root, key=KEY, now=NOW, settings=None):
    manifest = read_manifest(json.dumps(root).encode())
    did_document = json.dumps(build_did_document("acme.example", key)).encode()
    evidence = {CARD_URL: CARD, "https://acme.example/.well-known/did.json": did_document}
    return Verifier(settings).verify_entries(manifest.entries, manifest, evidence, now)


def get_signature_states(*args, **options):
    return [verdict.signature for verdict in verify_catalog(*args, **options)]


@parametrize_format
def test_signed_catalog_verifies_until_it_expires(is_v09):
    for verdict in verify_catalog(build_signed_catalog(is_v09)):
        assert (verdict.signature, verdict.digest) == ("valid", "matches")
        assert (verdict.covers_entry, verdict.signed_at) == (True, NOW)
        assert {check.outcome for check in (*verdict.checks, *verdict.notes)} == {"passed"}
        assert verdict.get_next_expiry(NOW) == EXPIRY
    assert get_signature_states(build_signed_catalog(is_v09), now=EXPIRY) == ["invalid", "invalid"]


@parametrize_format
def test_edit_invalidates_only_the_edited_entry(is_v09):
    root = build_signed_catalog(is_v09)
    root["entries"][1]["description"] = "Something else"
    assert get_signature_states(root) == ["valid", "invalid"]


@parametrize_format
def test_stripping_the_expiry_invalidates_the_entry(is_v09):
    root = build_signed_catalog(is_v09)
    root.pop("signature", None)
    del root["entries"][0]["trustManifests"]
    assert get_signature_states(root) == ["invalid", "valid"]


def test_v09_file_conforms_to_the_v09_schema(shared):
    schema = json.loads((shared / "spec/schemas/ai-catalog.schema.json").read_text())
    jsonschema.validate(build_signed_catalog(is_v09=True), schema)
    assert build_signed_catalog(is_v09=True)["entries"] == build_signed_catalog()["entries"]


def test_joserfc_accepts_the_catalog_signature():
    root = build_signed_catalog()
    token = root["signature"].pop("jws")
    [method] = build_did_document("acme.example", KEY)["verificationMethod"]
    key = jwk.import_key(method["publicKeyJwk"])
    verified = jws.deserialize_compact(token, key, ["ES256"], payload=rfc8785.dumps(root))
    assert verified.headers() == {"alg": "ES256", "kid": method["id"], "typ": "ai-catalog+jws"}


@parametrize_format
def test_signing_is_deterministic_and_reversible(is_v09):
    before = json.dumps(CATALOG)
    assert json.dumps(build_signed_catalog(is_v09)) == json.dumps(build_signed_catalog(is_v09))
    assert (
        json.dumps(strip_signatures(build_signed_catalog(is_v09))) == before == json.dumps(CATALOG)
    )
    assert build_signed_catalog(
        is_v09, root=build_signed_catalog(key=generate_key())
    ) == build_signed_catalog(is_v09)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (
            create_entry("other.example", "a", digest="sha256:0"),
            "cannot sign for urn:air:other.example",
        ),
        (create_entry("acme.example", "a"), "needs a `digest`"),
        (
            create_entry("acme.example", "a", digest="sha256:0", metadata={"n": 2**60}),
            "a contains a number",
        ),
    ],
)
def test_unsignable_entry_is_rejected_with_the_cause(item, message):
    with pytest.raises(InvalidArgument, match=message):
        build_signed_catalog(root=create_manifest(item))


def test_previous_key_verifies_until_it_is_retired():
    rotated_key = KEY.rotate_key()
    assert get_signature_states(build_signed_catalog(), rotated_key) == get_signature_states(
        build_signed_catalog(key=rotated_key), rotated_key
    )
    assert get_signature_states(build_signed_catalog(), rotated_key) == ["valid", "valid"]
    assert get_signature_states(build_signed_catalog(), rotated_key.retire_key(KEY.name)) == [
        "invalid",
        "invalid",
    ]


def test_private_key_is_absent_from_public_output_and_repr():
    rotated_key = KEY.rotate_key()
    did_document = build_did_document("acme.example", rotated_key)
    public = f"{did_document} {rotated_key!r} {rotated_key.to_public_jwks()}"
    assert rotated_key.private["d"] not in public
    assert KEY.private["d"] not in public + rotated_key.serialize_key()


def test_key_file_takes_precedence_over_the_environment(tmp_path, monkeypatch):
    assert load_signing_key(None) is None
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert load_signing_key(None) is None
    rotated_key = KEY.rotate_key()
    monkeypatch.setenv(KEY_VARIABLE, rotated_key.serialize_key())
    create_key_file(tmp_path / "key", KEY)
    assert load_signing_key(None).serialize_key() == rotated_key.serialize_key()
    assert load_signing_key(tmp_path / "key").serialize_key() == KEY.serialize_key()
    with pytest.raises(InvalidArgument, match="there is no"):
        load_signing_key(tmp_path / "missing")


@pytest.mark.parametrize(
    "text",
    [
        KEY.serialize_key()[:-10],
        KEY.serialize_key().replace(KEY.private["x"], generate_key().private["x"]),
        KEY.serialize_key().replace(KEY.private["d"], generate_key().private["d"]),
        KEY.serialize_key().replace("P-256", "P-1"),
        json.dumps(KEY.to_public_jwks()),
        '{"keys": [{"kty": "oct", "k": "AAAA"}]}',
        "path/to/key",
    ],
    ids=["truncated", "other x", "other d", "curve", "public", "symmetric", "a path"],
)
def test_malformed_key_is_rejected_without_being_echoed(text, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, text)
    with pytest.raises(InvalidArgument, match=KEY_VARIABLE) as raised:
        load_signing_key(None)
    assert KEY.private["d"][:8] not in str(raised.value)


def test_key_file_is_never_written_to_a_published_directory(tmp_path):
    (tmp_path / "site/.well-known").mkdir(parents=True)
    (tmp_path / "site/.well-known/ard.json").write_text("{}")
    (tmp_path / "link").symlink_to(tmp_path / "site")
    for name in ("site/key", "site/deep/er/key", "link/key", "new/.well-known/key"):
        with pytest.raises(InvalidArgument, match="gets published"):
            create_key_file(tmp_path / name, KEY)
    assert not list(tmp_path.rglob("key"))


def test_keys_commands_generate_rotate_and_retire_a_key(tmp_path):
    file = tmp_path / "secrets/signing.key"
    assert run_ardor("keys", "generate", file).returncode == 0
    first_key = load_signing_key(file)
    repeated_run = run_ardor("keys", "generate", file)
    assert (repeated_run.returncode, file.read_text()) == (1, first_key.serialize_key())
    assert "exists" in repeated_run.stderr

    assert "key in use" in run_ardor("keys", "retire", file, first_key.name).stderr
    assert first_key.name in run_ardor("keys", "rotate", file).stdout
    second_key = load_signing_key(file)
    key_table = run_ardor("keys", "show", env={KEY_VARIABLE: file.read_text()}).stdout
    assert [line.split()[:2] for line in key_table.splitlines()[1:]] == [
        [second_key.name, "signs"],
        [first_key.name, "published"],
    ]

    assert run_ardor("keys", "retire", file, first_key.name).returncode == 0
    assert file.stat().st_mode & 0o777 == 0o600
    assert list(file.parent.iterdir()) == [file]
    (tmp_path / "pin.json").write_text(run_ardor("keys", "show", file, "--json").stdout)
    pinned_settings = TrustSettings(pins={"acme.example": tmp_path / "pin.json"})
    assert get_signature_states(build_signed_catalog(key=second_key), settings=pinned_settings) == [
        "valid",
        "valid",
    ]
    assert get_signature_states(
        build_signed_catalog(key=first_key), first_key, settings=pinned_settings
    ) == ["invalid", "invalid"]


def test_signed_catalog_meets_the_catalog_profile_and_binds_urls_and_extensions():
    own_manifest = {"contributor": "did:web:acme.example", "attestations": [ATTESTATION]}
    entry = create_entry(
        "acme.example",
        "pager",
        url=CARD_URL,
        extensions={"com.example.tier": {"level": 1}},
        trustManifests=[
            {"contributor": "did:web:assessor.example", "provenance": []},
            own_manifest,
        ],
    )
    catalog = create_manifest(entry, host={"displayName": "Acme"})
    signed = sign_catalog(catalog, "acme.example", KEY, now=NOW, expires_at=EXPIRY)
    manifest = read_manifest(json.dumps(signed).encode())
    did_document = json.dumps(build_did_document("acme.example", KEY)).encode()
    evidence = {"https://acme.example/.well-known/did.json": did_document}

    [verdict] = Verifier().verify_entries(manifest.entries, manifest, evidence, NOW)

    summary = verdict.to_summary()
    assert (summary["signature"], verdict.covers_entry) == ("valid", True)
    assert [summary["host"]] == summary["contributors"] == ["did:web:acme.example"]
    assert ("extension", "passed") in {(note.name, note.outcome) for note in verdict.notes}
    _, signed_manifest = signed["entries"][0]["trustManifests"]
    assert signed_manifest["subject"]["url"] == CARD_URL
    assert signed_manifest["attestations"] == [ATTESTATION]
    assert strip_signatures(signed) == strip_signatures(convert_to_v09(signed)) == catalog
