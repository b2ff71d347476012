"""Entry analysis: the embedding, term weights and keyword-stuffing discount that are indexed."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import compress
from statistics import fmean
from types import MappingProxyType
from typing import NamedTuple

import msgspec
import numpy as np

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.identifier import Identifier, parse_identifier
from ardor.catalog.serialization import Json
from ardor.catalog.tools import Tool
from ardor.search.arrays import normalize_vectors, quantize_to_int8
from ardor.search.embedding import multilingual
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.parameters import RANKING
from ardor.search.passages import (
    get_embedded_parts,
    get_example_queries,
    get_field_strings,
    is_plain_name,
)
from ardor.search.text import (
    fold_text,
    get_content_words,
    get_terms,
    split_identifiers,
    tokenize_words,
)

# Names are indexed as terms, with prefixes that no ordinary term can have.
NAME_WORD_PREFIX = "^"
COMPACT_NAME_PREFIX = "~"
_EXACT_NAME_PREFIX = "="
_IDENTIFIER_PREFIX = "!"
_LOWERCASE_IDENTIFIER_PREFIX = "!!"
# These terms mark entries, so that their frequencies count the marked entries that a caller sees.
NON_ENGLISH_TERM = "%non-english"
NO_MULTILINGUAL_EMBEDDING_TERM = "%no-multilingual-embedding"

_MAX_FIELD_CHARACTERS = 50_000
_COMMON_KINDS = frozenset({"mcp", "a2a", "agent", "api", "skill", "plugin", "catalog", "registry"})
_MAX_NAME_CHARACTERS = 300
_MAX_TOKEN_MATCHED_WORDS = 2_000
_MAX_SHORT_WORD_CHARACTERS = 3
_DISTINCT_TERM_WINDOW_WORDS = 150
_COMPRESSION_SAMPLE_WORDS = 400

_SELF_DESCRIPTION = r"(?: can | will |'ll | help )"  # follows "I" in an agent's description
_QUERY_PHRASE = re.compile(
    rf"\b(?:I(?!{_SELF_DESCRIPTION})[ ']|[Mm]y |me\b|[Cc](?:an|ould) you )|\?(?!\S)"
)
_SENTENCE_END = re.compile(r"(?<=[.?!])\s|\n")


class ExactMatchLevel(IntEnum):
    """The precedence of an entry when the whole query equals one of its names."""

    IDENTIFIER_LAST_SEGMENT = 1
    CAPABILITY_OR_PART = 2
    COMPACT_NAME = 3
    DISPLAY_NAME = 4
    LOWERCASE_IDENTIFIER = 5
    IDENTIFIER = 6


class IndexDocument(NamedTuple):
    """An entry to be indexed."""

    key: int
    """Assigned by the caller. It differs between processes, so it never breaks a tie."""
    entry: Json
    host: Json | None
    parts: Sequence[ArtifactPart]
    vectors: Sequence[bytes]
    """The embedding of each text in `EmbeddingModel.get_passage_texts(entry, parts)`.

    It is zero for a text that is not encoded yet.
    """
    tools: Mapping[int, Tool] = MappingProxyType({})
    """The tools that the last of `parts` describe, in order, by keys that the caller assigns."""
    multilingual_vectors: Sequence[bytes] = ()
    """Like `vectors`, from `EmbeddingModel.multilingual`. Empty until all of them are encoded."""


class IndexRecord(msgspec.Struct, frozen=True, gc=False):
    """The values of an indexed entry that are retrieved rather than searched."""

    key: int
    identifier: str
    version: str
    name: str
    """The display name, casefolded. For a tool, its exact name."""
    updated_at: str | None
    entry_json: bytes
    tokens: bytes
    """The packed ids of the entry's model tokens."""
    is_english: bool = True

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.identifier, self.version, self.name


class DocumentAnalysis(NamedTuple):
    """Everything that a backend stores to rank one entry."""

    record: IndexRecord
    publisher: str
    """The party whose near-duplicates are demoted together."""
    embedding: bytes
    part_embeddings: Sequence[bytes]
    """The embeddings of the parts that are also scored individually."""
    stuffing_discount: float
    """The multiplier of a query's similarity to `part_embeddings`."""
    similarity_discount: float
    """The multiplier of a query's similarity to `embedding`."""
    term_weights: dict[str, float]
    """The BM25 weight without IDF of each term, and the `ExactMatchLevel` of each name."""
    multilingual_embedding: bytes = b""
    """Like `embedding`. It is zero until it is encoded, and empty without a second model."""
    multilingual_part_embeddings: Sequence[bytes] = ()


