"""Summarizes an artifact for the lock file, and describes how two summaries differ."""

import json
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from ardor.catalog import media
from ardor.catalog.artifacts import is_readable_type
from ardor.catalog.entry import compute_digest
from ardor.catalog.serialization import Json, get_first_text, to_list, to_object, to_objects
from ardor.client.card_inputs import list_named_inputs, normalize_members
from ardor.client.resource import Report
from ardor.client.skills import read_skill
from ardor.client.tool_definitions import compute_tool_digests
from ardor.errors import InvalidArgument

type Contents = dict[str, dict[str, str]]
"""For each kind of item, such as `tool` or `file`, a detail or a digest for each item's name."""

_MAX_LISTED_NAMES = 20
_SHORT_DIGEST_LENGTH = len("sha256:") + 16
_ITEMIZED_MEMBERS = frozenset({"version", "tools", "skills", "paths", "packages", "remotes"})


def summarize_artifact(report: Report) -> tuple[dict[str, str], Contents]:
    """Return the digest of each tool and the `Contents`. Both are empty if it is unreadable."""
    try:
        if report.type in media.SKILL_PACKAGINGS:
            files = read_skill(report.content, report.identifier).files
            return {}, {
                "file": {
                    name: _compute_short_digest([compute_digest(file.content), file.executable])
                    for name, file in sorted(files.items())
                }
            }
        if not is_readable_type(report.type):
            return {}, {}
        artifact = report.artifact
    except InvalidArgument:
        return {}, {}
    document = artifact.document
    tools = () if document.get("tools") == ["dynamic"] else artifact.tools
    published_tools = {get_first_text(item.get("name")): item for item in _list_tools(document)}
    definitions = [
        published_tools.get(tool.name, msgspec.to_builtins(tool)) | {"name": tool.name}
        for tool in tools
    ]
    contents = {
        "tool": {
            tool.name: f"({', '.join(to_object(tool.input_schema.get('properties')))})"
            for tool in tools
        },
        "endpoint": dict(artifact.endpoints),
        **_summarize_launch_inputs(document),
        "member": {
            str(name): _compute_short_digest(value)
            for name, value in document.items()
            if name not in _ITEMIZED_MEMBERS
        },
    }
    return compute_tool_digests(definitions), {
        kind: items for kind, items in contents.items() if items
    }


def iter_content_changes(
    previous: Contents, current: Contents, changed_tools: Iterable[str]
) -> Iterator[str]:
    """Yield a line, such as `new tool: delete_customers`, for each difference.

    `changed_tools` names the tools whose digests differ.
    """
    changed_items = {("tool", name) for name in changed_tools}
    for kind in current | previous:
        old_items, new_items = previous.get(kind, {}), current.get(kind, {})
        for name in new_items | old_items:
            old_detail, new_detail = old_items.get(name), new_items.get(name)
            if old_detail is None or new_detail is None:
                yield f"{'new' if old_detail is None else 'removed'} {kind}: {name}"
            elif old_detail != new_detail and not new_detail.startswith("sha256:"):
                yield f"changed {kind}: {name}, from {old_detail} to {new_detail}"
            elif old_detail != new_detail or (kind, name) in changed_items:
                yield f"changed {kind}: {name}"


def format_names(names: Iterable[str]) -> str:
    """Return the first of the sorted `names` as a comma-separated list."""
    ordered = sorted(names)
    omitted_count = len(ordered) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(ordered[:_MAX_LISTED_NAMES]) + suffix


def _list_tools(document: Json) -> list[Json]:
    """Return the tools of an MCP card. The first one of each name comes last."""
    return to_objects(document.get("tools"))[::-1]


def _summarize_launch_inputs(document: Json) -> Contents:
    contents: Contents = {"package": {}, "argument": {}, "variable": {}, "header": {}}

    def add_items(kind: str, items: Iterable[Mapping[str, object]]) -> None:
        for item in items:
            name = get_first_text(item.get("name"), item.get("valueHint"), item.get("value"))
            contents[kind][name] = _compute_short_digest([contents[kind].get(name), item])

    for package in map(normalize_members, to_objects(document.get("packages"))):
        name = get_first_text(package.get("identifier"), package.get("name"))
        details = (package.get(key) for key in ("version", "registryType", "registryBaseUrl"))
        contents["package"][name] = " ".join(filter(None, map(get_first_text, details)))
        add_items("variable", list_named_inputs(package.get("environmentVariables")))
        for member in ("runtimeArguments", "packageArguments"):
            arguments = to_list(package.get(member))
            add_items("argument", (to_object(item) or {"value": item} for item in arguments))
    for remote in to_objects(document.get("remotes")):
        add_items("header", list_named_inputs(remote.get("headers")))
        add_items("variable", list_named_inputs(remote.get("variables")))
    return contents


def _compute_short_digest(value: object) -> str:
    """Return a digest that is used only to describe a change, never to verify content."""
    text = json.dumps(value, default=str, skipkeys=True)
    return compute_digest(text.encode())[:_SHORT_DIGEST_LENGTH]
