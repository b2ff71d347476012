"""Edits TOML without reformatting it.

tomlkit attaches a comment to the table above it, so inserting or deleting through tomlkit would
move or delete the comment of the next table. Those edits are made on lines where possible.
"""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tomlkit

from ardor.client.jsonc import Pointer


def set_toml_value(text: str, pointer: Pointer, value: Any) -> str:
    """Return the valid `text` with `value` at `pointer`."""
    document = tomlkit.parse(text)
    parent = _get_table(document, pointer[:-1])
    if isinstance(value, dict) and pointer[-1] not in parent:
        nested = value
        for key in reversed(pointer):
            nested = {key: nested}
        appended = f"{text.rstrip()}\n\n{tomlkit.dumps(nested)}".lstrip("\n")
        with suppress(tomllib.TOMLDecodeError):  # An inline table cannot be extended.
            tomllib.loads(appended)
            return appended
        inline_table = tomlkit.inline_table()
        inline_table.update(value)
        value = inline_table
    is_new = pointer[-1] not in parent
    parent[pointer[-1]] = value
    lines = text.split("\n")
    header_indexes = (
        index for index, line in enumerate(lines) if _parse_header(line) == [*pointer[:-1]]
    )
    if is_new and (index := next(header_indexes, None)) is not None:
        lines.insert(index + 1, tomlkit.dumps({str(pointer[-1]): value}).rstrip())
    return _select_equivalent_text("\n".join(lines), tomlkit.dumps(document))


def delete_toml_value(text: str, pointer: Pointer) -> str:
    """Return the valid `text` without the value at `pointer`."""
    document = tomlkit.parse(text)
    del _get_table(document, pointer[:-1])[pointer[-1]]
    remainder = "".join(_iter_lines_outside(text, list(pointer))).rstrip("\n")
    return _select_equivalent_text(remainder and f"{remainder}\n", tomlkit.dumps(document))


def _select_equivalent_text(preferred_text: str, reference_text: str) -> str:
    """Return `preferred_text` if it has the same values as `reference_text`, or else the latter."""
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(preferred_text) == tomllib.loads(reference_text):
            return preferred_text
    return reference_text


def _get_table(document: Any, pointer: Pointer) -> Any:
    for key in pointer:
        document = document.get(key, {})
    return document


def _iter_lines_outside(text: str, pointer: list[str | int]) -> Iterator[str]:
    """Yield the lines of `text` that are not in the table at `pointer` or in its subtables."""
    is_inside, trailing_lines = False, list[str]()
    for line in text.splitlines(keepends=True):
        if keys := _parse_header(line):
            is_inside = keys[: len(pointer)] == pointer
            yield from () if is_inside else trailing_lines
            trailing_lines = []
        if not is_inside:
            yield line
        elif line.lstrip().startswith("#") or (trailing_lines and not line.strip()):
            trailing_lines.append(line)
        else:
            trailing_lines = []
    yield from trailing_lines


def _parse_header(line: str) -> list[str]:
    """Return the keys of the table header `line`, or an empty list for any other line."""
    keys = []
    with suppress(tomllib.TOMLDecodeError):
        table = tomllib.loads(line) if line.lstrip().startswith("[") else {}
        while isinstance(table, dict) and table:
            key, table = table.popitem()
            keys.append(key)
    return keys
