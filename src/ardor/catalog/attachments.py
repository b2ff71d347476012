"""Artifacts that are submitted with their entries, for the registry to host.

The `url` of such an entry is the artifact's digest. The manifest's `attachments` member maps each
digest to the bytes in base64.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable

from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json, get_object
from ardor.errors import InvalidArgument

ATTACHMENTS_MEMBER = "attachments"
ARTIFACTS_PATH = "/artifacts"
"""The route under which a registry serves each hosted artifact by its digest."""

_DIGEST_URL = re.compile(r"sha256:[0-9a-f]{64}")


def is_digest_url(url: object) -> bool:
    """Return True if `url` names a hosted artifact by its digest, rather than a location."""
    return isinstance(url, str) and bool(_DIGEST_URL.fullmatch(url))


def encode_attachments(contents: Iterable[bytes]) -> Json:
    """Return the manifest members that attach `contents`; none if it is empty."""
    attachments = {compute_digest(content): b64encode(content).decode() for content in contents}
    return {ATTACHMENTS_MEMBER: attachments} if attachments else {}


def decode_attachment(root: Json, digest: str) -> bytes:
    """Return the artifact that the manifest `root` attaches as `digest`.

    Raises `InvalidArgument` if it is absent, is not base64, or has another digest.
    """
    encoded = get_object(root, ATTACHMENTS_MEMBER).get(digest)
    if not isinstance(encoded, str):
        raise InvalidArgument(f"`{ATTACHMENTS_MEMBER}` has no artifact {digest}")
    try:
        content = b64decode(encoded, validate=True)
    except ValueError:
        raise InvalidArgument(f"the attachment {digest} is not base64") from None
    if (actual_digest := compute_digest(content)) != digest:
        raise InvalidArgument(f"the attachment {digest} has the digest {actual_digest}")
    return content
