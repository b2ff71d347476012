"""Signing keys and deterministic catalog signatures.

A key file is a JWKS: the active private key, followed by the public halves of previous keys.

Each entry gets two signatures, both of which the v0.9 schema allows:

- the AI Catalog signature in `trustManifests`, which covers the publisher's claims, the artifact
  digest or URL, the entry's extensions and the dates;
- a signature in `trustManifest` over the whole entry, including the first signature.

`ard.json` also gets the AI Catalog signature over the whole file, which v0.9 does not allow.
"""

import json
import os
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from joserfc.errors import JoseError
from joserfc.jwk import ECKey

from ardor.catalog.entry import compute_digest
from ardor.catalog.identifier import get_publisher_hosts, parse_identifier
from ardor.catalog.serialization import Json, filter_objects, format_time, get_object
from ardor.errors import InvalidArgument
from ardor.trust.jws import canonicalize_json, parse_json_object, sign_detached
from ardor.trust.schemes import CATALOG_TYP, MANIFEST_TYP, PROFILE, is_https_url, omit_members

KEY_VARIABLE = "ARDOR_SIGNING_KEY"

_CURVE = "P-256"
_KEY_NAME_THUMBPRINT_LENGTH = 12


def get_key_name(key: ECKey) -> str:
    """Return the fragment of the key's ID in the DID document."""
    return f"key-{key.thumbprint()[:_KEY_NAME_THUMBPRINT_LENGTH]}"


def get_public_jwk(key: ECKey) -> Json:
    return {name: key[name] for name in ("kty", "crv", "x", "y")}


@dataclass(frozen=True)
class SigningKey:
    """The active private key and its published predecessors."""

    private: ECKey = field(repr=False)
    previous_keys: tuple[ECKey, ...] = ()
    """Public keys, newest first, that stay published so that their signatures still verify."""

    @property
    def name(self) -> str:
        return get_key_name(self.private)

    @property
    def published(self) -> tuple[ECKey, ...]:
        return (self.private, *self.previous_keys)

    def rotate_key(self) -> SigningKey:
        """Return a new key that has this one as its newest previous key."""
        previous_key = ECKey.import_key(get_public_jwk(self.private))
        return SigningKey(generate_key().private, (previous_key, *self.previous_keys))

    def retire_key(self, name: str) -> SigningKey:
        """Return a copy without the previous key that `name` (name, ID or thumbprint) identifies.

        Raises `InvalidArgument` if `name` is the active key or is unknown.
        """

        def has_name(key: ECKey) -> bool:
            return name.rpartition("#")[2] in (get_key_name(key), key.thumbprint())

        if has_name(self.private):
            raise InvalidArgument(f"{name} is the key in use; run `ardor keys rotate` first")
        if not any(map(has_name, self.previous_keys)):
            raise InvalidArgument(f"there is no key {name}; `ardor keys show` lists them")
        return SigningKey(
            self.private, tuple(key for key in self.previous_keys if not has_name(key))
        )

    def to_public_jwks(self) -> Json:
        return {
            "keys": [{**get_public_jwk(key), "kid": get_key_name(key)} for key in self.published]
        }

    def serialize_key(self) -> str:
        """Return the key file's content, on one line so that it fits a CI secret."""
        key_set = self.to_public_jwks()
        key_set["keys"][0]["d"] = self.private["d"]
        return f"{json.dumps(key_set, separators=(',', ':'))}\n"


def generate_key() -> SigningKey:
    return SigningKey(ECKey.generate_key(_CURVE))


def load_signing_key(path: Path | None) -> SigningKey | None:
    """Read the key from `path` if given, else from `ARDOR_SIGNING_KEY`, else return None."""
    if path:
        return read_key_file(path)
    text = os.fsencode(os.environ.get(KEY_VARIABLE, "")).strip()
    return _parse_key_set(text, KEY_VARIABLE) if text else None


def read_key_file(path: Path) -> SigningKey:
    """Read the key in `path`. Raises `InvalidArgument` if the file is missing or malformed."""
    try:
        return _parse_key_set(path.read_bytes(), str(path))
    except FileNotFoundError:
        raise InvalidArgument(f"there is no {path}; run `ardor keys generate`") from None


