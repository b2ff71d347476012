"""An independent implementation of each signature scheme and of attestations, for tests.

    signer = Signer("acme.example")
    signer.publish_keys(web.add_site("acme.example"))  # or give signer.evidence to the verifier
    entry = signer.sign_whole_entry(entry)  # or sign_manifest, sign_singular_manifest
    root = signer.sign_catalog(root)  # or sign_catalog_as_string
    attestation = Signer("auditor.example").create_attestation("SOC2", subject=identifier)

A subject binds the entry's `digest`, or its `url` if it has no digest.
"""

import hashlib
import json
from base64 import urlsafe_b64encode
from datetime import UTC, datetime, timedelta

import rfc8785
from joserfc import jwa, jwk

_ALGORITHMS = {model.name: model for model in jwa.JWS_ALGORITHMS}
_KEY_TYPES = {"ES256": ("EC", "P-256"), "ES384": ("EC", "P-384"), "EdDSA": ("OKP", "Ed25519")}


def compute_digest(content):
    """Return the digest of bytes, or of the canonical JSON of inline data."""
    content = content if isinstance(content, bytes) else rfc8785.dumps(content)
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def encode_base64url(content):
    content = content if isinstance(content, bytes) else rfc8785.dumps(content)
    return urlsafe_b64encode(content).rstrip(b"=").decode()


def _format_validity(issued, expires):
    issued = issued or datetime.now(UTC) - timedelta(minutes=1)
    dates = {"issuedAt": issued, "expiresAt": expires}
    return {name: instant.isoformat() for name, instant in dates.items() if instant}


def _build_subject(entry):
    entry = {"digest": compute_digest(entry["data"]), **entry} if "data" in entry else entry
    names = ("identifier", "type", "digest" if "digest" in entry else "url", "version")
    return entry, {name: entry[name] for name in names if name in entry}


class Signer:
    def __init__(self, domain, *, alg="ES256", name="key-1", identity=None):
        """`identity` is `did:web:<domain>`, unless an HTTPS or SPIFFE one is given."""
        self.domain, self.alg = domain, alg
        self.identity = identity or f"did:web:{domain}"
        self.kid = name if identity else f"{self.identity}#{name}"
        self.key = jwk.generate_key(*_KEY_TYPES.get(alg, ("RSA", 2048)))
        self.thumbprint = self.key.thumbprint()

    def get_jwks(self):
        return {"keys": [self.key.as_dict(private=False, kid=self.kid)]}

    def get_did_document(self, *others):
        """Return the DID document, including the keys of `others`, as during a key rotation."""
        methods = [
            {
                "id": signer.kid,
                "controller": self.identity,
                "publicKeyJwk": signer.key.as_dict(False),
            }
            for signer in (self, *others)
        ]
        assertion_methods = [method["id"] for method in methods]
        return {
            "id": self.identity,
            "verificationMethod": methods,
            "assertionMethod": assertion_methods,
        }

    @property
    def did_url(self):
        return f"https://{self.domain}/.well-known/did.json"

    @property
    def evidence(self):
        if self.identity.startswith("https://"):
            return {self.identity: json.dumps(self.get_jwks()).encode()}
        return {self.did_url: json.dumps(self.get_did_document()).encode()}

    def publish_keys(self, site, *others):
        return site.put_page("/.well-known/did.json", self.get_did_document(*others))

    def create_jws(self, payload, *, detached=True, **header):
        protected = encode_base64url({"alg": self.alg, "kid": self.kid, **header})
        encoded = encode_base64url(payload)
        signature = _ALGORITHMS[self.alg].sign(f"{protected}.{encoded}".encode(), self.key)
        return f"{protected}.{'' if detached else encoded}.{encode_base64url(signature)}"

    def sign_manifest(self, entry, *, issued=None, expires=None, **members):
        """Append a signed manifest to the `trustManifests` of `entry`."""
        entry, subject = _build_subject(entry)
        manifest = {"contributor": self.identity, "subject": subject, **members}
        signed = self._sign_object(manifest, "ai-catalog-trust-manifest+jws", issued, expires)
        return {**entry, "trustManifests": [*entry.get("trustManifests", []), signed]}

    def sign_singular_manifest(self, entry, *, issued=None, expires=None, header=None, **members):
        """Add a signed `trustManifest` that covers only its subject."""
        entry, subject = _build_subject(entry)
        trust = {
            **self._build_trust_manifest(entry, issued, expires),
            "subject": subject,
            **members,
        }
        return {
            **entry,
            "trustManifest": {**trust, "signature": self.create_jws(trust, **header or {})},
        }

    def sign_whole_entry(self, entry, *, issued=None, expires=None, **members):
        """Add a `trustManifest` whose signature covers the whole entry."""
        trust = {**self._build_trust_manifest(entry, issued, expires), **members}
        signature = self.create_jws({**entry, "trustManifest": trust})
        return {**entry, "trustManifest": {**trust, "signature": signature}}

    def sign_catalog(self, root, *, issued=None, expires=None):
        return self._sign_object(root, "ai-catalog+jws", issued, expires)

    def sign_catalog_as_string(self, root):
        return {**root, "signature": self.create_jws(root)}

    def create_token(self, kind, *, subject, expires=None, **claims):
        claims = {"iss": self.identity, "sub": subject, "type": kind, **claims}
        claims |= {"exp": expires.timestamp()} if expires else {}
        return self.create_jws(claims, detached=False, typ="JWT").encode()

    def create_attestation(self, kind, **claims):
        """Create an item for `attestations`, with its token in a `data:` URI."""
        token = self.create_token(kind, **claims)
        uri = f"data:application/jwt,{token.decode()}"
        return {
            "type": kind,
            "uri": uri,
            "mediaType": "application/jwt",
            "digest": compute_digest(token),
        }

    def _build_trust_manifest(self, entry, issued, expires):
        existing_members = {
            name: value
            for name, value in entry.get("trustManifest", {}).items()
            if name != "signature"
        }
        return {**existing_members, "identity": self.identity, **_format_validity(issued, expires)}

    def _sign_object(self, value, typ, issued, expires):
        signature_members = {
            "signer": self.identity,
            "profile": "did-web-v1",
            **_format_validity(issued, expires),
        }
        jws = self.create_jws({**value, "signature": signature_members}, typ=typ)
        return {**value, "signature": {**signature_members, "jws": jws}}
