"""Verifies attestations: first the document's digest, then its issuer's signature and claims."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from ardor.catalog.entry import Entry
from ardor.catalog.identifier import get_publisher_hosts, is_publisher_identity
from ardor.catalog.serialization import Json, format_time, get_object, get_string, to_list
from ardor.errors import format_truncated
from ardor.settings import IssuerSettings, TrustSettings
from ardor.trust import claims
from ardor.trust.claims import EvidenceDocuments, HashedContent, parse_digest
from ardor.trust.identity import get_key_url
from ardor.trust.jws import (
    MAX_TOKEN_LENGTH,
    JwsToken,
    PublicKey,
    decode_base64url,
    parse_json_object,
    parse_token,
)
from ardor.trust.keyring import Keyring
from ardor.trust.verdict import Attestation, CheckFailed, CheckIncomplete

_MAX_STORED_URI_LENGTH = 2000


def iter_attestation_urls(entry: Entry, settings: TrustSettings) -> Iterator[tuple[str, bool]]:
    """Yield `(url, is_key_document)` for each document needed to verify the attestations."""
    for claim, _ in _get_attestation_claims(entry):
        issuers = [
            issuer for issuer in settings.attestation_issuers if _can_attest(issuer, claim["type"])
        ]
        if claim["uri"].startswith("https://") and (issuers or parse_digest(claim.get("digest"))):
            yield claim["uri"], False
        yield from ((url, True) for url in map(_get_issuer_keys_url, issuers) if url)


def _get_attestation_claims(entry: Entry) -> list[tuple[Json, str | None]]:
    items = claims.get_attributed_items(entry, "attestations")
    return [
        (item, third_party)
        for item, third_party in items
        if get_string(item, "type") and get_string(item, "uri")
    ]


def _can_attest(issuer: IssuerSettings, attestation_type: str) -> bool:
    return not issuer.types or attestation_type in issuer.types


def _get_issuer_keys_url(issuer: IssuerSettings) -> str | None:
    return None if issuer.keys_file else issuer.keys_url or get_key_url(issuer.issuer)


class AttestationVerifier:
    """Verifies attestations at the time `now`. `Verdict.apply_expiry` handles expiry."""

    def __init__(
        self,
        settings: TrustSettings,
        keyring: Keyring,
        documents: EvidenceDocuments,
        now: datetime,
    ) -> None:
        self._issuers = {issuer.issuer: issuer for issuer in settings.attestation_issuers}
        self._keyring = keyring
        self._documents = documents
        self._max_issued_at = now + timedelta(seconds=settings.clock_skew_seconds)

    def verify_attestations(
        self, entry: Entry, artifact_digest: str | None
    ) -> tuple[Attestation, ...]:
        """Return each attestation's status. `artifact_digest` is None for an unfetched artifact."""
        attestations = (
            replace(
                self._verify_attestation(claim, entry, artifact_digest), third_party=third_party
            )
            for claim, third_party in _get_attestation_claims(entry)
        )
        return tuple(dict.fromkeys(attestations))

    def _verify_attestation(
        self, claim: Json, entry: Entry, artifact_digest: str | None
    ) -> Attestation:
        result = Attestation(claim["type"], claim["uri"][:_MAX_STORED_URI_LENGTH])
        try:
            content = self._documents.get_content(claim["uri"])
            if content is None:
                raise CheckIncomplete("the document has not been fetched")
            if _check_digest(claim, content):
                result = replace(result, status="digest matches")
            issuer, payload = self._verify_token(content.raw)
            self._check_claims(payload, issuer, claim["type"])
            if payload.get("sub") not in _get_accepted_subjects(entry, artifact_digest):
                is_artifact_pending = artifact_digest is None and parse_digest(payload.get("sub"))
                raise (CheckIncomplete if is_artifact_pending else CheckFailed)(
                    f"the token's `sub` is {format_truncated(payload.get('sub'))}"
                )
            expires_at = _parse_timestamp(payload, "exp")
        except CheckFailed as error:
            return replace(result, status="failed", detail=str(error))
        except CheckIncomplete as error:
            return replace(result, detail=str(error))
        return replace(
            result,
            status="issuer verified",
            issuer=issuer.issuer,
            expires_at=expires_at,
            detail=f"signed by {issuer.issuer}",
        )

    def _verify_token(self, content: bytes) -> tuple[IssuerSettings, Json]:
        """Verify the JWT in `content`, and return its configured issuer and its payload."""
        token = parse_token(content[: MAX_TOKEN_LENGTH + 1].decode("utf-8-sig", "replace").strip())
        payload = parse_json_object(decode_base64url(token.payload)) if token else None
        if token is None or payload is None:
            raise CheckIncomplete("the document is not a signed JWT")
        issuer = self._issuers.get(get_string(payload, "iss"))
        if issuer is None:
            raise CheckIncomplete(
                f"{format_truncated(payload.get('iss'))} is not in trust.attestation_issuers"
            )
        token.check_header()
        key = token.find_signing_key(self._get_issuer_keys(issuer, token), token.payload)
        if key is None:
            raise CheckFailed(f"the token was not signed by a key of {issuer.issuer}")
        if key.is_assertion_method is False:
            raise CheckIncomplete("the issuer's DID document lists its key for other purposes only")
        return issuer, payload

    def _get_issuer_keys(self, issuer: IssuerSettings, token: JwsToken) -> tuple[PublicKey, ...]:
        if issuer.keys_file:
            return self._keyring.anchors.issuer_files[issuer.keys_file]
        if issuer.keys_url:
            return self._keyring.find_published_keys(issuer.keys_url, issuer.keys_url, token.kid)
        return self._keyring.find_candidate_keys(issuer.issuer, token.kid).keys

    def _check_claims(self, payload: Json, issuer: IssuerSettings, attestation_type: str) -> None:
        for name in ("nbf", "iat"):
            if (start := _parse_timestamp(payload, name)) and start > self._max_issued_at:
                raise CheckFailed(f"the token is not valid before {format_time(start)}")
        if not _can_attest(issuer, attestation_type):
            raise CheckIncomplete(f"{issuer.issuer} is not listed for this type")
        # The catalog's type is only a claim: the token or the issuer's `types` must confirm it.
        credential = get_object(payload, "vc")
        attested_types = to_list(
            payload.get("type") or payload.get("vct") or credential.get("type")
        )
        if attested_types and attestation_type not in attested_types:
            raise CheckFailed(f"the token attests {format_truncated(attested_types)}")
        if not attested_types and not issuer.types:
            raise CheckIncomplete(
                "neither the token nor the issuer's `types` says what is attested"
            )


