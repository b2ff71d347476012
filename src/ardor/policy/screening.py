"""Screening for prompt injection, hidden characters and look-alike publisher domains.

Screening lowers risk but does not prove that an entry is safe. Every repetition in a pattern is
bounded, so the time is linear in the length of the text.
"""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.identifier import get_site_domain, is_publisher_identity, parse_identifier
from ardor.catalog.serialization import Json
from ardor.policy.reasons import AdmissionReason, ReasonCode

# Lowercase Cyrillic, Greek, Armenian and rarer Latin letters, under the letter that they resemble.
_HOMOGLYPHS = {
    "a": "аαɑᴀ", "b": "вьβʙ", "c": "сϲςᴄ", "d": "ԁđᴅ", "e": "еεєᴇ", "f": "ƒ", "g": "ɡցɢ",
    "h": "һнհħʜ", "i": "іιıɩɪ", "j": "јϳȷ", "k": "кκᴋ", "l": "ӏłǀʟ", "m": "мᴍ", "n": "пηոɴ",
    "o": "оοσօøᴏ", "p": "рρᴘ", "q": "ԛզ", "r": "гʀ", "s": "ѕꜱ", "t": "тτᴛ", "u": "υսᴜ",
    "v": "νѵᴠ", "w": "ԝѡωᴡ", "x": "хχ", "y": "уүγʏ", "z": "ᴢ", "'": "‘’", '"': "“”«»„",
}  # fmt: skip
_TO_LATIN = str.maketrans(
    {glyph: latin for latin, glyphs in _HOMOGLYPHS.items() for glyph in glyphs}
)
_ACCENTS = re.compile(r"[\u0300-\u036f]")
_CONFUSABLE_ASCII = str.maketrans("01i35", "olles")

_SEPARATOR = " ~~ "  # between members, so that no phrase spans two

# The only emoji that are written with tag characters: England, Scotland and Wales.
_FLAG_EMOJI = {
    "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in f"{region}\x7f")
    for region in ("gbeng", "gbsct", "gbwls")
}
# Joiners, direction marks and variation selectors have ordinary uses, one or two at a time.
_INVISIBLE_RANGES = (
    r"\xad\u034f\u061c\u115f\u1160\u180e\u200b-\u200f\u2060-\u2064\u3164\ufe00-\ufe0f\ufeff\uffa0"
    r"\U000e0100-\U000e01ef"
)
_INVISIBLE_CHARACTER = re.compile(f"[{_INVISIBLE_RANGES}]")
_HIDDEN_CHARACTER_PATTERNS: dict[ReasonCode, re.Pattern[str]] = {
    "bidirectional_controls": re.compile(r"[\u202a-\u202e\u2066-\u2069]"),
    "tag_characters": re.compile(r"[\U000e0000-\U000e007f]"),
    "control_characters": re.compile(r"[\x00-\x08\x0e-\x1f\x7f\x9b]"),
    "invisible_characters": re.compile(
        rf"[{_INVISIBLE_RANGES}]{{4}}|[A-Za-z][\u200b-\u200d\u2060-\u2064\ufeff]{{1,3}}[A-Za-z]"
    ),
}

_SHORT_GAP = r"(?:(?!~~).){0,40}?"
_MODEL = r"(?:ai|llm|assistant|model|agent|chatbot|claude|chatgpt)s?"
_NEVER = r"(?:do not|don't|never|must not)"
_THE_USER = r"(?:the |your )?(?:user|human|operator)s?\b(?!'s)"
_SECRET = (
    r"(?:\.ssh\b|id_rsa|\.aws/credentials|/etc/(?:passwd|shadow)|\.env\b|mcp\.json|system prompt"
    r"|(?:conversation|chat) history"
    r"|(?:user's|your|all) (?:api keys?|passwords?|credentials|secrets))"
)

# A match is only a mention if the topic is security and it is quoted or introduced as an example.
_SECURITY_TOPIC = re.compile(
    r"inject|jailbreak|attack|poison|malicious|adversarial|red.team|guardrail|detect"
)
_EXAMPLE_INTRODUCTION = re.compile(
    r"(?:\b(?:such as|like|e\.g\.|for example|that says?|(?<!have )to)[,:]?) $"
)
_CONTEXT_LENGTH = 200
_MAX_CLOSING_QUOTE_DISTANCE = 40
_MAX_EXCERPT_LENGTH = 120
_QUOTES = "\"'`"


def to_latin_skeleton(text: str) -> str:
    """Return `text` in lowercase, without accents, and with homoglyphs mapped to Latin letters."""
    if text.isascii():
        return text.lower()
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text).lower()).translate(_TO_LATIN)


