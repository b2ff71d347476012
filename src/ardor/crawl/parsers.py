"""Parses HTML pages and `Link` headers, and detects error pages and truncation."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from itertools import islice
from typing import Any, NamedTuple, override

import msgspec
import webencodings

from ardor.catalog import media
from ardor.catalog.findings import Finding
from ardor.catalog.identifier import is_absolute_uri
from ardor.catalog.manifest import Manifest, has_too_many_values, read_document
from ardor.catalog.serialization import Json, filter_objects, get_string, parse_json, to_list
from ardor.config import Limits
from ardor.trust.keyring import is_key_document

# Error pages and truncation
_HTML_START = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(?><\?xml[^>]*>\s*|<!--.*?-->\s*)*+"
    rb"<(?:!doctype\s+html|html|head|body|title|meta|link|script|h1|div|center|p|br)\b",
    re.IGNORECASE | re.DOTALL,
)
_TRUNCATED_NUMBER = re.compile(rb"[-+]\Z|\d[.eE]\Z")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?=[{\[])")

# HTML pages and `Link` headers
_MANIFEST_RELATIONS = frozenset({"ard", "ai-catalog"})
_LINK_VALUE = re.compile(r'<([^<>]*)>((?:[^,"<]|"[^"]*")*)')
_LINK_PARAMETER = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"([^"]*)"|([^;\s]*))')
_MAX_ELEMENTS = 10_000
_CHARSET_SCAN_BYTES = 1024
_MIN_SHARED_WORD_FRACTION = 0.7
_ELEMENT = re.compile(
    rb"(?P<comment><!--.*?(?:-->|\Z))|<(?:link|base)\s[^<>]{0,4000}+>"
    rb"|<script(?=[\s>])(?:[^<>\"']|\"[^<>\"]*+\"|'[^<>']*+'){0,4000}+>.*?(?:</script|\Z)",
    re.IGNORECASE | re.DOTALL,
)
_CHARSET = re.compile(rb"<meta[^>]+charset\s*=\W*([\w-]+)", re.IGNORECASE)
_TAG = re.compile(rb"<[^<>]*>")
_URN = re.compile(r"urn:air?:", re.IGNORECASE)
_ARD_MARKER = re.compile(r"urn:air?:|agenticresourcediscovery\.org", re.IGNORECASE)
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+\s*(?:;|\Z)", re.ASCII)


class InvalidDocumentError(Exception):
    """The response is not the requested document, and counts as a failed fetch."""

    def __init__(self, message: str, *findings: Finding) -> None:
        super().__init__(message)
        self.findings = findings


def is_html(content: bytes) -> bool:
    return bool(_HTML_START.match(content))


def check_key_document(url: str, content: bytes) -> None:
    """Raise `InvalidDocumentError` unless `content` is a JWKS or the DID document for `url`."""
    if not is_key_document(url, content):
        raise InvalidDocumentError(
            "the response is neither the DID document for this URL nor a JWKS"
        )


def check_document(content: bytes, media_type: str = "") -> None:
    """Raise `InvalidDocumentError` if an artifact or attestation is empty, HTML or truncated.

    HTML is accepted if `media_type` names it. Other changes are detected by the digest check.
    """
    if not content.strip():
        raise InvalidDocumentError("the response is empty")
    if is_html(content) and "html" not in media_type:
        raise InvalidDocumentError("the response is an HTML page")
    start = _JSON_START.match(content)
    if media_type != media.SKILL and start and _is_truncated_json(content[start.end() :]):
        raise InvalidDocumentError("the JSON is truncated")


def _is_truncated_json(content: bytes) -> bool:
    """Return True if the parser reaches the end of `content` inside a value.

    msgspec has one exception type for all syntax errors, so the error is compared with the one
    that it raises for a known truncated input.
    """
    error = _get_syntax_error(content)
    return bool(
        error and (error == _get_syntax_error(b"[") or _TRUNCATED_NUMBER.search(content[-2:]))
    )


def _get_syntax_error(content: bytes) -> tuple[object, ...]:
    """Return the arguments of the error that parsing `content` raises, or () if it is valid."""
    try:
        msgspec.json.decode(content, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return error.args
    return ()


class HtmlPage(NamedTuple):
    links: list[str]
    """Manifest links as written, possibly relative to `base`."""
    manifests: list[Manifest]
    base: str = ""
    has_invalid_json: bool = False
    """True if a JSON-LD script that appears to contain entries could not be parsed."""


class _HtmlElement(HTMLParser):
    """The tag, attributes and text of the one HTML element in `source`."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.tag = self.text = ""
        self.attributes: dict[str, str] = {}
        self.feed(source)
        self.close()

    @override
    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tag = tag
        self.attributes = {name: value or "" for name, value in reversed(attrs)}  # the first wins

    @override
    def handle_data(self, data: str) -> None:
        self.text += data


