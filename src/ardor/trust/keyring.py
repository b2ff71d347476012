"""Resolves an identity's keys from DID documents, JWKS documents and operator-supplied files."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ardor.catalog.entry import compute_digest
from ardor.catalog.identifier import Identifier, get_identity_host, get_publisher_hosts
from ardor.catalog.serialization import Json, filter_objects, get_object, get_string
from ardor.errors import InvalidArgument, format_truncated
from ardor.settings import TrustSettings
from ardor.trust.claims import EvidenceDocuments
from ardor.trust.identity import get_key_url, is_well_known, qualify_kid
from ardor.trust.jws import PublicKey, parse_json_object
from ardor.trust.verdict import CheckFailed, CheckIncomplete

MAX_KEYS_TRIED = 16
_MAX_NAME_LENGTH = 2000


class TrustAnchors:
    """The operator-supplied keys, read once. Raises `InvalidArgument` for an unusable file."""

    def __init__(self, settings: TrustSettings) -> None:
        self._pinned_keys = {name: _read_keys(path) for name, path in settings.pins.items()}
        self.bundles = {name: _read_keys(path) for name, path in settings.spiffe_bundles.items()}
        files = (issuer.keys_file for issuer in settings.attestation_issuers)
        self.issuer_files = {path: _read_keys(path) for path in files if path}

    def get_pinned_keys(self, identifier: Identifier) -> tuple[PublicKey, ...]:
        """Return the only keys that may sign for `identifier`; empty if it has no pins."""
        hosts = reversed(get_publisher_hosts(identifier))
        return next((self._pinned_keys[host] for host in hosts if host in self._pinned_keys), ())


class CandidateKeys(NamedTuple):
    """The keys that could have made one signature."""

    keys: tuple[PublicKey, ...]
    is_anchored: bool
    """True if the keys are operator-supplied or published under `/.well-known/`."""


class Keyring:
    """Finds an identity's keys among the anchors and the documents that were fetched."""

    def __init__(self, anchors: TrustAnchors, evidence: EvidenceDocuments) -> None:
        self.anchors = anchors
        self._evidence = evidence
        # The closures do not capture `self`, which would create a reference cycle.
        parse_document = cache(lambda url: parse_json_object(evidence[url]))
        self._get_key_index = cache(
            lambda identity, url: _build_key_index(identity, parse_document(url))
        )

    def find_candidate_keys(self, identity: str, kid: str) -> CandidateKeys:
        """Return the keys of `identity` that match `kid`.

        Raises `CheckIncomplete` if its keys are unavailable, and `CheckFailed` if its key document
        does not list `kid`.
        """
        if identity.startswith("spiffe://"):
            return CandidateKeys(
                self._find_bundle_keys(get_identity_host(identity) or "", kid), is_anchored=True
            )
        url = get_key_url(identity)
        if url is None:
            raise CheckIncomplete(f"no key is known for the identity {format_truncated(identity)}")
        return CandidateKeys(self.find_published_keys(identity, url, kid), is_well_known(url))

    def find_published_keys(self, identity: str, url: str, kid: str) -> tuple[PublicKey, ...]:
        """Return the keys with ID `kid` in the document at `url`, or all keys if `kid` is empty.

        Raises the same errors as `find_candidate_keys`.
        """
        document = self._evidence.get_content(url)
        if document is None:
            raise CheckIncomplete(f"the keys at {url} could not be fetched")
        index = self._get_key_index(identity, url)
        if index is None:
            raise CheckIncomplete(f"{url} does not contain the keys of {identity}")
        keys = index.get(qualify_kid(identity, kid) if kid else "*") or index.get("")
        if keys:
            return tuple(keys[:MAX_KEYS_TRIED])
        if (
            document.claims_at_fetch is not None
            and compute_key_claim(kid) not in document.claims_at_fetch
        ):
            raise CheckIncomplete(
                f"{url} could not be fetched, and its cached version lacks {format_truncated(kid)}"
            )
        raise CheckFailed(f"{url} does not list the key {format_truncated(kid)}")

    def _find_bundle_keys(self, domain: str, kid: str) -> tuple[PublicKey, ...]:
        if domain not in self.anchors.bundles:
            raise CheckIncomplete(
                f"trust.spiffe_bundles has no bundle for {format_truncated(domain)}"
            )
        bundle = self.anchors.bundles[domain]
        # Workload keys are short-lived, so a key missing from the bundle does not prove forgery.
        keys = tuple(key for key in bundle if key.kid == kid)
        if not (kid and keys):
            raise CheckIncomplete(f"the bundle of {domain} has no key {format_truncated(kid)}")
        return keys


