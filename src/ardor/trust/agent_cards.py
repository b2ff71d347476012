"""Verifies the `signatures` inside an A2A agent card.

- Keys come from the operator's pins, or else from `/.well-known/` on the publisher's host. The
  signer chooses `jku`, so it can only select a document there.
- A signature fails only on proof: it names a key of the publisher, and that key did not sign this
  card. A2A 0.3 defines no canonical form, so the signature of such a card never fails.
- One valid signature is sufficient.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ardor.catalog import media
from ardor.catalog.entry import Entry
from ardor.catalog.identifier import Identifier, get_publisher_hosts, is_publisher_identity
from ardor.catalog.serialization import (
    Json,
    filter_objects,
    get_string,
    has_duplicate_keys,
    iter_containers,
    parse_json,
    to_object,
)
from ardor.errors import format_truncated
from ardor.trust.claims import EvidenceDocuments
from ardor.trust.identity import get_key_url, is_well_known, qualify_kid
from ardor.trust.jws import JwsToken, PublicKey, encode_json, parse_token
from ardor.trust.keyring import Keyring, TrustAnchors
from ardor.trust.schemes import omit_members
from ardor.trust.verdict import Check, CheckFailed, CheckIncomplete, SignatureState

if TYPE_CHECKING:
    from google.protobuf.descriptor import Descriptor

MAX_CARD_SIGNATURES = 8

_CHECK_NAME = "card signature"
_MAX_CARD_DEPTH = 64
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {})


class CardResult(NamedTuple):
    state: SignatureState
    check: Check
    keys: tuple[str, ...] = ()
    """The full ID and the thumbprint of the key that signed."""


def read_signed_card(entry: Entry, documents: EvidenceDocuments) -> Json | None:
    """Return the artifact of `entry` if it is an available agent card that has signatures."""
    if entry.type != media.A2A:
        return None
    card = entry.document.get("data")
    content = documents.get_content(entry.document.get("url", ""))
    if content and b'"signatures"' in content.raw:
        with suppress(ValueError, RecursionError):
            card = parse_json(content.raw)
    return card if isinstance(card, dict) and card.get("signatures") else None


def list_card_key_urls(card: Json, identifier: Identifier, anchors: TrustAnchors) -> list[str]:
    """Return the URLs of the key documents that may verify the signatures of `card`."""
    tokens = [] if anchors.get_pinned_keys(identifier) else _parse_tokens(card)
    sources = (source for token in tokens for source in _list_key_sources(token, identifier))
    return list(dict.fromkeys(url for _, url in sources))


def verify_card(card: Json, identifier: Identifier, keyring: Keyring) -> CardResult:
    """Return the best result among the signatures of `card`."""
    payloads = _CardPayloads(card)
    result = CardResult("unverifiable", Check(_CHECK_NAME, "incomplete", "it is not a JWS"))
    for token in _parse_tokens(card):
        try:
            key_ids = _verify_token(token, payloads, identifier, keyring)
        except CheckFailed as error:
            result = CardResult("invalid", Check(_CHECK_NAME, "failed", str(error)))
        except CheckIncomplete as error:
            if result.state != "invalid":
                result = CardResult("unverifiable", Check(_CHECK_NAME, "incomplete", str(error)))
        else:
            detail = f"{format_truncated(key_ids[0])} signed the agent card"
            return CardResult("valid", Check(_CHECK_NAME, "passed", detail), key_ids)
    return result


def _parse_tokens(card: Json) -> list[JwsToken]:
    tokens = (
        parse_token(f"{get_string(signature, 'protected')}..{get_string(signature, 'signature')}")
        for signature in filter_objects(card["signatures"])[:MAX_CARD_SIGNATURES]
    )
    return [token for token in tokens if token]


def _list_key_sources(token: JwsToken, identifier: Identifier) -> list[tuple[str, str]]:
    """Return the publisher's (identity, key URL) pairs for `token`; none for another signer."""
    is_qualified = token.kid.startswith(("did:", "https:"))
    signer = token.kid.partition("#")[0] if is_qualified else get_string(token.header, "jku")
    if signer and not is_publisher_identity(signer, identifier):
        return []
    if (url := get_key_url(signer)) and is_well_known(url):
        return [(signer, url)]
    return [
        (identity, get_key_url(identity) or "")
        for host in get_publisher_hosts(identifier)[-1:]
        for identity in (f"did:web:{host}", f"https://{host}/.well-known/jwks.json")
    ]


def _iter_publisher_keys(
    token: JwsToken, identifier: Identifier, keyring: Keyring
) -> Iterator[tuple[str, PublicKey]]:
    """Yield (identity, key) for each key of the publisher that could have made `token`."""
    if pinned_keys := keyring.anchors.get_pinned_keys(identifier):
        yield from ((f"did:web:{identifier.publisher}", key) for key in pinned_keys)
        return
    for identity, url in _list_key_sources(token, identifier):
        with suppress(CheckFailed, CheckIncomplete):
            keys = keyring.find_published_keys(identity, url, token.kid)
            yield from ((identity, key) for key in keys if key.is_assertion_method is not False)