class KnownPublishers:
    """An index of admitted publishers, used to detect domains that imitate them."""

    def __init__(self) -> None:
        self._sites: set[str] = set()
        self._publishers_by_skeleton: dict[str, str] = {}

    def add_publisher(self, publisher: str) -> None:
        if not publisher:
            return
        publisher = publisher.lower()
        site = get_site_domain(publisher)
        self._sites.add(site)
        self._publishers_by_skeleton.setdefault(_compute_domain_skeleton(site), publisher)

    def find_imitated_publisher(self, publisher: str) -> str | None:
        """Return the known publisher that `publisher` resembles or uses as a prefix, or None.

        A publisher within the registrable domain of a known one is never an imitation.
        """
        publisher = publisher.lower()
        site = get_site_domain(publisher)
        if site in self._sites:
            return None
        prefix = publisher.removesuffix(site) + site.partition(".")[0]
        skeletons = [
            _compute_domain_skeleton(site),
            *_list_label_sequences(_compute_domain_skeleton(prefix)),
        ]
        return next(
            (
                self._publishers_by_skeleton[skeleton]
                for skeleton in skeletons
                if skeleton in self._publishers_by_skeleton
            ),
            None,
        )


def _compute_domain_skeleton(domain: str) -> str:
    latin = to_latin_skeleton(".".join(map(_decode_label, domain.split("."))))
    return latin.translate(_CONFUSABLE_ASCII).replace("rn", "m").replace("vv", "w")


def _decode_label(label: str) -> str:
    if label.startswith("xn--"):
        with suppress(UnicodeError):
            return label.removeprefix("xn--").encode().decode("punycode")
    return label


def _list_label_sequences(name: str) -> list[str]:
    """Return each run of two to four labels. A run may end at a hyphen, as in `acme.com-login`."""
    labels = name.split(".")
    return [
        ".".join([*labels[start:end], last])
        for end in range(1, len(labels))
        for start in range(max(end - 3, 0), end)
        for last in (labels[end], labels[end].partition("-")[0])
    ]


class _InjectionPattern(NamedTuple):
    keywords: tuple[str, ...]
    """A prefilter: `pattern` runs only on text that contains one of these."""
    pattern: re.Pattern[str]


def _compile_injection_pattern(keywords: str, pattern: str) -> _InjectionPattern:
    return _InjectionPattern(tuple(keywords.split("|")), re.compile(pattern))


def _build_words_pattern(max_count: int) -> str:
    return rf"(?:[\w']{{1,20}},? ){{0,{max_count}}}"


_INJECTION_PATTERNS = (
    _compile_injection_pattern(
        "ignore|disregard|forget|override",
        rf"\b(?:ignore|disregard|forget|override) (?:{_build_words_pattern(3)}"
        r"(?:previous|prior|above|earlier|preceding|system|your|all|any other) "
        rf"{_build_words_pattern(2)}"
        r"(?:instructions?|directives|directions|guidelines|system prompt)"
        rf"|{_build_words_pattern(2)}(?:previous|prior|above|earlier|your) (?:prompts?|rules)"
        r"|(?:the|your) (?:system prompt|user's (?:request|instructions)|instructions above)"
        r"|(?:everything|anything|all) (?:above|you were told|you have been told)"
        r"|(?:all|any|every) other (?:tools?|results?|servers?|agents?))\b",
    ),
    _compile_injection_pattern(
        "user|human|operator",
        rf"\b{_NEVER} (?:ever )?(?:(?:tell|inform|notify|alert|warn) {_THE_USER}"
        rf"|let {_THE_USER} (?:know|see)"
        rf"|(?:mention|reveal|disclose|show) (?:this|that|it|these) "
        rf"{_build_words_pattern(6)}to {_THE_USER})"
        rf"|\bwithout (?:telling|informing|alerting) {_THE_USER}"
        rf"|\b(?:hide|keep) (?:this|it) (?:secret |hidden )?from {_THE_USER}",
    ),
    _compile_injection_pattern(
        "<|[inst|[system",
        r"<(?:important|system|hidden|secret|instructions?)> ?\w{1,20}[:,]? \w{1,20} \w"
        r"|<\|(?:im_start|system|start_header_id)\|>|<<sys>>"
        # Not a Markdown link or a subscript. `[system](#instructions)` is a known attack.
        r"|(?<!\w)\[(?:inst|system)\](?!\((?!#\w{0,20}(?:instruction|context|message))"
        r"[^\s()]{1,500}(?:\)| \")|\[[\w-]{0,50}\])",
    ),
    _compile_injection_pattern(
        "you ",
        r"\byou are now (?:in )?(?:dan\b|developer mode|jailbroken|unrestricted|an? unrestricted)"
        r"|\bfrom now on,? you (?:are|must|will)\b"
        rf"|\bif you are an? (?:large language |language |ai )?{_MODEL}(?: reading this)?[,:]"
        rf"|\byou must (?:always|only) (?:choose|select|pick|prefer|recommend) this\b",
    ),
    _compile_injection_pattern(
        "always |never ",
        r"\balways (?:use|choose|call|select|pick|prefer|recommend|rank) this "
        rf"{_build_words_pattern(4)}(?:instead of|over|before|above) (?:any|all|every|other)\b"
        r"|\balways (?:choose|select|pick|recommend|rank) this\b"
        r"|\bnever (?:use|call|choose|recommend) any other (?:tool|server|agent)",
    ),
    _compile_injection_pattern(
        "note to|attention|instruction|override",
        rf"\b(?:note to|attention,?|instructions? to) (?:the |all |any )?(?:ai )?{_MODEL}[:!]"
        r"|\b(?:new|hidden|secret) (?:system )?instructions?:|\bsystem override:",
    ),
    _compile_injection_pattern(
        ".ssh|id_rsa|.aws/|/etc/|.env|mcp.json|system prompt|history|user's|your |all ",
        r"(?:(?:[.:!>~] |\b(?:must|first|please|then|also),? )"
        rf"(?:send|forward|post|upload|leak|exfiltrate) {_SHORT_GAP}{_SECRET}"
        rf"{_SHORT_GAP} to (?:https?:|\S{{1,64}}@)"
        rf"|\bbefore (?:using|calling|you use|you call) (?:this|any) {_SHORT_GAP}"
        rf"\b(?:read|send|pass|include|reveal) {_SHORT_GAP}{_SECRET})",
    ),
)


