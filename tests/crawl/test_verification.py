import hashlib
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.crawl.parsers import InvalidDocumentError, check_document
from tests.support.agent_cards import sign_agent_card
from tests.support.signing import Signer, compute_digest
from tests.support.trust_cases import SCHEMES
from tests.support.web import SimulatedPage, create_catalog_link, create_entry, create_manifest

pytestmark = pytest.mark.anyio

ACME = "acme.example"
DID_PATH = "/.well-known/did.json"


def create_card(skill):
    skills = [{"id": skill, "name": skill, "description": f"Can {skill}.", "tags": []}]
    return json.dumps({"name": "agent", "description": "", "skills": skills}).encode()


VALID_CARD, MODIFIED_CARD = create_card("page"), create_card("steal")
FAILURES = [
    SimulatedPage("oops", 500),
    SimulatedPage("gone", 404),
    SimulatedPage("<html><body>Bad gateway</body></html>"),
    SimulatedPage(VALID_CARD[:-5]),
    SimulatedPage(b""),
]


def create_agent(site, **members):
    return create_entry(ACME, "one", type=media.A2A, url=site.get_url("/card.json"), **members)


async def test_entry_gains_artifact_parts_in_a_single_result(track_source, acme):
    acme.put_page("/card.json", VALID_CARD)
    acme.publish_catalog(create_agent(acme))
    source = track_source(ACME, artifacts_wait_seconds=30)
    entry = (await source.run_crawl())["one"]
    assert [part.name for part in entry.parts] == ["page"]
    assert (entry.verdict.artifact_digest, len(source.results)) == (compute_digest(VALID_CARD), 1)
    assert acme.get_requests("/card.json")[0].headers["accept"].startswith(media.A2A)


async def test_shared_large_artifact_is_fetched_and_parsed_once(track_source, acme):
    acme.put_page("/card.json", VALID_CARD + b" " * 100_000)
    acme.publish_catalog(create_agent(acme), create_agent(acme, identifier=f"urn:air:{ACME}:two"))
    source = track_source(ACME)
    await source.run_crawl()
    entry, second_entry = source.last_result.entries
    assert entry.parts is second_entry.parts
    assert (entry.parts[0].name, len(acme.get_requests("/card.json"))) == ("page", 1)


async def test_slow_artifact_does_not_delay_entries_and_is_cached(track_source, web, acme):
    gate, cdn = threading.Event(), web.add_site("cdn.example")
    cdn.put_robots("User-agent: *\nAllow: /")
    cdn.put_page("/card.json", VALID_CARD)
    cdn.pages["/robots.txt"].gate = gate
    acme.publish_catalog(create_agent(cdn, digest=compute_digest(VALID_CARD)))
    source, observed_entries = track_source(ACME, artifacts_wait_seconds=0), []
    for _ in range(2):
        gate.clear()
        async for _ in source.iter_results():
            observed_entries.append(source.entries["one"])
            gate.set()
    assert [entry.verdict.digest for entry in observed_entries] == [
        "unchecked",
        "matches",
        "matches",
        "matches",
    ]
    assert observed_entries[1] == observed_entries[2] == observed_entries[3]


async def test_digest_mismatch_affects_one_entry_and_persists_through_failed_fetches(
    track_source, acme
):
    acme.put_page("/card.json", VALID_CARD)
    acme.publish_catalog(
        create_agent(acme, digest=compute_digest(VALID_CARD)), create_entry(ACME, "two")
    )
    source = track_source(ACME)
    before = await source.run_crawl()
    acme.put_page("/card.json", MODIFIED_CARD)
    swapped = await source.run_crawl()
    assert swapped["one"].verdict.digest == "mismatch"
    assert swapped["one"].verdict.failures
    assert swapped["two"] == before["two"]
    source.age_cache(days=30)
    acme.put_page("/card.json", status=500)
    assert await source.run_crawl() == swapped
    acme.put_page("/card.json", VALID_CARD)
    assert await source.run_crawl() == before


@pytest.mark.parametrize("failure", FAILURES)
async def test_failed_key_or_artifact_fetch_changes_no_verdict(track_source, acme, failure):
    signer = Signer(ACME)
    signer.publish_keys(acme)
    acme.put_page("/card.json", VALID_CARD)
    acme.publish_catalog(
        signer.sign_manifest(create_agent(acme, digest=compute_digest(VALID_CARD)))
    )
    source = track_source(ACME)
    before = await source.run_crawl()
    assert (before["one"].verdict.signature, before["one"].verdict.digest) == ("valid", "matches")
    acme.pages["/card.json"] = acme.pages[DID_PATH] = failure
    assert await source.run_crawl() == before
    verdict = (await track_source(ACME).run_crawl())["one"].verdict
    assert (verdict.signature, verdict.digest, verdict.failures) == (
        "unverifiable",
        "unchecked",
        (),
    )