def _verify_token(
    token: JwsToken, payloads: _CardPayloads, identifier: Identifier, keyring: Keyring
) -> tuple[str, ...]:
    """Return the IDs of the key that made `token`. Raises `CheckFailed` or `CheckIncomplete`."""
    try:
        token.check_header()
    except CheckFailed as error:  # a shared secret is valid in A2A, but proves nothing to others
        raise CheckIncomplete(str(error)) from None
    is_publisher_key_named = False
    for identity, key in _iter_publisher_keys(token, identifier, keyring):
        kid = qualify_kid(identity, key.kid) if key.kid else ""
        if payloads.is_signed_by(token, key):
            return (kid, key.thumbprint) if kid else (key.thumbprint,)
        is_publisher_key_named |= bool(key.material) and kid == qualify_kid(identity, token.kid)
    if not (is_publisher_key_named and _list_key_sources(token, identifier)):
        raise CheckIncomplete(f"{format_truncated(token.kid)} is not a known key of the publisher")
    if "supportedInterfaces" not in payloads.card:
        raise CheckIncomplete("it does not match, but A2A 0.3 defines no canonical form")
    raise CheckFailed("it does not match: the card has changed, or another key made it")


class _CardPayloads:
    """The forms in which a signer may have canonicalized `card`, each encoded at most once."""

    def __init__(self, card: Json) -> None:
        self._has_duplicate_keys = has_duplicate_keys(card)
        self.card = omit_members(card, "signatures")

    def is_signed_by(self, token: JwsToken, key: PublicKey) -> bool:
        """Return True if `key` signed the card. Raises `CheckIncomplete` if it signed only part."""
        if self._has_duplicate_keys or self._published_payload is None:
            raise CheckIncomplete("the card has no canonical JSON form")
        if token.find_signing_key([key], self._published_payload):
            return True
        if not any(token.find_signing_key([key], payload) for payload in self._reduced_payloads):
            return False
        if not self._has_only_signed_values:
            raise CheckIncomplete("the card has members that its signature does not cover")
        return True

    @cached_property
    def _published_payload(self) -> str | None:
        is_too_deep = any(depth > _MAX_CARD_DEPTH for depth, _ in iter_containers(self.card))
        return None if is_too_deep else encode_json(self.card)

    @cached_property
    def _defined_members(self) -> Json:
        from a2a.types import AgentCard

        return to_object(_select_defined_members(self.card, AgentCard.DESCRIPTOR))

    @cached_property
    def _reduced_payloads(self) -> list[str]:
        """The specification's form, and that of the Python SDK, which drops all empty values."""
        forms = (self._defined_members, _remove_empty_values(self._defined_members))
        return list(filter(None, map(encode_json, forms)))

    @cached_property
    def _has_only_signed_values(self) -> bool:
        """True if each value is signed, or is a 0.3 member that SDK servers derive from those."""
        from a2a.compat.v0_3.conversions import to_compat_agent_card
        from a2a.types import AgentCard
        from google.protobuf.json_format import ParseDict

        unsigned = set(_iter_leaves(self.card)) - set(_iter_leaves(self._defined_members))
        with suppress(Exception):  # the SDK raises many exception types for an unusual card
            card = ParseDict(self._defined_members, AgentCard())  # type: ignore[no-untyped-call]
            derived = to_compat_agent_card(card)
            unsigned -= set(_iter_leaves(derived.model_dump(mode="json", exclude_none=True)))
        return not unsigned


def _select_defined_members(value: Any, message: Descriptor | None) -> Any:
    """Return the members that `message` defines, without defaults that a signer omits."""
    from google.api.field_behavior_pb2 import FieldBehavior, field_behavior

    if isinstance(value, list):
        return [_select_defined_members(item, message) for item in value]
    if not (isinstance(value, dict) and message) or message.full_name == "google.protobuf.Struct":
        return value
    if message.GetOptions().map_entry:  # type: ignore[no-untyped-call]
        value_type = message.fields_by_name["value"].message_type
        return {key: _select_defined_members(item, value_type) for key, item in value.items()}
    members = {}
    for field in message.fields:
        member = value.get(field.json_name)
        is_required = FieldBehavior.REQUIRED in field.GetOptions().Extensions[field_behavior]
        if member is not None and (member or is_required or field.has_presence):
            members[field.json_name] = _select_defined_members(member, field.message_type)
    return members


def _remove_empty_values(value: Any) -> Any:
    if isinstance(value, list):
        return [item for item in map(_remove_empty_values, value) if item not in _EMPTY_VALUES]
    if isinstance(value, dict):
        members = {name: _remove_empty_values(member) for name, member in value.items()}
        return {name: member for name, member in members.items() if member not in _EMPTY_VALUES}
    return value


def _iter_leaves(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[object, ...]]:
    """Yield the path and value of each scalar in `value` that is not a default."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_leaves(child, (*path, key))
    elif value:
        yield path, value
