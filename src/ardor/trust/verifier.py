"""Computes verdicts. A `Verifier` uses no network, no clock and, once constructed, no disk.

Invariants:

1. `valid` refers only to the publisher's signature. A contributor's or a host's signature is a
   note, and does not affect the entry.
2. Keys come from the operator's pins, or else from the signer's identity. They never come from the
   token: `jwk`, `jku`, `x5c` and `x5u` are not read.
3. Signatures are verified on the JSON as published, never on the normalized form. JSON with a
   duplicate key has no valid signature.
4. A check fails only on proof: the publisher's signature is wrong or expired, the artifact does not
   match its digest, or the identity is outside the publisher's registrable domain.
5. Missing proof makes a check incomplete: an unreachable key, an unknown scheme, an artifact not
   yet fetched, or a key that is newer than the cached version of its document.
6. `covers_entry` means that the entry is proven on any host. It requires a signature on the whole
   entry or catalog, by a key that only the publisher can have published. A trust manifest's
   signature never suffices.
7. A catalog's signature applies to every entry of its signer, except one with its own whole-entry
   signature, which an edit to another entry does not invalidate.
8. An attestation or a provenance record never excludes an entry.
9. Equal inputs give an equal verdict, and `Verdict.apply_expiry` needs no new evidence.
10. No value in a catalog, a key document or a token causes an exception.
11. An identity passes only with a valid signature made as that identity. Otherwise it is a note
    with the outcome `claimed`, because its author wrote both the identity and the identifier.
12. A subdomain, parent or sibling of the publisher's domain is not the publisher. Its signature
    proves nothing, unless the operator pinned its key for the publisher.
13. A third party's trust manifest never fails a check, whatever its content or position. An entry
    whose identifier has no publisher has only third parties.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ardor.catalog.entry import Entry
from ardor.catalog.identifier import get_identity_host
from ardor.catalog.manifest import Manifest
from ardor.catalog.serialization import get_string
from ardor.errors import format_truncated
from ardor.settings import TrustSettings
from ardor.trust import agent_cards, claims
from ardor.trust.attestations import AttestationVerifier, iter_attestation_urls
from ardor.trust.claims import EvidenceDocuments, check_artifact, is_data_uri
from ardor.trust.identity import is_authoritative_for, is_related_host
from ardor.trust.keyring import Keyring, TrustAnchors, compute_key_claim
from ardor.trust.signatures import SignatureVerifier, iter_required_keys
from ardor.trust.verdict import Check, Provenance, Verdict


class RequiredDocument(NamedTuple):
    """A document that the verifier uses if it is available."""

    url: str
    kind: Literal["key", "artifact", "attestation"]


class Verifier:
    def __init__(self, settings: TrustSettings | None = None) -> None:
        self._settings = settings or TrustSettings()
        self._anchors = TrustAnchors(self._settings)

    def list_required_documents(
        self, entry: Entry, manifest: Manifest | None
    ) -> list[RequiredDocument]:
        """Return the documents to fetch before verifying `entry`, which `manifest` lists."""
        url = entry.document.get("url")
        required_documents = (
            [RequiredDocument(url, "artifact")] if url and not is_data_uri(url) else []
        )
        if _has_no_claims(entry, manifest):
            return required_documents
        root = manifest.root if manifest else None
        required_documents += (
            RequiredDocument(url, "key")
            for url, _ in iter_required_keys(entry, root, self._anchors)
        )
        for url, is_key in iter_attestation_urls(entry, self._settings):
            required_documents.append(RequiredDocument(url, "key" if is_key else "attestation"))
        return list(dict.fromkeys(required_documents))

    def list_card_key_urls(self, entry: Entry, documents: EvidenceDocuments) -> list[str]:
        """Return the key documents to fetch once `documents` has the agent card of `entry`.

        They are candidates, which may not exist.
        """
        card = agent_cards.read_signed_card(entry, documents)
        return agent_cards.list_card_key_urls(card, entry.identifier, self._anchors) if card else []

    def get_key_claims(self, entry: Entry, manifest: Manifest, url: str) -> tuple[str, ...]:
        """Return `compute_key_claim` of each key that the signatures of `entry` expect at `url`."""
        required_keys = iter_required_keys(entry, manifest.root, self._anchors)
        return tuple(compute_key_claim(kid) for key_url, kid in required_keys if key_url == url)

    def verify_entries(
        self,
        entries: Sequence[Entry],
        manifest: Manifest | None,
        evidence: Mapping[str, bytes],
        now: datetime,
    ) -> list[Verdict]:
        """Return a verdict for each of `entries`, in order, as of `now`.

        `manifest` lists the entries; without it, catalog signatures are not checked. `evidence`
        maps the URL of each required document that could be fetched to its bytes.
        """
        documents = (
            evidence if isinstance(evidence, EvidenceDocuments) else EvidenceDocuments(evidence)
        )
        keyring = Keyring(self._anchors, documents)
        clock_skew = timedelta(seconds=self._settings.clock_skew_seconds)
        signature_verifier = SignatureVerifier(
            manifest.root if manifest else None, keyring, now, clock_skew
        )
        attestation_verifier = AttestationVerifier(self._settings, keyring, documents, now)

        def verify_claims(entry: Entry) -> Verdict:
            artifact = check_artifact(entry, documents)
            if _has_no_claims(entry, manifest):
                return Verdict(artifact_digest=artifact.actual_digest)
            signature_verdict = signature_verifier.verify_signatures(entry)
            verdict = replace(
                signature_verdict,
                digest=artifact.state,
                artifact_digest=artifact.actual_digest,
                claimed_digest=artifact.claimed_digest,
                attestations=attestation_verifier.verify_attestations(
                    entry, artifact.actual_digest
                ),
                provenance=_extract_provenance(entry),
                checks=(
                    *_check_identity(entry, signature_verdict),
                    *signature_verdict.checks,
                    *artifact.checks,
                ),
            )
            if artifact.state in ("unchecked", "mismatch"):  # the release binding is unproven
                hosts = (item for item in verdict.endorsements if item.role == "host")
                verdict = replace(verdict, endorsements=tuple(hosts))
            if verdict.signature == "valid" and verdict.failures:
                verdict = replace(verdict, signature="invalid", covers_entry=False)
            if not _is_signed_by_identity(entry, verdict):
                verdict = verdict.demote_identity()
            return verdict.apply_expiry(now)

        def verify_entry(entry: Entry) -> Verdict:
            verdict = verify_claims(entry)
            if card := agent_cards.read_signed_card(entry, documents):
                result = agent_cards.verify_card(card, entry.identifier, keyring)
                return _add_card_result(verdict, result)
            return verdict

        return [verify_entry(entry) for entry in entries]


def _add_card_result(verdict: Verdict, result: agent_cards.CardResult) -> Verdict:
    """Return `verdict` with `result`. An unverifiable card signature is only a note."""
    keys = tuple(dict.fromkeys((*verdict.keys, *result.keys)))
    verdict = replace(verdict, card_signature=result.state, keys=keys)
    if result.state == "unverifiable":
        return replace(verdict, notes=(*verdict.notes, result.check))
    return replace(verdict, checks=(*verdict.checks, result.check))


def _has_no_claims(entry: Entry, manifest: Manifest | None) -> bool:
    return (
        claims.TRUST_MEMBERS.isdisjoint(entry.published)
        and claims.TRUST_MEMBERS.isdisjoint(entry.document)
        and not entry.depth
        and not (manifest and manifest.root and "signature" in manifest.root)
    )


def _check_identity(entry: Entry, signature_verdict: Verdict) -> tuple[Check, ...]:
    identity = get_string(claims.get_trust_manifest(entry), "identity")
    host = get_identity_host(identity)
    if not identity or (host is None and signature_verdict.signature == "valid"):
        return ()
    if not entry.publisher:  # always demoted to a note
        return (Check("identity", "passed"),)
    if host is None:
        return (Check("identity", "incomplete", f"{format_truncated(identity)} names no domain"),)
    if is_related_host(host, entry.identifier):  # demoted unless `_is_signed_by_identity`
        return (
            Check(
                "identity", "passed", f"{format_truncated(identity)} speaks for {entry.publisher}"
            ),
        )
    return (
        Check("identity", "failed", f"{format_truncated(identity)} is outside {entry.publisher}"),
    )


def _is_signed_by_identity(entry: Entry, verdict: Verdict) -> bool:
    """Return True if the valid signature of `entry` was made as the publisher's own identity."""
    identity = get_string(claims.get_trust_manifest(entry), "identity")
    if not is_authoritative_for(get_identity_host(identity) or "", entry.identifier):
        return False
    # The check named "signature" is `trustManifest.signature`, whose signer is `identity`.
    return verdict.signature == "valid" and (
        any(check.name == "signature" for check in verdict.checks)
        or any(key.startswith(f"{identity}#") for key in verdict.keys)
    )


def _extract_provenance(entry: Entry) -> tuple[Provenance, ...]:
    return tuple(
        Provenance(relation, source, get_string(record, "sourceDigest") or None, third_party)
        for record, third_party in claims.get_attributed_items(entry, "provenance")
        if (relation := get_string(record, "relation"))
        and (source := get_string(record, "sourceId"))
    )
