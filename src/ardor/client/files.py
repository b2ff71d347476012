"""Strict JSON reads and atomic writes of the user's files."""

import json
import os
import secrets
import shutil
from pathlib import Path

from ardor.catalog.serialization import Json, has_duplicate_keys, parse_json
from ardor.errors import InvalidArgument

_BOM_AND_WHITESPACE = b"\xef\xbb\xbf \t\r\n"


def read_json_object(path: Path) -> Json:
    """Return the JSON object in `path`, or an empty object if the file is missing or blank.

    Raises `InvalidArgument` if rewriting the file would lose content, such as a comment.
    """
    try:
        content = path.read_bytes() if path.exists() else b""
        value = parse_json(content) if content.strip(_BOM_AND_WHITESPACE) else {}
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        message = f"{path} is not plain JSON, without comments or trailing commas: {error}"
        raise InvalidArgument(message) from None
    if not isinstance(value, dict):
        raise InvalidArgument(f"{path} does not contain a JSON object")
    if has_duplicate_keys(value):
        raise InvalidArgument(f"{path} has a duplicate key; remove one of the two")
    return value


def read_config_text(path: Path) -> str:
    """Return the text of `path`, as `decode_config_text` does."""
    return decode_config_text(path.read_bytes(), path)


def decode_config_text(content: bytes, path: Path) -> str:
    """Decode the `content` of `path` from UTF-8, 16 or 32, without a BOM and with its newlines."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it as UTF-8") from None


def write_json_object(path: Path, value: Json) -> None:
    """Atomically write `value` as indented JSON to `path`, or to its target if it is a symlink."""
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    write_file_atomically(path.resolve(), text.encode(errors="backslashreplace"))


def write_file_atomically(
    path: Path, content: bytes, mode: int = 0o666, *, keep_mode: bool = True
) -> None:
    """Write `content` to a temporary file, then rename that file to `path`.

    The file gets `mode`, less the umask, unless it exists and `keep_mode` is set.
    """
    keep_mode = keep_mode and path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        temporary_path.touch(0o600 if keep_mode else mode, exist_ok=False)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if keep_mode:
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_temporary_path(path: Path) -> Path:
    """Return a random path in the same directory as `path`."""
    return path.with_name(f".ardor-{secrets.token_hex(6)}")
