"""Derives identifiers from the names of artifacts."""

import hashlib
import re
import unicodedata
from typing import Literal

from ardor.catalog import media

IdentifierForm = Literal["name:kind", "kind:name"]
"""The order of an identifier's last components. ARD v1.0 defines `name:kind`."""

_MAX_SLUG_LENGTH = 100
_SLUG_HASH_LENGTH = 8

_KINDS = {
    media.MCP: "mcp",
    media.A2A: "agent",
    media.OPENAPI: "api",
    **dict.fromkeys(media.SKILL_PACKAGINGS, "skill"),
}


def mint_identifier(publisher: str, name: str, media_type: str) -> str:
    """Return `urn:air:<publisher>:<name>[:<kind>]`, which is valid in every ARD version.

    `name` is any text. The kind is omitted if `media_type` has none.
    """
    publisher = publisher.lower()
    return f"urn:air:{publisher}:{create_entry_name(publisher, name, media_type, 'name:kind')}"


def create_entry_name(publisher: str, name: str, media_type: str, form: IdentifierForm) -> str:
    """Return the part of an identifier that follows `publisher`, such as `pager:mcp`."""
    media_type, segments = media.canonicalize_type(media_type), [name]
    if media_type == media.MCP and "/" in name:
        namespace, _, name = name.partition("/")
        segments = [name] if namespace.lower() == reverse_domain(publisher) else [namespace, name]
    slugs, kind = list(map(create_slug, segments)), _KINDS.get(media_type)
    # "." separates the namespace from the name, because ARD v0.9 does not allow "/".
    components = [".".join(slugs), kind] if form == "name:kind" else [kind, *slugs]
    return ":".join(filter(None, components))


def reverse_domain(domain: str) -> str:
    return ".".join(reversed(domain.split(".")))


def create_slug(name: str) -> str:
    """Convert `name` to characters that every ARD version allows in an identifier.

    A hash suffix keeps names distinct if the conversion drops letters or truncates.
    """
    decomposed = unicodedata.normalize("NFKD", name.casefold())
    slug = re.sub(r"[^a-z0-9._]+", "-", re.sub("[\u0300-\u036f]", "", decomposed)).strip("-._")
    is_lossy = any(map(str.isalnum, re.findall(r"[^\0-\x7f]", decomposed)))
    if slug and not is_lossy and len(slug) <= _MAX_SLUG_LENGTH:
        return slug
    name_hash = hashlib.sha256(name.encode()).hexdigest()[:_SLUG_HASH_LENGTH]
    return f"{slug[:_MAX_SLUG_LENGTH]}-{name_hash}".lstrip("-")