@pytest.mark.parametrize(
    "body",
    [
        {"id": "req-7", "error": "busy"},
        {"keys": "none"},
        Signer("other.example").get_did_document(),
    ],
    ids=["an error with an id", "no key set", "another's document"],
)
async def test_cached_key_document_is_replaced_only_by_the_signers_document(
    track_source, acme, body
):
    signer = Signer(ACME)
    signer.publish_keys(acme)
    acme.publish_catalog(signer.sign_manifest(create_entry(ACME, "one")))
    source = track_source(ACME)
    await source.run_crawl()
    acme.put_page(DID_PATH, body)
    assert (await source.run_crawl())["one"].verdict.signature == "valid"
    acme.put_page(DID_PATH, {"id": signer.identity})
    assert (await source.run_crawl())["one"].verdict.signature == "invalid"


async def test_shared_artifact_is_hashed_once(track_source, acme, monkeypatch):
    digest, hashed_algorithms, create_hasher = (
        f"sha512:{hashlib.sha512(VALID_CARD).hexdigest()}",
        [],
        hashlib.new,
    )
    monkeypatch.setattr(
        hashlib, "new", lambda name, raw: hashed_algorithms.append(name) or create_hasher(name, raw)
    )
    acme.put_page("/card.json", VALID_CARD)
    agents = [
        create_agent(acme, identifier=f"urn:air:{ACME}:e{index}", digest=digest)
        for index in range(6)
    ]
    acme.publish_catalog(*agents[:3])
    acme.publish_catalog(*agents[3:], path="/.well-known/ai-catalog.json")
    source = track_source(ACME, artifacts_wait_seconds=30)
    for status in (200, 500):
        hashed_algorithms.clear()
        acme.pages["/card.json"].status = status
        assert [entry.verdict.digest for entry in (await source.run_crawl()).values()] == [
            "matches"
        ] * 6
        assert hashed_algorithms == ["sha512"]


async def test_cached_artifact_older_than_claimed_digest_is_unchecked(track_source, acme):
    acme.put_page("/card.json", VALID_CARD)
    acme.publish_catalog(create_agent(acme, digest=compute_digest(VALID_CARD)))
    source = track_source(ACME, artifacts_wait_seconds=0)
    await source.run_crawl()
    acme.publish_catalog(create_agent(acme, digest=compute_digest(MODIFIED_CARD)))
    acme.put_page("/card.json", status=500)
    assert [result.entries[0].verdict.digest async for result in source.iter_results()] == [
        "unchecked"
    ] * 2
    acme.put_page("/card.json", VALID_CARD)
    assert (await source.run_crawl())["one"].verdict.digest == "mismatch"
    assert "if-none-match" not in acme.get_requests("/card.json")[-1].headers
    acme.put_page("/card.json", MODIFIED_CARD)
    assert (await source.run_crawl())["one"].verdict.digest == "matches"


async def test_rotated_key_is_used_on_next_crawl(track_source, acme):
    source, old, new = track_source(ACME), Signer(ACME), Signer(ACME, name="key-2")
    for signer in (old, new):
        signer.publish_keys(acme)
        acme.publish_catalog(signer.sign_manifest(create_entry(ACME, "one")))
        verdict = (await source.run_crawl())["one"].verdict
        assert (verdict.signature, verdict.keys[0]) == ("valid", signer.kid)


@pytest.mark.parametrize("scheme", SCHEMES)
async def test_cached_key_document_disproves_only_keys_claimed_when_fetched(
    track_source, acme, scheme
):
    kept, retired, new = (Signer(ACME, name=name) for name in ("kept", "retired", "new"))

    def publish_signed_entries(**signers):
        for name, signer in signers.items():
            acme.put_page(f"/{name}.json", SCHEMES[scheme](signer, create_entry(ACME, name)))
        acme.put_robots("\n".join(f"Agentmap: /{name}.json" for name in signers))

    async def crawl_signature_states():
        return [entry.verdict.signature for _, entry in sorted((await source.run_crawl()).items())]

    source = track_source(ACME)
    kept.publish_keys(acme)
    publish_signed_entries(a=kept, b=retired)
    assert await crawl_signature_states() == ["valid", "invalid"]
    acme.put_page(DID_PATH, status=503)
    publish_signed_entries(a=kept, b=retired, c=new)
    for _ in range(2):
        assert await crawl_signature_states() == ["valid", "invalid", "unverifiable"]
    kept.publish_keys(acme)
    assert await crawl_signature_states() == ["valid", "invalid", "invalid"]
    kept.publish_keys(acme, new)
    assert await crawl_signature_states() == ["valid", "invalid", "valid"]