def create_key_file(path: Path, key: SigningKey) -> None:
    """Write `key` with mode 0600. Raises `InvalidArgument` if `path` exists or is published."""
    _check_key_location(path)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        message = f"{path} exists; choose another name, or run `ardor keys rotate` on it"
        raise InvalidArgument(message) from None
    with os.fdopen(descriptor, "w") as file:
        file.write(key.serialize_key())
        file.flush()
        os.fsync(descriptor)


def update_key_file(path: Path, key: SigningKey) -> None:
    """Replace the key file at `path` atomically, so that a failure leaves it unchanged."""
    _check_key_location(path)
    target = path.resolve()
    with TemporaryDirectory(prefix=".ardor-", dir=target.parent) as staging_directory:
        create_key_file(Path(staging_directory, "key"), key)
        Path(staging_directory, "key").replace(target)


def _check_key_location(path: Path) -> None:
    for directory in (*path.resolve().parents, *(path.parent.resolve() / path.name).parents):
        if directory.name == ".well-known" or (directory / ".well-known/ard.json").exists():
            raise InvalidArgument(
                f"{path} is inside {directory}, which gets published; keep the key outside it"
            )


def _parse_key_set(content: bytes, source: str) -> SigningKey:
    """Parse a key file. Errors name `source` and never include any of `content`."""
    fix = "use the complete content of a file from `ardor keys generate`"
    document = parse_json_object(content)
    if document is None:
        raise InvalidArgument(f"{source} is not a well-formed JSON object; {fix}")
    jwks = filter_objects(document.get("keys"))
    try:
        keys = [ECKey.import_key(members) for members in jwks]
    except JoseError, KeyError, TypeError, ValueError:
        raise InvalidArgument(f"{source} contains a malformed key; {fix}") from None
    if not (keys and keys[0].is_private and all(key.curve_name == _CURVE for key in keys)):
        raise InvalidArgument(f"{source} contains no private {_CURVE} key; {fix}")
    return SigningKey(keys[0], tuple(keys[1:]))


def build_did_document(publisher: str, key: SigningKey) -> Json:
    """Build the document to serve at `https://<publisher>/.well-known/did.json`."""
    did = _format_did(publisher)
    methods = [
        {
            "id": f"{did}#{get_key_name(published)}",
            "type": "JsonWebKey2020",
            "controller": did,
            "publicKeyJwk": get_public_jwk(published),
        }
        for published in key.published
    ]
    return {
        "@context": [
            "https://www.w3.org/ns/did/v1",
            "https://w3id.org/security/suites/jws-2020/v1",
        ],
        "id": did,
        "verificationMethod": methods,
        "assertionMethod": [method["id"] for method in methods],
    }


def sign_catalog(
    catalog: Json, publisher: str, key: SigningKey, *, now: datetime, expires_at: datetime | None
) -> Json:
    """Return a signed copy of `catalog` for `ard.json`.

    The signer becomes its `host.identifier` if it has a `host` without one, as the did:web catalog
    profile requires. Raises `InvalidArgument` if an entry has neither a `digest` nor an HTTPS
    `url`, belongs to another publisher, or contains a number that canonical JSON cannot represent.
    """
    signer = _CatalogSigner(publisher.lower(), key, now, expires_at)
    unsigned = strip_signatures(catalog)
    unsigned["entries"] = [signer.sign_entry(entry) for entry in unsigned["entries"]]
    if host := get_object(unsigned, "host"):
        unsigned["host"] = {**host, "identifier": host.get("identifier", _format_did(publisher))}
    return signer.sign_object(unsigned, CATALOG_TYP)


def convert_to_v09(signed: Json) -> Json:
    """Return `signed` for `ai-catalog.json`, with entry signatures but no catalog signature."""
    return omit_members(signed, "signature")


