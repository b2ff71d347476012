"""Verifies signatures with keys, and combines the results that apply to one entry."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from ardor.catalog.entry import Entry
from ardor.catalog.identifier import (
    Identifier,
    get_identity_host,
    get_publisher_hosts,
    is_publisher_identity,
)
from ardor.catalog.serialization import Json, format_time, get_object
from ardor.errors import format_truncated
from ardor.trust import claims, schemes
from ardor.trust.identity import (
    get_key_url,
    is_authoritative_for,
    is_related_host,
    is_root_did,
    qualify_kid,
)
from ardor.trust.jws import PublicKey, encode_json
from ardor.trust.keyring import CandidateKeys, Keyring, TrustAnchors
from ardor.trust.schemes import ParsedSignature, SignatureClaim, SignedPayload
from ardor.trust.verdict import (
    CATALOG_SIGNATURE,
    Check,
    CheckFailed,
    CheckIncomplete,
    Endorsement,
    SignatureState,
    Verdict,
)

_EARLIEST, _LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


class SignatureResult(NamedTuple):
    """The result for one signature. Fields other than `check` are set only if it verified."""

    check: Check
    keys: tuple[str, ...] = ()
    issued_at: datetime | None = None
    covers_entry: bool = False
    is_related_signer: bool = False
    """True if it verified, but its signer only shares the publisher's registrable domain."""

    def rename_check(self, name: str) -> SignatureResult:
        return self._replace(check=replace(self.check, name=name))


def is_publisher_claim(claim: SignatureClaim, identifier: Identifier) -> bool:
    """Return True if `claim` is presented as the publisher's, whether or not it verifies."""
    host = get_identity_host(claim.signer)
    if claim.manifest and not is_publisher_identity(claim.manifest["contributor"], identifier):
        return False
    if claim.is_strict:
        return host in get_publisher_hosts(identifier)
    return bool(identifier.publisher) if host is None else is_related_host(host, identifier)


def _is_related_signer(claim: SignatureClaim, identifier: Identifier) -> bool:
    """Return True if the signer is on a subdomain, parent or sibling of the publisher's domain."""
    host = get_identity_host(claim.signer) or ""
    return is_related_host(host, identifier) and not is_authoritative_for(host, identifier)


def iter_required_keys(
    entry: Entry, root: Json | None, anchors: TrustAnchors
) -> Iterator[tuple[str, str]]:
    """Yield `(url, kid)` for each key that verifying the signatures of `entry` looks up."""
    catalogs = map(schemes.get_catalog_claim, claims.get_enclosing_catalogs(entry, root))
    for claim in filter(
        None, (_get_publisher_entry_claim(entry), *schemes.get_contributed_claims(entry), *catalogs)
    ):
        is_pinned = anchors.get_pinned_keys(entry.identifier) and is_publisher_claim(
            claim, entry.identifier
        )
        is_malformed = claim.is_strict and not is_root_did(claim.signer)
        if not (is_pinned or is_malformed) and (url := get_key_url(claim.signer)):
            yield url, claim.kid


def _get_publisher_entry_claim(entry: Entry) -> SignatureClaim | None:
    """Return the claim in `trustManifest`, unless its identity is a third party's."""
    claim = schemes.get_entry_claim(entry)
    return claim if claim and is_publisher_claim(claim, entry.identifier) else None


