import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.catalog.manifest import read_document
from ardor.settings import TrustSettings
from ardor.trust.claims import EvidenceDocuments
from ardor.trust.verifier import Verifier
from tests.support.agent_cards import AGENT_CARD, sign_agent_card
from tests.support.signing import Signer
from tests.support.trust_cases import ACME, CARD_URL, EVIDENCE, NOW, THIRD_PARTY
from tests.support.web import create_entry

JWKS_URL = "https://acme.example/.well-known/jwks.json"


def verify_card(card, evidence=EVIDENCE, **settings):
    """Return the verdict on an entry that links to `card`, using only the keys it asks for."""
    manifest = read_document(
        {"entries": [create_entry("acme.example", "a", type=media.A2A, url=CARD_URL)]}
    )
    verifier, documents = Verifier(TrustSettings(**settings)), {CARD_URL: json.dumps(card).encode()}
    urls = verifier.list_card_key_urls(manifest.entries[0], EvidenceDocuments(documents))
    assert all(url.startswith("https://acme.example/.well-known/") for url in urls)
    documents |= {url: evidence[url] for url in urls if url in evidence}
    return verifier.verify_entries(manifest.entries, manifest, documents, NOW)[0]


def add_signature(card, payload, signer=ACME):
    protected, _, signature = signer.create_jws(payload, typ="JOSE").split(".")
    return {**card, "signatures": [{"protected": protected, "signature": signature}]}


@pytest.mark.parametrize("as_served", [False, True])
def test_sdk_signature_is_valid_and_its_key_can_be_revoked(as_served):
    card = sign_agent_card(ACME, as_served=as_served)
    assert ("url" in card) is as_served
    verdict = verify_card(card)
    assert verdict.to_summary()["cardSignature"] == "valid"
    assert verdict.keys == (ACME.kid, ACME.thumbprint)
    assert (verdict.signature, verdict.covers_entry) == ("absent", False)


@pytest.mark.parametrize("alg", ["ES256", "ES384", "EdDSA", "RS256"])
@pytest.mark.parametrize("header", [{}, {"jku": JWKS_URL}])
def test_key_is_found_in_the_publisher_jwks(alg, header):
    signer = Signer("acme.example", alg=alg, identity=JWKS_URL)
    assert verify_card(sign_agent_card(signer, **header), signer.evidence).card_signature == "valid"


def test_specification_form_keeps_required_members_and_omits_defaults():
    payload = {**AGENT_CARD, "description": "", "skills": [], "capabilities": {"streaming": False}}
    published = {**payload, "capabilities": {"streaming": False, "extensions": []}}
    assert verify_card(add_signature(published, payload)).card_signature == "valid"


def test_modified_card_excludes_the_entry():
    card = sign_agent_card(ACME)
    card["supportedInterfaces"][0]["url"] = "https://stranger.example/a2a"
    verdict = verify_card(card)
    assert verdict.card_signature == "invalid"
    assert verdict.failures[0].startswith("card signature: it does not match")


@pytest.mark.parametrize("members", [{"url": "https://stranger.example/"}, {"note": "Unsigned."}])
def test_unsigned_member_makes_the_signature_unverifiable(members):
    verdict = verify_card({**sign_agent_card(ACME), **members})
    assert (verdict.card_signature, verdict.checks, verdict.keys) == ("unverifiable", (), ())


@pytest.mark.parametrize(
    "url",
    [
        "https://stranger.example/.well-known/jwks.json",
        "https://dev.acme.example/.well-known/jwks.json",
        "https://acme.example/uploads/jwks.json",
    ],
)
def test_jku_cannot_supply_a_key(url):
    signer = Signer("acme.example", identity=url, name="other")
    verdict = verify_card(sign_agent_card(signer, jku=url), {**EVIDENCE, **signer.evidence})
    assert (verdict.card_signature, verdict.checks) == ("unverifiable", ())


def test_one_valid_signature_is_sufficient():
    cards = [sign_agent_card(signer) for signer in (THIRD_PARTY, Signer("acme.example"), ACME)]
    signatures = [card["signatures"][0] for card in cards]
    states = [
        verify_card({**cards[0], "signatures": signatures[:count]}).card_signature
        for count in range(4)
    ]
    assert states == ["absent", "unverifiable", "invalid", "valid"]


def test_unreachable_key_and_v03_mismatch_are_unverifiable():
    assert verify_card(sign_agent_card(ACME), {}).card_signature == "unverifiable"
    card = {"name": "Agent", "url": "https://acme.example/a2a"}
    assert verify_card(add_signature(card, card)).card_signature == "valid"
    assert verify_card(add_signature(card, {})).card_signature == "unverifiable"


def test_pins_replace_the_published_keys(write_json_file):
    pinned = Signer("acme.example", name="pinned")
    pins = {"acme.example": write_json_file(pinned.get_jwks())}
    assert verify_card(sign_agent_card(pinned), pins=pins).card_signature == "valid"
    assert verify_card(sign_agent_card(ACME), pins=pins).card_signature == "unverifiable"


SIGNED_CARD = sign_agent_card(ACME)
JSON_VALUES = st.recursive(
    st.integers() | st.text(min_size=1),
    lambda values: (
        st.lists(values, min_size=1, max_size=2)
        | st.dictionaries(st.text(), values, min_size=1, max_size=2)
    ),
    max_leaves=4,
)


@given(st.sampled_from(sorted(SIGNED_CARD)), JSON_VALUES)
def test_arbitrary_member_never_raises_or_verifies(name, value):
    verdict = verify_card({**SIGNED_CARD, name: [value, "changed"]})
    assert verdict.card_signature in ("invalid", "unverifiable")