def strip_signatures(catalog: Json) -> Json:
    """Return a copy of `catalog` without the members that `sign_catalog` adds."""
    unsigned = omit_members(catalog, "signature")
    entries, host = catalog.get("entries"), get_object(catalog, "host")
    if isinstance(entries, list):
        unsigned["entries"] = [
            _strip_entry_signatures(entry) if isinstance(entry, dict) else entry
            for entry in entries
        ]
    signers = [get_object(catalog, "signature").get("signer")] + [
        trust_manifest.get("identity")
        for entry in filter_objects(entries)
        if "signature" in (trust_manifest := get_object(entry, "trustManifest"))
    ]
    if host.get("identifier", "") in signers:
        unsigned["host"] = omit_members(host, "identifier")
    return unsigned


def _strip_entry_signatures(entry: Json) -> Json:
    trust_manifest = omit_members(get_object(entry, "trustManifest"), "signature")
    manifests = (
        omit_members(manifest, "subject", "signature")
        if "signature" in manifest and manifest.get("contributor") == trust_manifest.get("identity")
        else manifest
        for manifest in filter_objects(entry.get("trustManifests"))
    )
    replacements = {
        "trustManifest": trust_manifest
        if omit_members(trust_manifest, "identity", "identityType")
        else None,
        "trustManifests": [
            manifest for manifest in manifests if manifest.keys() != {"contributor"}
        ],
    }
    return {
        name: replacements.get(name, value)
        for name, value in entry.items()
        if replacements.get(name, True)
    }


def _build_subject(entry: Json) -> Json:
    """Return the `subject` that binds a trust manifest to the release in `entry`.

    The URL is bound only if there is no digest, so that mirrors can serve the artifact.
    """
    if "digest" not in entry and not is_https_url(entry.get("url")):
        raise InvalidArgument(
            f"{entry['identifier']} needs a `digest` or an HTTPS `url` before it is signed"
        )
    members = ("identifier", "type", "digest" if "digest" in entry else "url", "version")
    subject = {name: entry[name] for name in members if name in entry}
    if extensions := get_object(entry, "extensions"):
        # A value without a canonical form is reported when the whole entry is signed.
        subject["extensionDigests"] = {
            key: compute_digest(canonicalize_json(value) or b"")
            for key, value in extensions.items()
        }
    return subject


def _format_did(publisher: str) -> str:
    return f"did:web:{publisher.lower()}"


class _CatalogSigner:
    def __init__(
        self, publisher: str, key: SigningKey, now: datetime, expires_at: datetime | None
    ) -> None:
        self._publisher, self._did, self._key = publisher, _format_did(publisher), key
        self._kid = f"{self._did}#{key.name}"
        self._signature_members = {
            "signer": self._did,
            "profile": PROFILE,
            "issuedAt": format_time(now),
        }
        if expires_at:
            self._signature_members["expiresAt"] = format_time(expires_at)

    def sign_entry(self, entry: Json) -> Json:
        identifier = parse_identifier(entry["identifier"])
        if self._publisher not in get_publisher_hosts(identifier):
            raise InvalidArgument(f"{self._publisher} cannot sign for {identifier.text}")
        manifests = filter_objects(entry.get("trustManifests"))
        own_manifests = [item for item in manifests if item.get("contributor") == self._did]
        subject = _build_subject(entry)
        signed_manifests = [
            self.sign_object({**manifest, "subject": subject}, MANIFEST_TYP)
            for manifest in own_manifests or [{"contributor": self._did}]
        ]
        other_manifests = [item for item in manifests if item not in own_manifests]
        trust_manifest = {
            **get_object(entry, "trustManifest"),
            "identity": self._did,
            "identityType": "did",
        }
        signed_payload = {
            **entry,
            "trustManifest": trust_manifest,
            "trustManifests": [*other_manifests, *signed_manifests],
        }
        return {
            **signed_payload,
            "trustManifest": {**trust_manifest, "signature": self._sign_payload(signed_payload)},
        }

    def sign_object(self, value: Json, typ: str) -> Json:
        jws = self._sign_payload({**value, "signature": self._signature_members}, typ=typ)
        return {**value, "signature": {**self._signature_members, "jws": jws}}

    def _sign_payload(self, payload: Json, **header: str) -> str:
        jws = sign_detached({**header, "kid": self._kid}, payload, self._key.private)
        if jws is None:
            name = payload.get("identifier", "the catalog")
            raise InvalidArgument(
                f"{name} contains a number too large to sign; write it as a string"
            )
        return jws
