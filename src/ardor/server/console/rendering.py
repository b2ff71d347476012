"""The template environment, its filters and the static assets. Every value is HTML-escaped."""

import hashlib
import json
import re
from datetime import UTC, datetime
from importlib.resources import files
from types import NoneType
from typing import Any, NamedTuple, override

from jinja2 import ChainableUndefined, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ardor import __version__
from ardor.catalog.serialization import format_time, get_distinct_texts, parse_time, to_list
from ardor.policy.authorization import format_caller
from ardor.server.console import labels

_ASSET_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSET_VERSION_LENGTH = 12
_JSON_TYPES = (dict, list, str, int, float, NoneType)
_WEB_URL_PATTERN = re.compile(r"https?://[^\s/\\]\S*", re.IGNORECASE)
_INVISIBLE_PATTERN = re.compile(
    "[\u034f\u115f\u1160\u3164\uffa0\ufe00-\ufe0d\U000e0100-\U000e01ef]"
)
"""Fillers and variation selectors, which are invisible although `isprintable` accepts them."""
_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "min": 60}


class StaticAsset(NamedTuple):
    content: bytes
    media_type: str


class _TemplateEnvironment(Environment):
    """Raises on an undefined variable or attribute, so that a rename cannot blank a page.

    A missing member of a JSON value is not an error, because most members are optional.
    """

    @override
    def getattr(self, obj: Any, attribute: str) -> Any:
        value = super().getattr(obj, attribute)
        if isinstance(value, StrictUndefined) and isinstance(obj, _JSON_TYPES):
            return ChainableUndefined(obj=obj, name=attribute)
        return value


def is_web_url(value: object) -> bool:
    """Return True if `value` is a printable HTTP or HTTPS URL. No other text becomes a link."""
    return (
        isinstance(value, str) and value.isprintable() and bool(_WEB_URL_PATTERN.fullmatch(value))
    )


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` and its noun. `plural` defaults to `singular` with an "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def _escape_invisible(value: object) -> str:
    """Replace invisible and direction-changing characters in `value` with their code points."""
    return "".join(map(_escape_character, str(value)))


def _escape_character(character: str) -> str:
    if character in "\n\t" or (character.isprintable() and not _INVISIBLE_PATTERN.match(character)):
        return character
    return " " if character in "\r\xa0" else f"⟨U+{ord(character):04X}⟩"


def _format_sentence(message: object) -> str:
    """Add a final period, and capitalize `message` unless it starts with an identifier."""
    text = str(message)
    if re.match(r"[a-z]+ ", text):
        text = text[0].upper() + text[1:]
    return text if text.endswith((".", "?")) else text + "."


def _render_code_spans(text: str) -> Markup:
    """Escape `text`, and convert its backtick spans to `<code>` elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(Markup.escape(text))))


def _render_time(value: str | float | datetime | None, style: str = "exact") -> Markup:
    """Return a `<time>` element in the `style` "exact", "day" or "relative"."""
    instant = parse_time(format_time(value) if isinstance(value, float | int) else value)
    if instant is None:
        return Markup("never")
    day = f"{instant.day} {instant:%b %Y}"
    exact = f"{day}, {instant:%H:%M:%S} UTC"
    text = {"exact": exact, "day": day, "relative": _format_relative_time(instant)}[style]
    element = Markup('<time datetime="{}" title="{}">{}</time>')
    return element.format(format_time(instant), exact, text)


def _format_relative_time(instant: datetime) -> str:
    seconds = (instant - datetime.now(UTC)).total_seconds()
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        if abs(seconds) >= unit_seconds:
            duration = f"{round(abs(seconds) / unit_seconds)} {unit}"
            return f"in {duration}" if seconds > 0 else f"{duration} ago"
    return "in a moment" if seconds > 0 else "just now"


def _format_json(value: Any) -> str:
    return _escape_invisible(json.dumps(value, indent=2, ensure_ascii=False))


def _format_value(value: Any) -> str:
    """Return a string without quotes, and any other value as one line of JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return _escape_invisible(text)


ASSETS = {
    f"/console/static/{file.name}": StaticAsset(file.read_bytes(), _ASSET_MEDIA_TYPES[suffix])
    for file in sorted(files(__package__).joinpath("static").iterdir(), key=str)
    if (suffix := file.name.rpartition(".")[2]) in _ASSET_MEDIA_TYPES
}
_ASSET_DIGEST = hashlib.sha256(b"".join(asset.content for asset in ASSETS.values())).hexdigest()

TEMPLATES = _TemplateEnvironment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.tests["web_url"] = is_web_url
TEMPLATES.filters |= {
    "escape_invisible": _escape_invisible,
    "format_caller": format_caller,
    "format_count": format_count,
    "format_json": _format_json,
    "format_number": "{:,}".format,
    "format_sentence": _format_sentence,
    "format_value": _format_value,
    "get_distinct_texts": lambda value: get_distinct_texts(to_list(value)),
    "render_code_spans": _render_code_spans,
    "render_time": _render_time,
}
TEMPLATES.globals |= {
    "labels": labels,
    "ardor_version": __version__,
    "asset_version": _ASSET_DIGEST[:_ASSET_VERSION_LENGTH],
}