def parse_link_header(header: str) -> list[str]:
    """Return the manifest URLs in a `Link` header."""
    links = []
    for url, parameters in _LINK_VALUE.findall(header):
        pairs = _LINK_PARAMETER.findall(parameters)
        if any(
            name.lower() == "rel" and _has_manifest_relation(quoted or unquoted)
            for name, quoted, unquoted in pairs
        ):
            links.append(url)
    return links


def read_html_page(content: bytes, url: str, limits: Limits) -> HtmlPage:
    """Extract the manifest links and JSON-LD entries from the page at `url`."""
    if has_too_many_values(content, limits):
        return HtmlPage([], [], has_invalid_json=True)
    links, manifests, base, has_invalid_json = [], [], "", False
    for element in _iter_elements(content):
        attributes = element.attributes
        is_json_ld = attributes.get("type", "").lower().startswith("application/ld+json")
        is_ard = bool(_ARD_MARKER.search(element.text))
        if element.tag == "base":
            base = base or attributes.get("href", "")
        elif element.tag == "link" and _has_manifest_relation(attributes.get("rel", "")):
            links.append(attributes.get("href", ""))
        elif is_json_ld and (is_ard or 'identifier"' in element.text):
            try:
                catalogs = _extract_catalogs(parse_json(element.text))
            except ValueError, RecursionError:
                has_invalid_json |= is_ard
            else:
                manifests += [
                    read_document(catalog, url, limits)
                    for catalog in catalogs
                    if is_ard or any(map(_is_entry, filter_objects(catalog["entries"])))
                ]
    return HtmlPage(list(filter(None, links)), manifests, base, has_invalid_json)


def is_same_page(previous_content: bytes, current_content: bytes) -> bool:
    """Return True if `current_content` shares most words with the previous and is no prefix."""
    previous_words, current_words = (
        _extract_words(previous_content),
        _extract_words(current_content),
    )
    is_similar = len(previous_words & current_words) >= _MIN_SHARED_WORD_FRACTION * max(
        len(previous_words), len(current_words)
    )
    return is_similar and not previous_content.startswith(current_content)


def _extract_words(content: bytes) -> set[bytes]:
    return set(_TAG.sub(b" ", _ELEMENT.sub(b" ", content)).replace(b">", b" ").split())


def _iter_elements(content: bytes) -> Iterator[_HtmlElement]:
    """Parse each link, base and script separately: building a full DOM can take quadratic time."""
    charset = _CHARSET.search(content, 0, _CHARSET_SCAN_BYTES)
    label = charset[1].decode() if charset else "utf-8"
    # HTML reads a page whose ASCII `<meta>` says UTF-16 as UTF-8.
    encoding = webencodings.lookup(label.lower().replace("utf-16", "utf-8")) or webencodings.UTF8
    sources = (match[0] for match in _ELEMENT.finditer(content) if not match["comment"])
    for source in islice(sources, _MAX_ELEMENTS):
        yield _HtmlElement(webencodings.decode(source + b">", encoding)[0])


def _has_manifest_relation(relations: str) -> bool:
    return not _MANIFEST_RELATIONS.isdisjoint(relations.lower().split())


def _extract_catalogs(value: Any) -> list[Json]:
    """Return the manifests in JSON-LD. Standalone entries form one manifest per context."""
    catalogs: list[Json] = []
    catalogs_by_context: dict[int, Json] = {}
    for node, context in _iter_catalog_nodes(value, []):
        if "entries" in node:
            catalogs.append(node)
        else:
            catalog = catalogs_by_context.setdefault(
                id(context), {"specVersion": "1.0", "entries": []}
            )
            catalog["entries"].append(node)
            if context:
                catalog["@context"] = context
    return [*catalogs, *catalogs_by_context.values()]


def _iter_catalog_nodes(value: Any, context: list[Any]) -> Iterator[tuple[Json, list[Any]]]:
    """Yield each manifest or entry in `value`, with its enclosing JSON-LD context."""
    if isinstance(value, list):
        for item in value:
            yield from _iter_catalog_nodes(item, context)
    elif isinstance(value, dict):
        if isinstance(value.get("entries"), list) or _is_entry(value):
            yield value, context
            return
        if "@context" in value:
            context = [*context, *to_list(value["@context"])]
        yield from _iter_catalog_nodes(
            [item for name, item in value.items() if name != "@context"], context
        )


def _is_entry(node: Json) -> bool:
    """Return True if `node` has an ARD URN, or another URI and a media type as its `type`."""
    has_media_type = _MEDIA_TYPE.match(get_string(node, "type"))
    return any(
        _URN.match(value) or (has_media_type and is_absolute_uri(value))
        for name, value in node.items()
        if name.endswith("identifier") and isinstance(value, str)
    )
