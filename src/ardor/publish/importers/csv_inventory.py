"""Parses an inventory as a spreadsheet saves it: one resource in each row. Does no I/O."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

import webencodings

from ardor.catalog import media
from ardor.catalog.artifacts import SKILL_GZIP, SKILL_ZIP, Artifact
from ardor.catalog.serialization import Json
from ardor.client.server_config import ServerConfig, parse_transport
from ardor.errors import InvalidArgument, format_truncated
from ardor.publish.importers.config_secrets import redact_config
from ardor.publish.importers.server_cards import (
    UNKNOWN_VERSION,
    Candidate,
    create_card,
    create_generated_input,
    create_server_candidate,
)
from ardor.publish.inputs import BuildInput
from ardor.publish.project import ResourceConfig

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml", ".md", ".zip", ".gz")
"""A URL whose path has one of these is that of an artifact, not of an endpoint."""

_HEADINGS = {
    "name": "name servername servicename resourcename toolname server service resource",
    "display_name": "displayname title",
    "description": "description summary purpose",
    "url": "url endpoint endpointurl serverurl mcpurl link address uri",
    "type": "type kind protocol resourcetype",
    "version": "version",
    "tags": "tags keywords",
    "owner": "owner team ownerteam",
    "region": "region",
    "data_classification": "dataclassification classification",
    "cost": "cost",
    "auth": "auth authentication",
    "scopes": "scopes",
    "status": "status lifecycle",
}
"""The accepted headings of each field, the preferred one first."""
_MEDIA_TYPES = {"": media.MCP} | {
    name: media_type
    for name, media_type in media.TYPES_BY_SHORT_NAME.items()
    if media_type in (media.MCP, media.A2A, media.OPENAPI, media.SKILL)
}
_STATUSES = {
    **dict.fromkeys(("stable", "active", "live", "production"), "stable"),
    **dict.fromkeys(("testing", "beta", "pilot"), "testing"),
    "deprecated": "deprecated",
    "retired": "retired",
}
_NUMBER = re.compile(r"\d{1,15}(?:[.,]\d+)?(?:[eE][-+]?\d\d?)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_EMPTY_RESOURCE = ResourceConfig.model_construct()
"""Each row copies it, which is faster than constructing a model."""
_MAX_TITLE_ROWS = 50
_MAX_REPORTED_ERRORS = 10
_SENTINEL = "\ud800"
"""A lone surrogate, which decoded text cannot contain."""


class Inventory(NamedTuple):
    candidates: list[Candidate]
    notes: list[str]
    """What was assumed or ignored."""


def parse_inventory(content: bytes, file_name: str, publisher: str) -> Inventory:
    """Return a candidate for each row of the CSV file `content`.

    Raises `InvalidArgument`, naming `file_name` and the line, if any row is invalid.
    """
    text, notes = _decode_text(content, file_name)
    candidates, errors = [], []
    try:
        for line_number, cells in _iter_records(text, file_name, notes):
            origin = f"{file_name}, line {line_number}"
            try:
                candidates.append(_create_candidate(cells, publisher, origin))
            except InvalidArgument as error:
                errors.append(f"{origin}: {error}")
    except csv.Error as error:
        errors.append(f"{file_name}: {error}")
    if (omitted_count := len(errors) - _MAX_REPORTED_ERRORS) > 0:
        errors[_MAX_REPORTED_ERRORS:] = [f"and {omitted_count:,} more rows"]
    if errors or not candidates:
        raise InvalidArgument("\n".join(errors) or f"{file_name} has no rows below its header")
    return Inventory(candidates, notes)


def _decode_text(content: bytes, file_name: str) -> tuple[str, list[str]]:
    """Decode by the byte-order mark, or else as UTF-8, or else as Excel's default encoding."""
    try:
        return webencodings.decode(content, "utf-8", errors="strict")[0], []
    except UnicodeError:
        note = f"{file_name} is not UTF-8, and was read as Windows-1252"
        return content.decode("cp1252", errors="replace"), [note]