def analyze_document(document: IndexDocument, model: EmbeddingModel) -> DocumentAnalysis:
    """Compute the values that a backend stores for `document`."""
    key, entry, _, parts, passage_embeddings, *_ = document
    parts = get_embedded_parts(entry, parts)
    identifier = parse_identifier(entry["identifier"])
    name = " ".join(get_field_strings(entry, "displayName"))
    name_words = tokenize_words(name[:_MAX_NAME_CHARACTERS])
    split_name_words = tokenize_words(split_identifiers(name[:_MAX_NAME_CHARACTERS]))
    description = " ".join(get_field_strings(entry, "description"))[:_MAX_FIELD_CHARACTERS]
    description_words = get_content_words(description)
    tag_words = _extract_words(get_field_strings(entry, "tags"))
    capability_words = _extract_words(get_field_strings(entry, "capabilities"))
    part_words = _extract_part_words(parts)
    body_words = description_words + tag_words + capability_words + part_words

    examples = get_example_queries(entry)
    embedding, confidence = _blend_embeddings(
        passage_embeddings, entry, model, has_body=len(body_words) > 1
    )
    has_trusted_examples = confidence > RANKING.example_terms_min_confidence
    example_words = _extract_words(examples) if has_trusted_examples else []
    listed_count = len(tag_words) + _count_listed_words(entry, parts) * RANKING.listed_word_weight
    discount = compute_stuffing_discount(description, description_words, listed_count)

    terms = get_terms(name_words) * RANKING.name_term_frequency + get_terms(body_words)
    term_weights = _compute_bm25_weights(terms, get_terms(example_words), discount)
    part_mask = [not is_stuffed_part(part) for part in parts]
    scored_words = part_words if all(part_mask) else _extract_part_words(compress(parts, part_mask))
    for term in get_terms(set(scored_words)):
        term_weights[term] = max(term_weights.get(term, 0), discount * RANKING.min_part_term_weight)
    # These terms have no weight. They are the dictionary for spelling correction.
    term_weights.update(
        (NAME_WORD_PREFIX + fold_text(word), 0)
        for word in {*name_words, *split_name_words}
        if len(word) > _MAX_SHORT_WORD_CHARACTERS
    )
    term_weights.update(_get_exact_match_levels(entry, name, identifier, parts))

    matched_words = split_name_words + body_words[:_MAX_TOKEN_MATCHED_WORDS] + example_words
    record = IndexRecord(
        key,
        identifier.key,
        str(entry.get("version", "")),
        name.casefold(),
        entry.get("updatedAt"),
        bytes(memoryview(msgspec.json.encode(entry))),  # the copy has no unused capacity
        model.token_embeddings.pack_tokens(matched_words) if model.token_embeddings else b"",
    )
    analysis = DocumentAnalysis(
        record,
        _get_accountable_publisher(entry, identifier),
        embedding,
        list(compress(passage_embeddings[1 + len(examples) :], part_mask)),
        discount,
        discount * (RANKING.examples_discount if example_words else 1),
        term_weights,
    )
    if not model.uses_multilingual:
        return analysis
    return _add_multilingual_values(
        analysis, document, model, part_mask, has_body=len(body_words) > 1
    )


def is_english_entry(entry: Json, parts: Sequence[ArtifactPart], model: EmbeddingModel) -> bool:
    """Return False if `model` reads only English, and the entry is in another language."""
    if not (detector := model.language_detector):
        return True
    texts = (
        get_field_strings(entry, "description")
        or [part.description for part in parts[:1]]
        or get_field_strings(entry, "displayName")
    )
    return all(map(detector.is_english_entry, texts))


def _add_multilingual_values(
    analysis: DocumentAnalysis,
    document: IndexDocument,
    model: EmbeddingModel,
    part_mask: list[bool],
    *,
    has_body: bool,
) -> DocumentAnalysis:
    record, vectors = analysis.record, document.multilingual_vectors
    if not is_english_entry(document.entry, document.parts, model):
        record = msgspec.structs.replace(record, is_english=False)
        analysis.term_weights[NON_ENGLISH_TERM] = 0
    if vectors and model.multilingual:
        embedding, _ = _blend_embeddings(
            vectors, document.entry, model.multilingual, has_body=has_body
        )
        part_embeddings = list(compress(vectors[len(vectors) - len(part_mask) :], part_mask))
    else:
        analysis.term_weights[NO_MULTILINGUAL_EMBEDDING_TERM] = 0
        embedding = bytes(multilingual.DIMENSION_COUNT)
        part_embeddings = [embedding] * sum(part_mask)
    return analysis._replace(
        record=record,
        multilingual_embedding=embedding,
        multilingual_part_embeddings=part_embeddings,
    )


