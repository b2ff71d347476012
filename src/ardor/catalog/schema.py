"""Schema checks for `host`, `publisher` and trust manifests, and the stricter rules of ARD v0.9."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ardor.catalog.identifier import is_v09_identifier
from ardor.catalog.serialization import Json, get_object, to_list

SchemaViolation = tuple[str, str]
"""A relative JSON pointer and a description of the violation."""

_URI_PATTERN = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:\S*")


class _ScalarSchema(NamedTuple):
    expected: str
    """Describes the valid values, for messages."""
    is_valid: Callable[[Any], object]
    is_valid_v09: Callable[[Any], object] = lambda _: True


class _ArraySchema(NamedTuple):
    item: _ScalarSchema | _ObjectSchema


class _ObjectSchema(NamedTuple):
    members: dict[str, _ScalarSchema | _ArraySchema | _ObjectSchema]
    required: tuple[str, ...]
    required_by_v09: tuple[str, ...] = ()
    is_closed: bool = False
    """True if members other than `members` are violations."""


def _is_string(value: object) -> bool:
    return isinstance(value, str)


_IDENTITY_TYPES = ("spiffe", "did", "https", "other")
_RELATIONS = ("derivedFrom", "publishedFrom", "copiedFrom")

_STRING = _ScalarSchema("a string", _is_string)
_URI = _ScalarSchema(
    "an absolute URI", lambda value: _is_string(value) and _URI_PATTERN.fullmatch(value)
)
_IDENTITY_TYPE = _ScalarSchema(f"one of {', '.join(_IDENTITY_TYPES)}", _IDENTITY_TYPES.__contains__)
_RELATION = _ScalarSchema(f"one of {', '.join(_RELATIONS)}", _is_string, _RELATIONS.__contains__)

_TRUST_SCHEMA = _ObjectSchema(
    {
        "identifier": _STRING,
        "version": _STRING,
        "governanceUri": _URI,
        "verificationMethods": _ArraySchema(_STRING),
    },
    ("identifier", "version"),
)
_ATTESTATION = _ObjectSchema(
    {"type": _STRING, "uri": _URI, "mediaType": _STRING, "digest": _STRING},
    ("type", "uri"),
    ("mediaType",),
)
_PROVENANCE = _ObjectSchema(
    {"relation": _RELATION, "sourceId": _STRING, "sourceDigest": _STRING}, ("relation", "sourceId")
)
_TRUST_MANIFEST = _ObjectSchema(
    {
        "identity": _STRING,
        "identityType": _IDENTITY_TYPE,
        "trustSchema": _TRUST_SCHEMA,
        "attestations": _ArraySchema(_ATTESTATION),
        "provenance": _ArraySchema(_PROVENANCE),
        "signature": _STRING,
    },
    ("identity",),
)
_HOST = _ObjectSchema(
    {
        "displayName": _STRING,
        "identifier": _STRING,
        "documentationUrl": _URI,
        "logoUrl": _URI,
        "trustManifest": _TRUST_MANIFEST,
    },
    ("displayName",),
)

_ANY = _ScalarSchema("any value", lambda _: True)
_OBJECT = _ObjectSchema({}, ())


def _create_closed_schema(
    required: str, optional: str = "", **members: _ScalarSchema | _ArraySchema | _ObjectSchema
) -> _ObjectSchema:
    """Create a schema from space-separated names. A name that is not in `members` is a string."""
    string_members = dict.fromkeys(f"{required} {optional}".split(), _STRING)
    return _ObjectSchema({**string_members, **members}, tuple(required.split()), is_closed=True)


_CONTRIBUTED_MANIFEST = _create_closed_schema(
    "",
    contributor=_URI,
    subject=_create_closed_schema(
        "identifier type", "digest version", url=_URI, extensionDigests=_OBJECT
    ),
    signature=_create_closed_schema("signer profile issuedAt jws", "expiresAt"),
    additionalSignatures=_ANY,
    trustSchema=_TRUST_SCHEMA._replace(is_closed=True),
    attestations=_ArraySchema(
        _create_closed_schema(
            "type uri",
            "digest description",
            uri=_URI,
            size=_ScalarSchema("a byte count", lambda value: type(value) is int and value >= 0),
        )
    ),
    provenance=_ArraySchema(
        _create_closed_schema(
            "relation sourceId", "sourceDigest signatureRef", registryUri=_URI, statementUri=_URI
        )
    ),
    extensions=_OBJECT,
)
_PUBLISHER = _ObjectSchema(
    {"identifier": _STRING, "displayName": _STRING, "identityType": _STRING},
    ("identifier", "displayName"),
)
_V1_ENTRY = _ObjectSchema({"publisher": _PUBLISHER, "digest": _STRING}, ())

_SPEC_VERSIONS = ("1.0", "0.9")
"""What ARD and the AI Catalog version that it pins write as `specVersion`."""
_V09_ROOT_MEMBERS = frozenset({"specVersion", "host", "entries"})
V09_HOST_MEMBERS = frozenset(_HOST.members)


def find_trust_manifest_violations(manifest: Json) -> Iterator[SchemaViolation]:
    """Yield the schema violations of a `trustManifest`."""
    return _find_violations(manifest, _TRUST_MANIFEST, "", "trustManifest")


def find_host_violations(host: Json) -> Iterator[SchemaViolation]:
    """Yield the schema violations of a manifest's `host`."""
    return _find_violations(host, _HOST, "", "host")