def _normalize_label(text: str) -> str:
    """Return `text` in lowercase, without punctuation, spaces or a remark in parentheses."""
    return re.sub(r"\(.*\)|[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _normalize_cell(text: str) -> str:
    """Return `text` in NFC, with plain spaces and line breaks, and without padding."""
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    return re.sub(r"\r\n?", "\n", text).strip("\0").strip()


def _map_columns(header: list[str]) -> dict[str, int]:
    """Return the index in `header` of each field that it has."""
    labels = list(map(_normalize_label, header))
    return {
        field: labels.index(heading)
        for field, headings in _HEADINGS.items()
        if (heading := next((item for item in headings.split() if item in labels), None))
    }


def _find_header(text: str, file_name: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, the last line and the cells of the first row that is a header."""
    lines = io.StringIO(text, newline="").readlines()[:_MAX_TITLE_ROWS]
    for line_number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            rows = csv.reader(lines[line_number - 1 :], delimiter=delimiter, skipinitialspace=True)
            header = next(rows) if delimiter in line else []
            columns = _map_columns(header)
            if columns.keys() & {"name", "display_name"} and columns.keys() & {
                "url",
                "description",
            }:
                return delimiter, line_number + rows.line_num - 1, header
    raise InvalidArgument(
        f"{file_name} has no header row with a `name` column and a `url` or `description` column"
    )


def _iter_records(text: str, file_name: str, notes: list[str]) -> Iterator[tuple[int, Json]]:
    """Yield the line number and the non-empty fields of each row, adding to `notes`."""
    delimiter, header_line_number, header = _find_header(text, file_name)
    columns = _map_columns(header)
    ignored = [cell for index, cell in enumerate(header) if index not in columns.values()]
    if ignored := [format_truncated(cell.strip()) for cell in ignored if cell.strip()]:
        notes.append(f"{file_name}: these columns are ignored: {', '.join(ignored)}")
    lines = io.StringIO(text, newline="").readlines()[header_line_number:]
    # A sentinel line detects an unclosed quote. Strict mode would also reject padded quotes.
    rows = csv.reader([*lines, "\n", _SENTINEL], delimiter=delimiter, skipinitialspace=True)
    line_number = header_line_number + 1
    for row in rows:
        if row and row[-1].endswith(_SENTINEL):
            if row != [_SENTINEL]:
                raise csv.Error(f"line {line_number} opens a quote that is never closed")
            return
        if any(cell.strip() for cell in row[len(header) :]):
            raise csv.Error(
                f"line {line_number} has more cells than the header; "
                f"quote each cell that contains {delimiter!r}"
            )
        cells = {
            field: _normalize_cell(row[index])
            for field, index in columns.items()
            if index < len(row)
        }
        if any(cells.values()) and row != header:
            yield line_number, {field: value for field, value in cells.items() if value}
        line_number = header_line_number + rows.line_num + 1


def _create_candidate(cells: Json, publisher: str, origin: str) -> Candidate:
    name = cells.pop("name", None) or cells.get("display_name")
    if not name:
        raise InvalidArgument("the name is empty")
    url, media_type = _parse_url(cells.pop("url", "")), _parse_type(cells.pop("type", ""))
    if not (url or cells.get("description")):
        raise InvalidArgument(f"{format_truncated(name)} has neither a URL nor a description")
    resource = _create_resource({"display_name": name} | cells)
    is_document = urlsplit(url).path.lower().endswith(DOCUMENT_SUFFIXES)
    transport = parse_transport("", url) or "streamable-http"
    config = ServerConfig(name=name, transport=transport, url=url)
    if media_type == media.MCP and url and not is_document:
        return create_server_candidate(config, resource, publisher, origin)
    public_config, removed_values = redact_config(config)
    url = public_config.url.replace("${", "{")
    if is_document or media_type not in (media.MCP, media.A2A, media.OPENAPI):
        if not url or removed_values:
            raise InvalidArgument("this type of row requires the URL of its file, with no secret")
        if media_type == media.SKILL:
            media_type = {"zip": SKILL_ZIP, ".gz": SKILL_GZIP}.get(url[-3:], media_type)
        artifact = Artifact(media_type, name=name.replace("/", " "))
        return Candidate(BuildInput(resource, artifact, b"", origin=origin, artifact_url=url))
    document = _build_document(media_type, name, url, resource, publisher)
    item = create_generated_input(resource, document, media_type, origin)
    return Candidate(replace(item, was_redacted=bool(removed_values)))


def _parse_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if text and not (is_valid and text.isprintable() and " " not in text):
        raise InvalidArgument("the URL is malformed, or does not start with https:// or http://")
    return text


def _parse_type(text: str) -> str:
    if re.fullmatch(r"(?:application|text)/[\w.+-]+", text):
        return media.canonicalize_type(text)
    if (label := _normalize_label(text)) not in _MEDIA_TYPES:
        raise InvalidArgument(
            f"the type {format_truncated(text)} is not mcp, a2a, api, skill or a media type"
        )
    return _MEDIA_TYPES[label]


def _create_resource(cells: Json) -> ResourceConfig:
    if status := cells.get("status"):
        if status.casefold() not in _STATUSES:
            raise InvalidArgument(
                f"the status {format_truncated(status)} is not one of {', '.join(_STATUSES)}"
            )
        cells["status"] = _STATUSES[status.casefold()]
    for field, separators in (("tags", r"[,;|\n]"), ("scopes", r"[,;\s]")):
        if field in cells:
            cells[field] = tuple(filter(None, map(str.strip, re.split(separators, cells[field]))))
    if "cost" in cells:
        cells["cost"] = _parse_cost(cells["cost"])
    return _EMPTY_RESOURCE.model_copy(update=cells)


def _parse_cost(text: str) -> float | str:
    """Return a number, or text such as `free`. A number that may have digit groups is refused.

    A currency sign, which a spreadsheet's cell format adds, is dropped.
    """
    number = unicodedata.normalize("NFKC", text).strip("$€£¥ ")
    if _NUMBER.fullmatch(number) and not _AMBIGUOUS_NUMBER.fullmatch(number):
        return float(number.replace(",", "."))
    if re.fullmatch(r"[\d.,' ]+", number):
        raise InvalidArgument(
            f"the cost {format_truncated(text)} is ambiguous; write it as 1200 or as 1.2"
        )
    return text


def _build_document(
    media_type: str, name: str, url: str, resource: ResourceConfig, publisher: str
) -> Json:
    """Return the smallest artifact of `media_type` that has the endpoint `url`, if there is one."""
    if media_type == media.MCP:
        return create_card(name, resource, publisher)
    urls = [url] if url else []
    info = {
        "description": resource.description or name,
        "version": resource.version or UNKNOWN_VERSION,
    }
    if media_type == media.OPENAPI:
        servers = [{"url": url} for url in urls]
        return {
            "openapi": "3.1.0",
            "info": {"title": name, **info},
            "servers": servers,
            "paths": {},
        }
    return {
        "name": name,
        **info,
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"} for url in urls
        ],
        "capabilities": {},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [],
    }
