"""Test vectors: signatures created by other implementations."""

import json
from datetime import UTC, datetime

import pytest

from ardor.catalog.manifest import read_document, read_manifest
from ardor.catalog.serialization import parse_time
from ardor.settings import TrustSettings
from ardor.trust.identity import get_key_url
from ardor.trust.verifier import Verifier

VERIFICATION_TIME = datetime(2026, 11, 16, tzinfo=UTC)


def classify_verdict(verdict):
    if verdict.signature == "valid" and not verdict.failures:
        return "publisher"
    has_contributor_signature = any(note.outcome == "passed" for note in verdict.notes)
    return "contributor" if has_contributor_signature and not verdict.failures else "reject"


def test_scheme_a_vectors_have_expected_outcomes(shared):
    vectors = json.loads((shared / "data/signatures/scheme-a-cases.json").read_text())
    evidence = {
        get_key_url(did): json.dumps(document).encode()
        for did, document in vectors["didDocuments"].items()
    }
    verifier = Verifier(TrustSettings(clock_skew_seconds=vectors["clockSkewSeconds"]))
    verdicts = {}
    for case in vectors["cases"]:
        manifest = read_document({"entries": [case["entry"]]})
        [verdicts[case["name"]]] = verifier.verify_entries(
            manifest.entries, manifest, evidence, parse_time(vectors["checkAt"])
        )

    expected = {case["name"]: case["expect"] for case in vectors["cases"]}
    assert {name: classify_verdict(verdict) for name, verdict in verdicts.items()} == expected
    assert not any(verdict.covers_entry for verdict in verdicts.values())
    assert verdicts["subdomain signer"].signature == "absent"
    unproven = {name for name in expected if expected[name] == "reject"} - {
        name for name in verdicts if verdicts[name].failures
    }
    # The second has a third party as its contributor, so it cannot exclude the entry.
    assert unproven == {"unknown profile", "signer differs from contributor"}


@pytest.mark.parametrize(
    ("name", "covers_entry"),
    [
        ("scheme-a-manifest-and-catalog", True),
        ("scheme-b-eddsa", False),
        ("scheme-c-whole-entry", True),
    ],
)
def test_third_party_signatures_verify(shared, name, covers_entry):
    directory = shared / "data/signatures/third-party"
    published = (directory / f"{name}.json").read_bytes()
    files = {"key": "did.json", "artifact": "artifact.json"}

    def verify_manifest(raw, now=VERIFICATION_TIME):
        manifest, verifier = read_manifest(raw), Verifier()
        required_documents = verifier.list_required_documents(manifest.entries[0], manifest)
        evidence = {
            required.url: (directory / files[required.kind]).read_bytes()
            for required in required_documents
        }
        return verifier.verify_entries(manifest.entries, manifest, evidence, now)[0]

    verdict = verify_manifest(published)
    assert (verdict.signature, verdict.digest, verdict.failures) == ("valid", "matches", ())
    assert verdict.covers_entry is covers_entry
    assert verdict.signed_at == datetime(2026, 11, 1, tzinfo=UTC)
    assert verify_manifest(published, datetime(2027, 11, 1, tzinfo=UTC)).signature == "invalid"
    renamed = verify_manifest(
        published.replace(b'"displayName": "travel"', b'"displayName": "other"')
    )
    assert renamed.signature == ("invalid" if covers_entry else "valid")