def compute_key_claim(kid: str) -> str:
    """Return a short, storable value for the claim that a key document lists `kid`."""
    return compute_digest(ascii(kid).encode())


def get_did_document_url(did_document: bytes) -> str | None:
    """Return the URL at which `did_document` must be served, according to its `id`."""
    return get_key_url(get_string(parse_json_object(did_document) or {}, "id"))


def is_key_document(url: str, content: bytes) -> bool:
    """Return True if `content` is a JWKS or the DID document for `url`, even without keys."""
    document = parse_json_object(content) or {}
    did = get_string(document, "id")
    if did.startswith("did:") and url.endswith("/did.json"):
        return get_key_url(did) == url
    return _parse_keys(document) is not None


def _build_key_index(identity: str, document: Json | None) -> dict[str, list[PublicKey]] | None:
    """Index keys by qualified ID. Keys without an ID are under "", and all keys under "*"."""
    if document is None or (identity.startswith("did:") and document.get("id") != identity):
        return None
    keys = _parse_keys(document)
    if keys is None:
        return None
    index: dict[str, list[PublicKey]] = defaultdict(list, {"*": keys})
    for key in keys:
        index[key.kid and qualify_kid(identity, key.kid)].append(key)
    return index


def _parse_keys(document: Json) -> list[PublicKey] | None:
    did = document.get("id")
    if isinstance(did, str) and did.startswith("did:"):
        return _parse_did_keys(did, document)
    if isinstance(document.get("keys"), list):
        return [
            PublicKey(_sanitize_name(members.get("kid")), members)
            for members in filter_objects(document["keys"])
        ]
    return None


def _parse_did_keys(did: str, document: Json) -> list[PublicKey]:
    assertion_methods = document.get("assertionMethod")
    embedded = filter_objects(assertion_methods)
    references = [
        *(assertion_methods if isinstance(assertion_methods, list) else ()),
        *(item.get("id") for item in embedded),
    ]
    assertion_kids = {qualify_kid(did, name) for name in map(_sanitize_name, references) if name}
    keys = []
    for method in (*filter_objects(document.get("verificationMethod")), *embedded):
        if name := _sanitize_name(method.get("id")):
            kid = qualify_kid(did, name)
            is_assertion_method = None if assertion_methods is None else kid in assertion_kids
            controller = _sanitize_name(method.get("controller"))
            keys.append(
                PublicKey(kid, get_object(method, "publicKeyJwk"), is_assertion_method, controller)
            )
    return keys


def _read_keys(path: Path) -> tuple[PublicKey, ...]:
    try:
        document = parse_json_object(path.read_bytes())
    except OSError as error:
        raise InvalidArgument(
            f"cannot read the [trust] key file {path}: {error.strerror}"
        ) from None
    hint = "give a JWK, a JWKS or a did.json"
    if document is None:
        raise InvalidArgument(f"{path} is not a well-formed JSON object; {hint}")
    keys = _parse_keys({"keys": [document]} if "kty" in document else document) or []
    if any("d" in key.members for key in keys):
        raise InvalidArgument(f"{path} contains a private key; supply only public keys in [trust]")
    if usable_keys := tuple(
        key for key in keys if key.material and key.is_assertion_method is not False
    ):
        return usable_keys
    raise InvalidArgument(f"{path} contains no signing key; {hint}")


def _sanitize_name(value: Any) -> str:
    return (
        value
        if isinstance(value, str) and value.isprintable() and len(value) <= _MAX_NAME_LENGTH
        else ""
    )