def find_v1_entry_violations(entry: Json) -> Iterator[SchemaViolation]:
    """Yield the violations in the members of `entry` that ARD v1.0 added."""
    yield from _find_violations(entry, _V1_ENTRY, "", "entry")
    for index, manifest in enumerate(to_list(entry.get("trustManifests"))):
        if isinstance(manifest, dict):
            pointer = f"/trustManifests/{index}"
            yield from _find_violations(manifest, _CONTRIBUTED_MANIFEST, pointer, "trustManifests")
            signer = get_object(manifest, "signature").get("signer")
            if signer is not None and signer != manifest.get("contributor"):
                yield f"{pointer}/signature/signer", "`signer` differs from `contributor`"
            if "subject" in manifest and not get_object(manifest, "subject").keys() & {
                "digest",
                "url",
            }:
                yield f"{pointer}/subject", "`subject` has neither `digest` nor `url`"


def find_v09_root_violations(root: Json) -> Iterator[SchemaViolation]:
    """Yield what only ARD v0.9 rejects in the manifest `root`, apart from its entries."""
    if root.get("specVersion") not in _SPEC_VERSIONS:
        yield "/specVersion", 'v0.9 requires "specVersion": "1.0"'
    yield from _find_unknown_members("", root, _V09_ROOT_MEMBERS)
    yield from _find_v09_violations(root.get("host"), _HOST, "/host")


def find_v09_entry_violations(document: Json) -> Iterator[SchemaViolation]:
    """Yield what only ARD v0.9 rejects in the normalized entry `document`."""
    if not is_v09_identifier(document["identifier"]):
        yield "/identifier", "v0.9 allows only urn:air: names of letters, digits, '.', '_' and '-'"
    if trust := document.get("trustManifest"):
        yield from _find_v09_violations(trust, _TRUST_MANIFEST, "/trustManifest")


def _find_violations(
    value: Any, schema: _ScalarSchema | _ArraySchema | _ObjectSchema, pointer: str, name: str
) -> Iterator[SchemaViolation]:
    match schema, value:
        case _ObjectSchema(), dict():
            missing = (member for member in schema.required if member not in value)
            yield from ((pointer, f"`{member}` is missing") for member in missing)
            if schema.is_closed:
                yield from _find_unknown_members(pointer, value, frozenset(schema.members), "v1.0")
            for member, member_schema in schema.members.items():
                if member in value:
                    yield from _find_violations(
                        value[member], member_schema, f"{pointer}/{member}", member
                    )
        case _ArraySchema(), list():
            for index, item in enumerate(value):
                yield from _find_violations(
                    item, schema.item, f"{pointer}/{index}", f"{name}[{index}]"
                )
        case _ScalarSchema(), _:
            if not schema.is_valid(value):
                yield pointer, f"`{name}` is not {schema.expected}"
        case _:
            yield (
                pointer,
                f"`{name}` is not an {'array' if type(schema) is _ArraySchema else 'object'}",
            )


def _find_v09_violations(
    value: Any, schema: _ScalarSchema | _ArraySchema | _ObjectSchema, pointer: str
) -> Iterator[SchemaViolation]:
    match schema, value:
        case _ObjectSchema(), dict():
            yield from _find_unknown_members(pointer, value, frozenset(schema.members))
            missing = (member for member in schema.required_by_v09 if member not in value)
            yield from ((pointer, f"v0.9 requires `{member}`") for member in missing)
            for member, member_schema in schema.members.items():
                yield from _find_v09_violations(
                    value.get(member), member_schema, f"{pointer}/{member}"
                )
        case _ArraySchema(), list():
            for index, item in enumerate(value):
                yield from _find_v09_violations(item, schema.item, f"{pointer}/{index}")
        case _ScalarSchema(), str() if not schema.is_valid_v09(value):
            yield pointer, f"v0.9 allows only {schema.expected}"


def _find_unknown_members(
    pointer: str, value: Json, allowed: frozenset[str], version: str = "v0.9"
) -> Iterator[SchemaViolation]:
    if unknown_members := sorted(value.keys() - allowed):
        yield (
            pointer,
            f"{version} does not allow {', '.join(f'`{name}`' for name in unknown_members)} here",
        )
