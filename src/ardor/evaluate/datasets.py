"""Evaluation inputs: labeled queries in JSON Lines or CSV, and a catalog on disk."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from ardor.catalog import wire
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.manifest import (
    WELL_KNOWN_PATHS,
    Manifest,
    find_catalog_files,
    find_site_file,
    read_manifest,
)
from ardor.catalog.serialization import Json, to_list
from ardor.config import DEFAULT_LIMITS, Limits, read_text
from ardor.errors import InvalidArgument, get_paste_hint
from ardor.trust.keyring import get_did_document_url

_FIELD_ALIASES = {"text": "text", "query": "text", "relevant": "relevant", "expected": "relevant"}
_IDENTIFIER_SEPARATOR = re.compile(r"[\s|]+|[,;](?=\s|urn:|$)")
_FILTER_ADAPTER: TypeAdapter[wire.Filter | None] = TypeAdapter(wire.Filter | None)


class EvaluationQuery(NamedTuple):
    text: str
    relevant: frozenset[str] = frozenset()
    """The comparison keys of the relevant identifiers. Empty if no result is expected."""
    filter: wire.Filter | None = None
    tools: frozenset[str] = frozenset()
    """The `format_tool_label` of each relevant tool."""


class _ToolReference(BaseModel):
    identifier: str
    name: str


_TOOLS_ADAPTER = TypeAdapter(list[_ToolReference])


def format_tool_label(identifier_key: str, name: str) -> str:
    """Return the text that identifies a tool in an evaluation. It is never a valid identifier."""
    return f"{identifier_key} {name}"


class LocalCatalog(NamedTuple):
    manifest: Manifest
    artifacts: dict[str, bytes]
    """The artifacts found on disk, and `did.json`, by URL."""


def read_queries(path: Path) -> list[EvaluationQuery]:
    """Read `path` as JSON Lines if it has a JSON suffix or starts with `{`, or else as CSV.

    Raises `InvalidArgument`, naming the line, if the file is invalid or has no queries.
    """
    text = read_text(path)
    is_json = path.suffix.lower() in (".jsonl", ".json") or text.lstrip().startswith("{")
    try:
        queries = [
            _parse_query(*record)
            for record in (_iter_json_records if is_json else _iter_csv_records)(text)
        ]
    except (InvalidArgument, csv.Error) as error:
        raise InvalidArgument(f"{path}: {error}") from None
    if not queries:
        raise InvalidArgument(f"{path} has no queries")
    return queries


def _iter_json_records(text: str) -> Iterator[tuple[int, Json]]:
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        record, cause = None, ""
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = f" (column {error.colno}: {error.msg}{get_paste_hint(text, line_number)})"
        except ValueError, RecursionError:
            pass
        if not isinstance(record, dict):
            raise InvalidArgument(
                f"line {line_number} is not a JSON object{cause}; write one "
                '{"text", "relevant"} on each line (a catalog goes after --catalog)'
            )
        yield (
            line_number,
            {_FIELD_ALIASES.get(name) or name: value for name, value in record.items()},
        )


def _iter_csv_records(text: str) -> Iterator[tuple[int, Json]]:
    """Yield the rows after the header, which is the first row that names both columns."""
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for header in rows:
            columns = [_FIELD_ALIASES.get(cell.strip().lower(), "") for cell in header]
            if not {"text", "relevant"} <= set(columns):
                continue
            for row in rows:
                if any(cell.strip() for cell in row[len(columns) :]):
                    raise InvalidArgument(
                        f"line {rows.line_num} has more cells than the header; "
                        f"quote any cell that contains {delimiter!r}"
                    )
                if row != header and "".join(row).strip() not in ("", "```"):
                    yield rows.line_num, {"relevant": "", **dict(zip(columns, row, strict=False))}
            return
    raise InvalidArgument("no row names the columns `text` and `relevant`")


def _parse_query(line_number: int, record: Json) -> EvaluationQuery:
    text = record.get("text")
    try:
        if not (isinstance(text, str) and text.strip()):
            raise InvalidArgument("there is no `text`")
        if len(text) > DEFAULT_LIMITS.query_characters:
            raise InvalidArgument(f"`text` is over {DEFAULT_LIMITS.query_characters:,} characters")
        if "\n" in text and "urn:air:" in text and not record.get("relevant"):
            raise InvalidArgument("`text` spans other rows; check for an unclosed quote")
        tools = _parse_tools(record.get("tools") or [])
        if "relevant" not in record and not tools:
            raise InvalidArgument("there is no `relevant`; write [] if nothing should be found")
        return EvaluationQuery(
            text.strip().encode(errors="replace").decode(),
            frozenset(_iter_identifier_keys(record.get("relevant", [key for key, _ in tools]))),
            _FILTER_ADAPTER.validate_python(record.get("filter")),
            frozenset(format_tool_label(key, name) for key, name in tools),
        )
    except ValidationError:
        raise InvalidArgument(f"line {line_number}: `filter` must map paths to values") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"line {line_number}: {error}") from None


def _parse_tools(tools: Any) -> list[tuple[str, str]]:
    """Return the identifier key and the name of each of `tools`."""
    try:
        references = _TOOLS_ADAPTER.validate_python(tools)
    except ValidationError:
        raise InvalidArgument('`tools` must be a list of {"identifier", "name"}') from None
    return [(parse_identifier(tool.identifier).key, tool.name) for tool in references]


def _iter_identifier_keys(relevant: Any) -> Iterator[str]:
    for item in to_list(relevant):
        for identifier in filter(None, _IDENTIFIER_SEPARATOR.split(str(item))):
            yield parse_identifier(identifier).key


def read_catalog(path: Path, limits: Limits) -> LocalCatalog:
    """Read a manifest, or a built site with its artifacts and keys.

    Raises `InvalidArgument` if the manifest at or under `path` has no valid entries.
    """
    if path.is_dir():
        path = next(iter(find_catalog_files(path)), path / WELL_KNOWN_PATHS[0].lstrip("/"))
    manifest = read_manifest(path.read_bytes(), str(path), limits)
    if not manifest.entries:
        cause = manifest.errors[0] if manifest.errors else "it has no entries"
        raise InvalidArgument(f"{path}: {cause}")
    directory = path.resolve().parent
    site_entries = manifest.entries if directory.name == ".well-known" else []
    urls = (entry.document["url"] for entry in site_entries if "url" in entry.document)
    files = {url: find_site_file(directory.parent, url, by_name=True) for url in urls}
    artifacts = {url: file.read_bytes() for url, file in files.items() if file}
    return LocalCatalog(
        manifest, artifacts | (_read_did_document(directory / "did.json") if site_entries else {})
    )


def _read_did_document(file: Path) -> dict[str, bytes]:
    """Return the content of `file`, keyed by the URL at which its DID resolves."""
    content = file.read_bytes() if file.is_file() else b""
    return {url: content} if (url := get_did_document_url(content)) else {}