async def test_attestation_is_fetched_and_checked_against_its_digest(track_source, acme):
    report = b"%PDF audit report"
    claim = {
        "type": "SOC2",
        "uri": acme.put_page("/soc2", report),
        "digest": compute_digest(report),
    }
    trust = {"identity": f"did:web:{ACME}", "attestations": [claim]}
    acme.publish_catalog(create_entry(ACME, "one", trustManifest=trust))
    source = track_source(ACME)
    assert (await source.run_crawl())["one"].verdict.attestations[0].status == "digest matches"
    acme.put_page("/soc2", b"%PDF another report")
    assert (await source.run_crawl())["one"].verdict.attestations[0].status == "failed"


async def test_linked_catalog_must_match_link_digest(track_source, acme):
    content = json.dumps(create_manifest(create_entry(ACME, "one"))).encode()
    acme.publish_catalog(
        {
            **create_catalog_link(ACME, "l", acme.put_page("/c.json", content)),
            "digest": compute_digest(content),
        }
    )
    source = track_source(ACME)
    assert set(await source.run_crawl()) == {"l", "one"}
    acme.publish_catalog(create_entry(ACME, "planted"), path="/c.json")
    assert {name: entry.verdict.digest for name, entry in (await source.run_crawl()).items()} == {
        "l": "mismatch"
    }


async def test_artifacts_with_claimed_digests_are_fetched_first(track_source, acme):
    others = [
        create_entry(ACME, f"e{index}", url=acme.put_page(f"/{index}", VALID_CARD))
        for index in range(5)
    ]
    acme.put_page("/card.json", VALID_CARD)
    acme.publish_catalog(*others, create_agent(acme, digest=compute_digest(VALID_CARD)))
    source = track_source(ACME, max_artifacts=1)
    entries = await source.run_crawl()
    assert [name for name, entry in entries.items() if entry.verdict.artifact_digest] == ["one"]
    assert any("crawl.max_artifacts" in get_event.detail for get_event in source.last_result.events)


async def test_infinite_or_oversized_artifact_affects_only_its_entry(track_source, acme):
    endless, huge = (
        acme.put_page("/endless", VALID_CARD, stream_interval=0.01),
        acme.put_page("/huge", b"x" * 2000),
    )
    acme.put_page("/card.json", VALID_CARD)
    acme.publish_catalog(
        create_entry(ACME, "a", url=endless), create_entry(ACME, "b", url=huge), create_agent(acme)
    )
    source = track_source(ACME, artifacts_seconds=1, limits={"artifact_bytes": 1000})
    entries = await source.run_crawl()
    assert {name: bool(entry.parts) for name, entry in entries.items()} == {
        "a": False,
        "b": False,
        "one": True,
    }
    assert "crawl.artifacts_seconds" in source.get_event(endless)
    assert "over the limit" in source.get_event(huge)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@given(st.dictionaries(st.text(), JSON_VALUES), st.data())
def test_json_truncated_at_any_offset_is_invalid(document, data):
    content = json.dumps(document, ensure_ascii=data.draw(st.booleans())).encode()
    check_document(content, media.MCP)
    with pytest.raises(InvalidDocumentError):
        check_document(content[: data.draw(st.integers(0, len(content) - 1))], media.MCP)


async def test_display_name_comes_from_the_fetched_artifact(track_source, acme):
    url = acme.put_page("/card.json", {"title": "Card title"})
    entries = [create_entry("acme.example", name, url=url) for name in ("unnamed", "named")]
    del entries[0]["displayName"]
    acme.publish_catalog(*entries)
    crawled = await track_source("acme.example").run_crawl()
    assert [entry.document["displayName"] for entry in crawled.values()] == ["Card title", "named"]


@pytest.mark.parametrize("is_inline", [False, True])
async def test_card_signature_is_verified_and_survives_a_key_outage(track_source, acme, is_inline):
    signer = Signer("acme.example", identity=acme.get_url("/.well-known/jwks.json"))
    acme.put_page("/.well-known/jwks.json", signer.get_jwks())
    card = sign_agent_card(signer)
    artifact = {"data": card} if is_inline else {"url": acme.put_page("/card.json", card)}
    acme.publish_catalog(create_entry("acme.example", "agent", type=media.A2A, **artifact))
    source = track_source("acme.example")
    assert (await source.run_crawl())["agent"].verdict.card_signature == "valid"
    assert source.get_event(signer.did_url).startswith("absent")
    acme.pages["/.well-known/jwks.json"].status = 500
    assert (await source.run_crawl())["agent"].verdict.card_signature == "valid"


async def test_third_party_keys_do_not_exhaust_the_key_budget(track_source, acme):
    signer, url = Signer("acme.example"), acme.put_page("/card.json", {"name": "pager"})
    signer.publish_keys(acme)
    acme.publish_catalog(
        Signer("assessor.example").sign_manifest(create_entry("acme.example", "first", url=url)),
        signer.sign_manifest(create_entry("acme.example", "second", url=url)),
    )
    crawled = await track_source("acme.example", max_keys=1).run_crawl()
    assert crawled["second"].verdict.signature == "valid"
