"""`trustManifests` and catalog signatures, as ARD v1.0 and its pinned AI Catalog define them."""

import json

import pytest

from tests.support.signing import Signer, compute_digest
from tests.support.trust_cases import (
    ACME,
    CARD_URL,
    DAY,
    EVIDENCE,
    NOW,
    PAGER_ENTRY,
    PLAIN_ENTRY,
    SCHEMES,
    THIRD_PARTY,
)
from tests.support.web import create_manifest

[THIRD_PARTY_MANIFEST] = THIRD_PARTY.sign_manifest(PAGER_ENTRY)["trustManifests"]
[PUBLISHER_MANIFEST] = ACME.sign_manifest(PAGER_ENTRY)["trustManifests"]
SUBJECT = PUBLISHER_MANIFEST["subject"]


def add_manifests(entry, *manifests):
    return {**entry, "trustManifests": [*entry.get("trustManifests", []), *manifests]}


def get_contributors(verdict):
    return verdict.to_summary().get("contributors", [])


def test_url_binding_is_valid_and_does_not_vouch_for_content(verify_catalog):
    verdict = verify_catalog(ACME.sign_manifest(PLAIN_ENTRY))
    assert (verdict.signature, verdict.digest, verdict.covers_entry) == ("valid", "absent", False)
    assert "URL and not its content" in verdict.checks[0].detail
    assert get_contributors(verdict) == [ACME.identity]


@pytest.mark.parametrize(
    "changes",
    [
        {"url": "https://CDN.example/card.json"},
        {"digest": PAGER_ENTRY["digest"]},
        {"version": "1.0"},
        {"identifier": "urn:air:Acme.example:pager"},
        {"type": "application/mcp-server+json"},
    ],
)
def test_subject_must_equal_the_entry_exactly(verify_catalog, changes):
    assert verify_catalog({**ACME.sign_manifest(PLAIN_ENTRY), **changes}).signature == "invalid"


@pytest.mark.parametrize("url", ["http://cdn.example/card.json", "/card.json", "https:///card"])
def test_bound_url_must_be_absolute_https(verify_catalog, url):
    verdict = verify_catalog(ACME.sign_manifest({**PLAIN_ENTRY, "url": url}))
    assert "not an absolute HTTPS URL" in verdict.failures[0]


def test_subject_needs_a_digest_or_a_url(verify_catalog):
    subject = {name: value for name, value in SUBJECT.items() if name != "digest"}
    assert verify_catalog(ACME.sign_manifest(PLAIN_ENTRY, subject=subject)).signature == "invalid"


def test_digest_and_url_bindings_must_both_hold(verify_catalog):
    entry = ACME.sign_manifest(PAGER_ENTRY, subject={**SUBJECT, "url": CARD_URL})
    assert verify_catalog(entry).signature == "valid"
    assert verify_catalog(entry, {**EVIDENCE, CARD_URL: b"{}"}).signature == "invalid"
    mirror = {"url": "https://mirror.example/card.json"}
    assert verify_catalog({**entry, **mirror}).signature == "invalid"
    assert verify_catalog({**ACME.sign_manifest(PAGER_ENTRY), **mirror}).signature == "valid"


def test_expiry_must_follow_the_issue_time(verify_catalog):
    entry = ACME.sign_manifest(PAGER_ENTRY, issued=NOW + DAY / 1000, expires=NOW + DAY / 2000)
    assert "not later than `issuedAt`" in verify_catalog(entry).failures[0]


def test_additional_signatures_are_ignored_and_unknown_members_are_signed(verify_catalog):
    def get_state(**members):
        return verify_catalog(add_manifests(PAGER_ENTRY, PUBLISHER_MANIFEST | members)).signature

    assert get_state(additionalSignatures=[{"any": 1}]) == "valid"
    assert get_state(future=1) == "invalid"


def test_signer_must_equal_the_contributor(verify_catalog):
    verdict = verify_catalog(ACME.sign_manifest(PAGER_ENTRY, contributor="did:web:ACME.example"))
    assert "is not the manifest's contributor" in verdict.failures[0]


def test_contributor_is_listed_while_its_signature_and_digest_hold(verify_catalog):
    entry = THIRD_PARTY.sign_manifest(ACME.sign_manifest(PAGER_ENTRY), expires=NOW + DAY)
    verdict = verify_catalog(add_manifests(entry, {"contributor": "did:web:unsigned.example"}))
    assert get_contributors(verdict) == [ACME.identity, THIRD_PARTY.identity]
    expired = verdict.apply_expiry(NOW + DAY)
    assert (get_contributors(expired), expired.signature) == ([ACME.identity], "valid")
    assert get_contributors(verify_catalog(entry, ACME.evidence | THIRD_PARTY.evidence)) == []


def test_subdomain_is_a_third_party(verify_catalog):
    subdomain = Signer("dev.acme.example")
    verdict = verify_catalog(subdomain.sign_manifest(PAGER_ENTRY), EVIDENCE | subdomain.evidence)
    assert (verdict.signature, get_contributors(verdict)) == ("absent", [subdomain.identity])