def get_name_terms(name: str) -> tuple[str, str]:
    """Return the exact-match terms for `name` as written and without its separators."""
    folded_name = fold_text(name.strip())
    compact_name = "".join(tokenize_words(folded_name)) or folded_name
    return _EXACT_NAME_PREFIX + folded_name, COMPACT_NAME_PREFIX + compact_name


def get_identifier_terms(identifier: Identifier) -> tuple[str, str]:
    """Return the exact-match terms for `identifier` as written and in lowercase."""
    key = identifier.key
    return _IDENTIFIER_PREFIX + key, _LOWERCASE_IDENTIFIER_PREFIX + key.lower()


def compute_stuffing_discount(
    description: str, description_words: list[str], listed_count: float
) -> float:
    """Return the multiplier of an entry's relevance, which penalizes keyword stuffing.

    `description_words` are the content words of `description`. `listed_count` is the weighted
    number of words in lists such as tags, all of which count as stuffing.
    """
    word_count = len(description_words) + listed_count
    if word_count <= RANKING.max_undiscounted_words:
        return 1
    stuffed_count = listed_count
    if description_words:
        stuffed_count += len(description_words) * _estimate_stuffing(description, description_words)
    exponent_range = RANKING.stuffing_length_exponent - RANKING.prose_length_exponent
    exponent = RANKING.prose_length_exponent + exponent_range * (stuffed_count / word_count)
    return float((RANKING.max_undiscounted_words / word_count) ** exponent)


def _estimate_stuffing(description: str, content_words: list[str]) -> float:
    """Return the strongest stuffing signal of `description`, from 0 for prose to 1."""
    window_size = _DISTINCT_TERM_WINDOW_WORDS
    starts = range(0, max(len(content_words) - window_size, 0) + 1, window_size)
    windows = (get_terms(content_words[start : start + window_size]) for start in starts)
    distinct_term_ratio = fmean(len(set(terms)) / (len(terms) or 1) for terms in windows)
    sample = " ".join(content_words[:_COMPRESSION_SAMPLE_WORDS]).encode()
    short_word_ratio = fmean(
        len(word) <= _MAX_SHORT_WORD_CHARACTERS or not word.isascii()
        for word in tokenize_words(description)
    )
    query_phrase_count = len(_QUERY_PHRASE.findall(description))
    return max(
        RANKING.distinct_term_ratio.compute_position(distinct_term_ratio),
        RANKING.compression_ratio.compute_position(len(zlib.compress(sample)) / len(sample)),
        RANKING.short_word_ratio.compute_position(short_word_ratio),
        RANKING.query_phrase_ratio.compute_position(query_phrase_count / len(content_words)),
    )


def is_stuffed_part(part: ArtifactPart) -> bool:
    """Return True if the first sentence of the description is a query or a word list.

    Later sentences are ignored, because legitimate ones quote queries or list languages.
    """
    first_sentence = _SENTENCE_END.split(part.description.lstrip(), maxsplit=1)[0]
    return bool(_QUERY_PHRASE.search(first_sentence)) or _is_word_list(first_sentence)


def _is_word_list(text: str) -> bool:
    """Return True if `text` is long and has almost no stop words or repeated words."""
    if text.count(" ") < RANKING.word_list_min_words or not text.isascii():
        return False
    min_count = RANKING.word_list_min_distinct_ratio * len(tokenize_words(text))
    return len(set(get_content_words(text))) >= max(min_count, RANKING.word_list_min_words)


def _count_listed_words(entry: Json, parts: Sequence[ArtifactPart]) -> int:
    """Count the words in parts' word lists and in capabilities that are not names of `parts`."""
    part_names = {part.name for part in parts}
    capabilities = [
        name for name in get_field_strings(entry, "capabilities") if name not in part_names
    ]
    word_lists = [part.description for part in parts if _is_word_list(part.description)]
    return len(_extract_words(capabilities + word_lists))


def _get_accountable_publisher(entry: Json, identifier: Identifier) -> str:
    """Return the publisher, including the account under GitHub or an imported registry."""
    is_imported = entry.get("ardor", {}).get("authority") == "imported"
    if is_imported or identifier.publisher == "github.com":
        account = identifier.name.replace("/", ":").partition(":")[0]
        return f"{identifier.publisher}:{account.lower()}"
    return identifier.publisher