class SignatureVerifier:
    """Verifies the signatures of one manifest's entries at the time `now`."""

    def __init__(
        self, root: Json | None, keyring: Keyring, now: datetime, clock_skew: timedelta
    ) -> None:
        self._root = root
        self._keyring = keyring
        self._now = now
        self._max_issued_at = now + clock_skew
        self._catalog_results: dict[tuple[int, int], SignatureResult] = {}

    def verify_signatures(self, entry: Entry) -> Verdict:
        """Return the signature fields of the verdict on `entry`, before expiry is applied."""
        notes: list[SignatureResult] = []
        endorsements: list[Endorsement] = []
        decisive = [
            *self._verify_entry_signature(entry),
            *self._verify_manifest_signatures(entry, notes, endorsements),
        ]
        # A whole-entry signature is unaffected by edits to other entries of the catalog.
        has_entry_signature = any(result.covers_entry for result in decisive)
        catalogs = self._verify_catalog_signatures(entry, notes, endorsements)
        # Revoking a related signer's key still hides the entries that it signed.
        results = [*decisive, *catalogs, *(note for note in notes if note.is_related_signer)]
        (notes if has_entry_signature else decisive).extend(catalogs)
        state = _compute_signature_state(decisive)
        if state == "valid":
            notes += [result for result in decisive if result.check.outcome == "incomplete"]
            decisive = [result for result in decisive if result.check.outcome == "passed"]
        return Verdict(
            signature=state,
            covers_entry=state == "valid"
            and any(result.covers_entry for result in decisive)
            and not _has_relative_url(entry),
            signed_at=max(
                (result.issued_at for result in decisive if result.issued_at), default=None
            ),
            keys=tuple(dict.fromkeys(key for result in results for key in result.keys)),
            checks=tuple(result.check for result in decisive),
            notes=tuple(result.check for result in notes),
            endorsements=tuple(dict.fromkeys(endorsements)),
        )

    def _verify_entry_signature(self, entry: Entry) -> list[SignatureResult]:
        claim = _get_publisher_entry_claim(entry)
        if claim is None and not entry.publisher:
            return []
        if claim is None:
            identity_check = Check("signature", "failed", "its identity is not the publisher's")
            return [SignatureResult(identity_check)] if schemes.get_entry_claim(entry) else []
        pinned_keys = self._keyring.anchors.get_pinned_keys(entry.identifier)
        result = self._verify_claim(claim, pinned_keys)
        if result.keys and not pinned_keys and _is_related_signer(claim, entry.identifier):
            signer = format_truncated(claim.signer)
            detail = f"the signer {signer} has no authority over {entry.publisher}"
            return [
                SignatureResult(
                    replace(result.check, outcome="incomplete", detail=detail), result.keys
                )
            ]
        # A context inherited from the catalog is unsigned, and can rename the entry's members.
        if entry.document.get("@context") != entry.published.get("@context"):
            return [result._replace(covers_entry=False)]
        return [result]

    def _verify_manifest_signatures(
        self, entry: Entry, notes: list[SignatureResult], endorsements: list[Endorsement]
    ) -> list[SignatureResult]:
        """Return the publisher's best `trustManifests` result, and add the others to `notes`.

        Each contributor whose signature verifies is added to `endorsements`.
        """
        publisher_results = []
        for claim in schemes.get_contributed_claims(entry):
            if is_publisher_claim(claim, entry.identifier):
                result = self._verify_claim(
                    claim, self._keyring.anchors.get_pinned_keys(entry.identifier)
                )
                publisher_results.append(result.rename_check("manifest signature"))
            else:
                result = self._verify_claim(claim)
                notes.append(result.rename_check("contributor's signature"))
            if result.check.apply_expiry(self._now).outcome == "passed":
                expires_at = result.check.expires_at
                endorsements.append(Endorsement(claim.signer, "contributor", expires_at))
                notes += (
                    SignatureResult(replace(check, expires_at=expires_at))
                    for check in claims.check_extensions(entry, claim.manifest or {})
                )
        if not publisher_results:
            return []
        best, *superseded = sorted(publisher_results, key=self._compute_preference, reverse=True)
        notes.extend(result.rename_check("superseded signature") for result in superseded)
        if best.check.outcome == "passed":  # valid until the last passing signature expires
            passed = (
                result.check for result in publisher_results if result.check.outcome == "passed"
            )
            longest_lived = max(passed, key=lambda check: check.expires_at or _LATEST)
            best = best._replace(
                check=replace(best.check, expires_at=longest_lived.expires_at),
                keys=tuple(key for result in publisher_results for key in result.keys),
            )
        return [best]

    def _compute_preference(self, result: SignatureResult) -> tuple[int, datetime]:
        rank = ("incomplete", "failed", "passed").index(
            result.check.apply_expiry(self._now).outcome
        )
        return rank, result.issued_at or _EARLIEST

    def _verify_catalog_signatures(
        self, entry: Entry, notes: list[SignatureResult], endorsements: list[Endorsement]
    ) -> list[SignatureResult]:
        """Return the publisher's catalog signature results, and add other signers' to `notes`.

        A root catalog's signer is added to `endorsements` if it meets the did:web catalog profile.
        """
        publisher_results: list[SignatureResult] = []
        for catalog in claims.get_enclosing_catalogs(entry, self._root):
            if (claim := schemes.get_catalog_claim(catalog)) is None:
                continue
            is_from_publisher = is_publisher_claim(claim, entry.identifier)
            pinned_keys = (
                self._keyring.anchors.get_pinned_keys(entry.identifier) if is_from_publisher else ()
            )
            if (cache_key := (id(catalog), id(pinned_keys))) not in self._catalog_results:
                self._catalog_results[cache_key] = self._verify_claim(claim, pinned_keys)
            result = self._catalog_results[cache_key]
            if claim.is_strict and result.check.outcome == "passed":
                is_from_host = claim.signer == get_object(catalog, "host").get("identifier")
                if is_from_host and catalog is self._root:
                    endorsements.append(Endorsement(claim.signer, "host", result.check.expires_at))
                elif not (is_from_host or is_from_publisher):
                    detail = f"the signer {claim.signer} is not the catalog's `host.identifier`"
                    result = result._replace(check=Check("signature", "incomplete", detail))
            if (
                is_from_publisher
                and result.keys
                and not pinned_keys
                and _is_related_signer(claim, entry.identifier)
            ):
                result, is_from_publisher = result._replace(is_related_signer=True), False
            name = CATALOG_SIGNATURE if is_from_publisher else "host's catalog signature"
            (publisher_results if is_from_publisher else notes).append(result.rename_check(name))
        return publisher_results

    def _verify_claim(
        self, claim: SignatureClaim, pinned_keys: tuple[PublicKey, ...] = ()
    ) -> SignatureResult:
        expires_at = None
        try:
            signature = claim.parse()
            expires_at, kid = signature.expires_at, signature.token.kid
            if signature.issued_at and signature.issued_at > self._max_issued_at:
                raise CheckFailed(f"it is dated {format_time(signature.issued_at)}, in the future")
            candidates = (
                CandidateKeys(pinned_keys, True)
                if pinned_keys
                else self._find_candidate_keys(claim, kid)
            )
            key, payload = _find_signed_payload(signature, candidates.keys)
            if key.is_assertion_method is False:
                raise CheckIncomplete("the DID document lists its key for other purposes only")
            payload.check_subject()
        except CheckFailed as error:
            return SignatureResult(Check("signature", "failed", str(error), code=error.code))
        except CheckIncomplete as error:  # an unverified signature still fails when it expires
            return SignatureResult(Check("signature", "incomplete", str(error), expires_at))
        name = key.kid or (kid if kid.isprintable() else "")
        key_ids = (qualify_kid(claim.signer, name), key.thumbprint) if name else (key.thumbprint,)
        prefix = "the pinned key " if pinned_keys else ""
        detail = f"{prefix}{format_truncated(key_ids[0])} signed {payload.description}"
        check = Check("signature", "passed", detail, expires_at)
        return SignatureResult(
            check, key_ids, signature.issued_at, payload.covers_entry and candidates.is_anchored
        )

    def _find_candidate_keys(self, claim: SignatureClaim, kid: str) -> CandidateKeys:
        candidates = self._keyring.find_candidate_keys(claim.signer, kid)
        if claim.is_strict:
            if len(candidates.keys) != 1:
                raise CheckFailed(f"the DID document lists {format_truncated(kid)} more than once")
            if (
                not candidates.keys[0].is_assertion_method
                or candidates.keys[0].controller != claim.signer
            ):
                raise CheckFailed(
                    f"{format_truncated(kid)} is not one of the signer's own assertion methods"
                )
            if candidates.keys[0].members.get("use", "sig") != "sig":
                raise CheckFailed(f"the `use` of {format_truncated(kid)} is not `sig`")
        elif not any(key.members for key in candidates.keys):
            raise CheckIncomplete("the key is not published as a JWK")
        return candidates


def _find_signed_payload(
    signature: ParsedSignature, keys: tuple[PublicKey, ...]
) -> tuple[PublicKey, SignedPayload]:
    if not any(key.material for key in keys):
        raise CheckFailed("the signer's key is not a public key for signatures")
    unencodable_payload = None
    for payload in signature.payloads:
        content = encode_json(payload.value)
        if content is None:
            unencodable_payload = unencodable_payload or payload
        elif key := signature.token.find_signing_key(keys, content):
            return key, payload
    if unencodable_payload:
        raise CheckIncomplete(f"{unencodable_payload.description} has no canonical JSON form")
    raise CheckFailed(
        "it does not match: the content has changed, or another key made it", "content_mismatch"
    )


def _compute_signature_state(results: list[SignatureResult]) -> SignatureState:
    outcomes = {result.check.outcome for result in results}
    if "failed" in outcomes:
        return "invalid"
    return "valid" if "passed" in outcomes else "unverifiable" if outcomes else "absent"


def _has_relative_url(entry: Entry) -> bool:
    """Return True if the artifact URL is relative, and so depends on where the entry is hosted."""
    url = claims.get_member(entry, "url")
    return url is not None and not urlsplit(url.strip()).scheme