def _check_digest(claim: Json, content: HashedContent) -> bool:
    """Return False if `claim` has no usable digest. Raises `CheckFailed` on a mismatch."""
    if type(claim.get("size")) is int and len(content.raw) > claim["size"]:
        raise CheckFailed("the document is larger than its stated `size`")
    digest = parse_digest(claim.get("digest"))
    if digest and not content.matches_digest(digest):
        raise CheckFailed(f"the document does not match {digest}")
    return bool(digest)


def _get_accepted_subjects(entry: Entry, artifact_digest: str | None) -> list[str]:
    """Return the accepted `sub` values: the entry, its fetched artifact, or its publisher."""
    identities = [
        claims.get_trust_manifest(entry).get("identity"),
        *(manifest["contributor"] for manifest in claims.get_contributed_manifests(entry)),
    ]
    subjects = [entry.identifier.text, entry.key, artifact_digest]
    subjects += (name for name in identities if is_publisher_identity(name, entry.identifier))
    for domain in get_publisher_hosts(entry.identifier)[-1:]:
        subjects += (domain, f"did:web:{domain}", f"https://{domain}")
    return [subject for subject in subjects if subject]


def _parse_timestamp(payload: Json, name: str) -> datetime | None:
    if name not in payload:
        return None
    seconds: Any = payload[name]
    try:
        return datetime.fromtimestamp(seconds, UTC)
    except OSError, OverflowError, TypeError, ValueError:
        raise CheckFailed(f"the token's `{name}` is not a valid timestamp") from None