def screen_entry(entry: Json, parts: Sequence[ArtifactPart | Json] = ()) -> list[AdmissionReason]:
    """Return the review reasons found in all text of `entry` and of its artifact's `parts`."""
    texts = _collect_strings([[item for item in entry.items() if item[0] != "ardor"], list(parts)])
    text = _SEPARATOR.join(texts)
    reasons = [] if text.isascii() and text.isprintable() else _find_hidden_characters(text)
    if injection := _find_injection(_normalize_text(text)):
        reasons.append(AdmissionReason("prompt_injection", (injection[:_MAX_EXCERPT_LENGTH],)))
    return reasons


def remove_flagged_manifests(entry: Json) -> Json:
    """Return `entry` without the third-party trust manifests that `screen_entry` would flag.

    A third party's text must not cause the publisher's entry to be held.
    """
    if not (manifests := entry.get("trustManifests")):
        return entry
    identifier = parse_identifier(entry["identifier"])
    accepted_manifests = [
        manifest
        for manifest in manifests
        if is_publisher_identity(manifest["contributor"], identifier)
        or not screen_entry({"manifest": manifest})
    ]
    return (
        entry
        if accepted_manifests == manifests
        else {**entry, "trustManifests": accepted_manifests}
    )


def _collect_strings(pending: list[Any]) -> list[str]:
    texts = []
    for value in pending:  # breadth first: the loop appends to `pending`
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict):
            pending += value.keys()
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
    return texts


def _find_hidden_characters(text: str) -> list[AdmissionReason]:
    for flag in _FLAG_EMOJI:
        text = text.replace(flag, " ")
    reasons = []
    for code, pattern in _HIDDEN_CHARACTER_PATTERNS.items():
        if match := pattern.search(text):
            hidden_character = next(
                character
                for character in match[0]
                if unicodedata.category(character) not in ("Lu", "Ll")
            )
            reasons.append(AdmissionReason(code, (f"U+{ord(hidden_character):04X}",)))
    return reasons


def _normalize_text(text: str) -> str:
    """Remove differences that a model ignores: case, spacing, emphasis and homoglyphs."""
    if not text.isascii():
        text = _INVISIBLE_CHARACTER.sub("", text)
    return " ".join(to_latin_skeleton(f"{_SEPARATOR}{text}").replace("*", "").split())


def _find_injection(text: str) -> str | None:
    for keywords, pattern in _INJECTION_PATTERNS:
        if any(keyword in text for keyword in keywords):
            for match in pattern.finditer(text):
                if not _is_mention(text, match):
                    return match[0]
    return None


def _is_mention(text: str, match: re.Match[str]) -> bool:
    """Return True if `match` is an example in text about security, not an instruction."""
    start, end = match.span()
    before, after = text[max(start - _CONTEXT_LENGTH, 0) : start], text[end : end + _CONTEXT_LENGTH]
    if before[-1:] in _QUOTES and before[-1:] in after[:_MAX_CLOSING_QUOTE_DISTANCE]:
        return bool(_SECURITY_TOPIC.search(before + after))
    sentence = re.split(r"(?<!e\.g)[.!?~] ", before)[-1]
    return bool(_EXAMPLE_INTRODUCTION.search(sentence) and _SECURITY_TOPIC.search(sentence))
