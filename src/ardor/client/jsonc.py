"""Parses JSON with comments and trailing commas, and edits it without reformatting it."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ardor.catalog.serialization import has_duplicate_keys, parse_json
from ardor.errors import InvalidArgument, get_paste_hint

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT_PATTERN = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?\*/|\A\ufeff", re.DOTALL)
_TRAILING_COMMA_PATTERN = re.compile(rf"({_STRING}|[\[{{,]\s*+,)|,(?=\s*+[\]}}])")
_SEPARATOR_PATTERN = re.compile(r"[\s,:]*")
_INDENT_PATTERN = re.compile(r'^[ \t]+(?=")', re.MULTILINE)

type Pointer = Sequence[str | int]
"""The keys and array indexes that lead from the root to a value."""


def parse_jsonc(text: str, name: object) -> Any:
    """Parse `text`. Text that has only whitespace and comments is an empty object.

    Raises `InvalidArgument`, calling the input `name`, if it is invalid or has a duplicate key.
    """
    try:
        plain_text = _mask_matches(_TRAILING_COMMA_PATTERN, _mask_matches(_COMMENT_PATTERN, text))
        value = parse_json(plain_text) if plain_text.strip() else {}
    except (ValueError, RecursionError) as error:
        hint = get_paste_hint(text, error.lineno) if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidArgument(f"{name} is not valid JSON: {error}{hint}") from None
    if has_duplicate_keys(value):
        raise InvalidArgument(f"{name} has a duplicate key; remove one of the two")
    return value


def set_jsonc_value(text: str, pointer: Pointer, value: Any) -> str:
    """Return the valid `text` with `value` at `pointer`, whose parent must exist."""
    plain_text = _mask_matches(_COMMENT_PATTERN, text)
    if not plain_text.strip():
        text = f"{text.rstrip()}\n{{}}\n".lstrip()
        plain_text = _mask_matches(_COMMENT_PATTERN, text)
    container = _find_container(plain_text, pointer[:-1])
    indent_match = _INDENT_PATTERN.search(plain_text)
    indent_unit = indent_match[0] if indent_match else "  "

    def format_value(indent: str | None) -> str:
        unit = None if indent is None else indent_unit
        return json.dumps(value, indent=unit, ensure_ascii=False).replace("\n", f"\n{indent}")

    if member := container.members.get(pointer[-1]):
        is_multiline = "\n" in text[member.value_start : member.end]
        replacement = format_value(_get_indent(text, member.start) if is_multiline else None)
        return text[: member.value_start] + replacement + text[member.end :]
    label = f"{json.dumps(pointer[-1], ensure_ascii=False)}: " * isinstance(pointer[-1], str)
    last = next(reversed(container.members.values()), None)
    position = len(text[: container.end].rstrip())  # After the container's last comment.
    closing_space = text[position : container.end]
    if last and "\n" not in text[container.start : container.end]:
        addition = f" {label}{format_value(None)}"
    else:
        outer_indent = _get_indent(text, container.start)
        indent = _get_indent(text, last.start) if last else outer_indent + indent_unit
        addition = f"\n{indent}{label}{format_value(indent)}"
        closing_space = closing_space if last or "\n" in closing_space else f"\n{outer_indent}"
    head = text[:position]
    if last and "," in plain_text[last.end : container.end]:
        addition += ","
    elif last:
        head = f"{head[: last.end]},{head[last.end :]}"
    return head + addition + closing_space + text[container.end :]


def delete_jsonc_value(text: str, pointer: Pointer) -> str:
    """Return the valid `text` without the value at `pointer`. Comments around it are kept."""
    plain_text = _mask_matches(_COMMENT_PATTERN, text)
    container = _find_container(plain_text, pointer[:-1])
    member = container.members[pointer[-1]]
    head, tail = text[: member.start], text[member.end :]
    if comma := re.compile(r"\s*,").match(plain_text, member.end):
        tail = text[member.end : comma.end() - 1] + text[comma.end() :]
    elif len(container.members) > 1:
        comma_index = plain_text.rindex(",", 0, member.start)
        head = head[:comma_index] + head[comma_index + 1 :]
    head, stripped_tail = head.rstrip(" \t"), tail.lstrip(" \t")
    if not head.endswith("\n"):
        return head + tail
    if stripped_tail.startswith("\n"):
        return head + stripped_tail[1:]
    return head + _get_indent(text, member.start) + stripped_tail


class _Member(NamedTuple):
    """The offsets of an object's member or an array's item."""

    start: int
    value_start: int
    end: int


class _Container(NamedTuple):
    start: int
    end: int
    """The offset of the closing bracket."""
    members: dict[str | int, _Member]


def _find_container(plain_text: str, pointer: Pointer) -> _Container:
    """Return the object or array at `pointer` in `plain_text`, which has no comments."""
    plain_text = _mask_matches(_TRAILING_COMMA_PATTERN, plain_text)
    container = _scan_container(plain_text, _skip_separators(plain_text, 0))
    for key in pointer:
        container = _scan_container(plain_text, container.members[key].value_start)
    return container


def _scan_container(text: str, start: int) -> _Container:
    decode_value = json.JSONDecoder().raw_decode
    members: dict[str | int, _Member] = {}
    offset = _skip_separators(text, start + 1)
    while text[offset] not in "}]":
        key, key_end = decode_value(text, offset) if text[start] == "{" else (len(members), offset)
        value_start = _skip_separators(text, key_end)
        members[key] = _Member(offset, value_start, decode_value(text, value_start)[1])
        offset = _skip_separators(text, members[key].end)
    return _Container(start, offset, members)


def _skip_separators(text: str, offset: int) -> int:
    match = _SEPARATOR_PATTERN.match(text, offset)
    return match.end() if match else offset


def _get_indent(text: str, offset: int) -> str:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _mask_matches(pattern: re.Pattern[str], text: str) -> str:
    """Replace each match of `pattern`, except its group 1, with spaces. Offsets do not change."""
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\r\n]", " ", match[0]), text)