def _extract_words(texts: list[str]) -> list[str]:
    return get_content_words(" ".join(texts)[:_MAX_FIELD_CHARACTERS]) if texts else []


def _extract_part_words(parts: Iterable[ArtifactPart]) -> list[str]:
    """Return the content words of `parts`, truncating each equally if the total is too long."""
    texts = [" ".join((part.name, part.description, *part.examples)) for part in parts]
    if sum(map(len, texts)) + len(texts) > _MAX_FIELD_CHARACTERS:
        texts = [text[: _MAX_FIELD_CHARACTERS // len(texts) - 1] for text in texts]
    return _extract_words(texts)


def _blend_embeddings(
    passage_embeddings: Sequence[bytes], entry: Json, model: EmbeddingModel, *, has_body: bool
) -> tuple[bytes, float]:
    """Return the main embedding blended with the representative queries', and their confidence.

    Unless `has_body` is True, the entry has no other text to compare those queries with.
    """
    parts_start = 1 + len(get_example_queries(entry))
    if parts_start == 1 or not passage_embeddings:
        return b"".join(passage_embeddings[:1]), 1
    matrix = np.frombuffer(b"".join(passage_embeddings), np.int8)
    vectors = normalize_vectors(matrix.reshape(len(passage_embeddings), -1))
    embedding, parts = vectors[0], vectors[parts_start:]
    example_mean = vectors[1:parts_start].mean(axis=0)
    body = embedding + parts.mean(axis=0) if len(parts) else embedding
    cosine = float(normalize_vectors(example_mean) @ normalize_vectors(body))
    similarity = (cosine - model.calibration.floor) * model.calibration.gain
    confidence = RANKING.example_confidence.compute_position(similarity) if has_body else 1
    example_count = len(get_field_strings(entry, "representativeQueries"))
    confidence *= min(RANKING.max_full_confidence_examples / example_count, 1)
    embedding = embedding + RANKING.examples_weight * confidence * example_mean
    return quantize_to_int8(embedding).tobytes(), confidence


def _compute_bm25_weights(
    terms: list[str], example_terms: list[str], discount: float
) -> dict[str, float]:
    frequencies: dict[str, float] = dict(Counter(terms))
    for term in example_terms:
        frequencies[term] = frequencies.get(term, 0) + RANKING.example_term_frequency
    length = len(terms) + RANKING.example_term_frequency * len(example_terms)
    length_factor = 1 - RANKING.bm25_b + RANKING.bm25_b * length / RANKING.bm25_average_length
    saturation = RANKING.bm25_k1 * length_factor
    return {term: discount * count / (count + saturation) for term, count in frequencies.items()}


def _get_last_name_segment(identifier: Identifier) -> str:
    """Return `notes` for `skill:notes`, `notes:skill` and `team/notes:skill`."""
    name, _, last_component = identifier.name.lower().rpartition(":")
    is_kind = name and last_component in _COMMON_KINDS
    return (name if is_kind else last_component).replace(":", "/").rstrip("/").rpartition("/")[2]


def _get_exact_match_levels(
    entry: Json, name: str, identifier: Identifier, parts: Sequence[ArtifactPart]
) -> dict[str, float]:
    """Return the highest `ExactMatchLevel` of each term that names the entry."""
    capabilities = get_field_strings(entry, "capabilities")
    if sum(capability.count(" ") for capability in capabilities) > RANKING.max_capability_spaces:
        capabilities = [capability for capability in capabilities if " " not in capability]
    part_names = filter(is_plain_name, (part.name for part in parts))
    last_segment = _get_last_name_segment(identifier)
    name_term, compact_name_term = get_name_terms(name)
    identifier_term, lowercase_identifier_term = get_identifier_terms(identifier)
    return {
        _EXACT_NAME_PREFIX + last_segment: ExactMatchLevel.IDENTIFIER_LAST_SEGMENT,
        **{
            _EXACT_NAME_PREFIX + fold_text(alias.strip()): ExactMatchLevel.CAPABILITY_OR_PART
            for alias in (*capabilities, *part_names)
        },
        compact_name_term: ExactMatchLevel.COMPACT_NAME,
        name_term: ExactMatchLevel.DISPLAY_NAME,
        lowercase_identifier_term: ExactMatchLevel.LOWERCASE_IDENTIFIER,
        identifier_term: ExactMatchLevel.IDENTIFIER,
    }