@pytest.mark.parametrize("scheme", "ABC")
@pytest.mark.parametrize(
    "manifests",
    [
        [THIRD_PARTY_MANIFEST] * 40,
        [{**THIRD_PARTY_MANIFEST, "subject": {}}],
        [{**PUBLISHER_MANIFEST, "contributor": THIRD_PARTY.identity}],
        [{**THIRD_PARTY_MANIFEST, "extensions": {"a": 2**80}}],
        [{**THIRD_PARTY_MANIFEST, "extensions": {"a": 1, "DUPLICATE": 2}}],
        [{}, "text"],
    ],
    ids=["many", "invalid", "publisher as signer", "large number", "duplicate key", "malformed"],
)
def test_third_party_manifests_never_affect_the_publisher_signature(
    verify_catalog, scheme, manifests
):
    [entry] = SCHEMES[scheme](ACME, PAGER_ENTRY)["entries"]
    entry["trustManifests"] = [*manifests, *entry.get("trustManifests", [])]
    verdict = verify_catalog(json.dumps(create_manifest(entry)).replace("DUPLICATE", "a"))
    assert (verdict.signature, verdict.failures) == ("valid", ())
    assert verdict.covers_entry is (scheme == "C")


def test_whole_entry_signature_covers_publisher_manifests_but_not_later_third_parties(
    verify_catalog,
):
    entry = ACME.sign_whole_entry(
        add_manifests(PAGER_ENTRY, THIRD_PARTY_MANIFEST, PUBLISHER_MANIFEST)
    )
    assert verify_catalog(add_manifests(entry, {"contributor": "did:web:b.example"})).covers_entry
    assert verify_catalog(add_manifests(entry, {"contributor": ACME.identity})).failures


@pytest.mark.parametrize("scheme", SCHEMES)
def test_identifier_without_a_publisher_has_no_publisher_signature(verify_catalog, scheme):
    entry = {**PAGER_ENTRY, "identifier": "https://acme.example/pager"}
    verdict = verify_catalog(SCHEMES[scheme](ACME, entry))
    assert (verdict.signature, verdict.covers_entry, verdict.failures) == ("absent", False, ())
    assert get_contributors(verdict) == ([ACME.identity] if scheme == "A" else [])


def test_claims_are_attributed_to_their_contributor(verify_catalog):
    claims = {
        "attestations": [{"type": "SOC2", "uri": "https://acme.example/soc2.pdf"}],
        "provenance": [{"relation": "derivedFrom", "sourceId": "a:b"}],
    }
    manifests = ({"contributor": signer.identity, **claims} for signer in (THIRD_PARTY, ACME))
    verdict = verify_catalog(add_manifests(PAGER_ENTRY, *manifests))
    for items in (verdict.attestations, verdict.provenance):
        assert [item.third_party for item in items] == [None, THIRD_PARTY.identity]
    assert "attestations" not in verdict.to_summary()


def test_extension_bindings_are_verified_independently(verify_catalog):
    digests = {name: compute_digest(None) for name in ("null", "changed", "missing")}
    digests["weak"] = "md5:37a6259cc0c1dae299a7866489dff0bd"
    extensions = {"null": None, "changed": 1, "weak": None, "unselected": 1}
    subject = {**SUBJECT, "extensionDigests": digests}
    verdict = verify_catalog(
        ACME.sign_manifest({**PAGER_ENTRY, "extensions": extensions}, subject=subject)
    )
    assert verdict.signature == "valid"
    assert {note.detail.split("'")[1]: note.outcome for note in verdict.notes} == {
        "null": "passed",
        "changed": "failed",
        "missing": "failed",
        "weak": "failed",
    }


@pytest.mark.parametrize(
    ("host_identifier", "is_attributed"),
    [
        (THIRD_PARTY.identity, True),
        ("did:web:Stranger.example", False),
        (ACME.identity, False),
        (None, False),
    ],
)
def test_catalog_profile_attributes_the_catalog_to_its_host_only(
    verify_catalog, host_identifier, is_attributed
):
    catalog = create_manifest(
        PAGER_ENTRY, host={"displayName": "Host", "identifier": host_identifier}
    )
    assert "host" not in verify_catalog(catalog).to_summary()
    verdict = verify_catalog(THIRD_PARTY.sign_catalog(catalog))
    assert verdict.to_summary().get("host") == (THIRD_PARTY.identity if is_attributed else None)
    assert [note.outcome for note in verdict.notes] == ["passed" if is_attributed else "incomplete"]
    assert (verdict.signature, verdict.covers_entry) == ("absent", False)


def test_key_for_another_use_is_rejected(verify_catalog):
    document = ACME.get_did_document()
    document["verificationMethod"][0]["publicKeyJwk"]["use"] = "jwt-svid"
    evidence = {**EVIDENCE, ACME.did_url: json.dumps(document).encode()}
    assert verify_catalog(ACME.sign_manifest(PAGER_ENTRY), evidence).signature == "invalid"
