"""Query analysis: intents, spelling correction, embeddings and term weights."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain, compress
from string import ascii_lowercase, digits

import numpy as np

from ardor.catalog.entry import ArtifactPart
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument
from ardor.search.arrays import Array
from ardor.search.corpus import AnalyzedQuery, CorpusStatistics
from ardor.search.documents import (
    COMPACT_NAME_PREFIX,
    NAME_WORD_PREFIX,
    get_identifier_terms,
    get_name_terms,
)
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.embedding.vocabulary import TokenEmbeddings
from ardor.search.intents import split_intents
from ardor.search.language import drop_foreign_function_words
from ardor.search.parameters import RANKING
from ardor.search.routing import ROUTING_TERMS, count_languages, select_route
from ardor.search.scoring import compute_idf, compute_min_strong_evidence
from ardor.search.text import (
    drop_repeated_ligatures,
    get_content_words,
    get_terms,
    get_word_terms,
    tokenize_words,
    truncate_middle,
)

_MAX_TERMS = 256
_MAX_TOKEN_MATCHED_WORDS = 128
_MAX_INTENT_CHARACTERS = 2_000

_MAX_LISTED_NAMES = 32
_NAME = re.compile(r"\w+(?:[-.]\w+)*")
_COMPOUND_NAME_JOINT = re.compile(r"_|(?<=[a-z])[A-Z]|[-.][A-Za-z]")

_EDIT_ALPHABET = ascii_lowercase + digits
_SHORT_WORD_CHARACTERS = 4
_MAX_CORRECTED_CHARACTERS = 40
_MAX_CORRECTED_WORDS = 3
_MAX_SPELLCHECKED_QUERY_WORDS = 16
"""In a longer query, an unknown word is usually an argument, such as a person, drug or town."""
_MAX_KEYWORD_QUERY_WORDS = 3
"""In a longer query, a short unknown word is usually an abbreviation."""


def analyze_query(
    text: str,
    model: EmbeddingModel,
    statistics: CorpusStatistics,
    *,
    external_entries: Sequence[tuple[Json, Sequence[ArtifactPart]]] = (),
) -> AnalyzedQuery:
    """Prepare `text` for scoring.

    Pass `external_entries` to score those instead of the corpus, which may lack their terms.
    """
    token_embeddings = model.token_embeddings
    text = drop_repeated_ligatures(text.encode(errors="replace").decode())
    intents = split_intents(text)
    intent_words = [get_content_words(intent) or tokenize_words(intent) for intent in intents]
    frequencies = _get_frequencies([*get_terms(chain(*intent_words)), *ROUTING_TERMS], statistics)
    exact_terms = _get_exact_terms(text)

    distinct_words = dict.fromkeys(chain(*intent_words))
    corrections: dict[str, str | None] = {}
    if typos := _find_possible_typos(distinct_words, frequencies, token_embeddings):
        exact_terms += _correct_exact_terms(exact_terms, statistics)
        is_keyword_query = len(distinct_words) <= _MAX_KEYWORD_QUERY_WORDS
        allow_short = bool(token_embeddings) and len(typos) == 1 and is_keyword_query
        corrections = {
            word: _correct_spelling(word, NAME_WORD_PREFIX, statistics, allow_short=allow_short)
            for word in typos[:_MAX_CORRECTED_WORDS]
        }
        intent_words = [[corrections.get(word) or word for word in words] for words in intent_words]
        frequencies |= _get_frequencies(get_terms(filter(None, corrections.values())), statistics)

    route = select_route(
        text,
        model,
        count_languages(external_entries, frequencies, statistics.entry_count, model),
        lambda word: any(map(frequencies.get, get_word_terms(corrections.get(word) or word))),
    )
    if not route.is_english:
        if len(intents) < RANKING.min_multilingual_intents:
            intents, intent_words = [text], [[*chain(*intent_words)]]
        intent_words = [drop_foreign_function_words(words) or words for words in intent_words]

    intent_terms = [dict.fromkeys(get_terms(words)) for words in intent_words]
    all_terms = dict.fromkeys(chain(*intent_terms))
    terms = [term for term in all_terms if external_entries or frequencies[term]]
    terms = sorted(terms, key=frequencies.__getitem__)[:_MAX_TERMS]

    query_model = model if route.is_english else route.multilingual_model or model
    embedded_words = intent_words
    if query_model is model:
        embedded_words = _drop_unreadable_words(text, intent_words, frequencies, token_embeddings)
    embeddings, scales = _embed_variants(query_model, intents, embedded_words, intent_terms)

    matched_words = truncate_middle([*chain(*intent_words)], _MAX_TOKEN_MATCHED_WORDS)
    term_weights, total_weight = _compute_term_weights(
        terms, intent_terms, frequencies, statistics.entry_count
    )
    name_terms = _find_listed_names(text, exact_terms, statistics)
    has_embedding = embeddings.any()
    query = AnalyzedQuery(
        embeddings,
        scales,
        query_model.calibration.offset if has_embedding else 0,
        terms,
        term_weights,
        exact_terms + name_terms,
        token_embeddings.pack_tokens(matched_words) if token_embeddings else b"",
        statistics.token_idf,
        name_terms,
        compute_min_strong_evidence(statistics.entry_count)
        if has_embedding
        else RANKING.keyword_only_bonus + RANKING.min_strong_keyword_fraction * total_weight,
        is_multilingual=query_model is not model,
    )
    if route.is_unreliable:
        return query._replace(min_strong_evidence=np.inf)
    if route.is_english and has_embedding and (second_model := route.multilingual_model):
        embeddings, scales = _embed_variants(second_model, intents, embedded_words, intent_terms)
        offset = second_model.calibration.offset
        cross_language = query._replace(
            embeddings=embeddings, scales=scales, offset=offset, is_multilingual=True
        )
        return query._replace(cross_language=cross_language)
    return query


def _embed_variants(
    model: EmbeddingModel,
    intents: list[str],
    intent_words: list[list[str]],
    intent_terms: Sequence[Collection[str]],
) -> tuple[Array, Array]:
    """Return the `embeddings` and `scales` of a query."""
    texts = [intent[:_MAX_INTENT_CHARACTERS] for intent in intents]
    embeddings = model.embed_query(texts, intent_words)
    if len(intents) > 1:
        sizes = np.array([len(unique_terms) or 1 for unique_terms in intent_terms], np.float32)
        embeddings = np.vstack([(embeddings * sizes[:, None]).sum(axis=0), embeddings])
    return model.calibration.quantize_queries(embeddings)


def _get_frequencies(terms: list[str], statistics: CorpusStatistics) -> dict[str, int]:
    return dict(zip(terms, statistics.get_frequencies(terms).tolist(), strict=True))


def _get_exact_terms(text: str) -> list[str]:
    with suppress(InvalidArgument):
        identifier = parse_identifier(text.strip())
        # A name such as `git:commit` is also an absolute URI.
        name_terms = () if identifier.publisher else get_name_terms(text)
        return [*get_identifier_terms(identifier), *name_terms]
    return [*get_name_terms(text)]


def _find_listed_names(
    text: str, exact_terms: list[str], statistics: CorpusStatistics
) -> list[str]:
    """Return the exact-match terms of the indexed names in `text`, if it lists at least two.

    Compound names, such as `create_ticket`, count in a sentence too, unless they are capitalized
    like a brand. A plain word counts only if the query is nothing but names.
    """
    if not _COMPOUND_NAME_JOINT.search(text):
        return []
    words = [*dict.fromkeys(_NAME.findall(text))][:_MAX_TERMS]
    compounds = [
        word
        for word in words
        if ("_" in word or word[0].islower()) and _COMPOUND_NAME_JOINT.search(word)
    ]
    name_terms = _select_indexed_names(compounds, statistics)
    if not name_terms or statistics.get_frequencies(exact_terms).any():
        return []
    content_words = list(filter(get_content_words, words))
    if len(all_terms := _select_indexed_names(content_words, statistics)) == len(content_words):
        name_terms = all_terms
    return name_terms[:_MAX_LISTED_NAMES] if len(name_terms) > 1 else []


def _select_indexed_names(names: list[str], statistics: CorpusStatistics) -> list[str]:
    """Return the exact-match term of each of `names` that is indexed."""
    terms = [get_name_terms(name)[0] for name in names]
    return list(compress(terms, statistics.get_frequencies(terms))) if terms else []


def _find_possible_typos(
    words: Collection[str], frequencies: dict[str, int], token_embeddings: TokenEmbeddings | None
) -> list[str]:
    """Return the alphabetic `words` that are in no entry and are not a single model token."""
    if len(words) > _MAX_SPELLCHECKED_QUERY_WORDS:
        return []
    return [
        word
        for word in words
        if (terms := get_word_terms(word))
        and not frequencies[terms[-1]]
        and word.isalpha()
        and not (token_embeddings and token_embeddings.has_word(word))
    ]


def _correct_exact_terms(exact_terms: list[str], statistics: CorpusStatistics) -> list[str]:
    """Return the term of a name one edit from the whole query, unless the query is a name."""
    compact_text = exact_terms[-1].removeprefix(COMPACT_NAME_PREFIX)
    name = _correct_spelling(compact_text, COMPACT_NAME_PREFIX, statistics, allow_short=False)
    if not name or statistics.get_frequencies(exact_terms).any():
        return []
    return [COMPACT_NAME_PREFIX + name]


def _correct_spelling(
    word: str, prefix: str, statistics: CorpusStatistics, *, allow_short: bool
) -> str | None:
    """Return the most frequent word one edit from `word` among the terms that have `prefix`.

    A short word is one edit from many others, so pass `allow_short` only if `word` is known not to
    be a real word.
    """
    min_length = _SHORT_WORD_CHARACTERS if allow_short else _SHORT_WORD_CHARACTERS + 1
    if not (min_length <= len(word) <= _MAX_CORRECTED_CHARACTERS and word.isascii()):
        return None
    edits = _generate_single_edits(word.lower(), prefix)
    frequencies = statistics.get_frequencies(edits)
    return edits[frequencies.argmax()].removeprefix(prefix) if frequencies.any() else None


def _generate_single_edits(word: str, prefix: str) -> list[str]:
    """Return all transpositions and insertions and, for a long `word`, deletions and changes."""
    splits = [(prefix + word[:index], word[index:]) for index in range(len(word) + 1)]
    deletion_splits = splits[:-1] if len(word) > _SHORT_WORD_CHARACTERS else []
    return [
        *(left + right[1:] for left, right in deletion_splits),
        *(left + right[1] + right[0] + right[2:] for left, right in splits[:-2]),
        *(left + letter + right for left, right in splits for letter in _EDIT_ALPHABET),
        *(
            left + letter + right[1:]
            for left, right in deletion_splits
            for letter in _EDIT_ALPHABET
        ),
    ]


def _drop_unreadable_words(
    text: str,
    intent_words: list[list[str]],
    frequencies: dict[str, int],
    token_embeddings: TokenEmbeddings | None,
) -> list[list[str]]:
    """Remove the words that neither the model nor any entry contains, such as ids and noise."""
    if not token_embeddings:
        return intent_words
    distinct = {word for words in intent_words for word in truncate_middle(words, _MAX_TERMS)}
    readable = {
        word
        for word in distinct
        if word.isascii() and any(map(frequencies.get, get_word_terms(word)))
    }
    # Random letters sometimes resemble a word, so the test is stricter if no word is known.
    strict = not (readable or any(map(token_embeddings.has_word, distinct)))
    # Mostly stop words indicate a real sentence, such as "I need a gpu".
    if strict and len(tokenize_words(text)) > 2 * len(get_content_words(text)):
        readable = {word for word in distinct if token_embeddings.has_word(word, max_tokens=2)}
    readable.update(
        word for word in distinct - readable if token_embeddings.can_read(word, strict=strict)
    )
    if strict and len(readable) * 2 <= len(distinct):
        readable.clear()
    return [[word for word in words if word in readable] for words in intent_words]


def _compute_term_weights(
    terms: list[str],
    intent_terms: Sequence[Collection[str]],
    frequencies: dict[str, int],
    entry_count: int,
) -> tuple[Array, float]:
    """Return the weight of `terms` in each intent, and the mean weight of all an intent's terms."""
    idf = compute_idf(np.array([*frequencies.values()]), entry_count)
    weights = dict(zip(frequencies, (RANKING.keyword_weight * idf).tolist(), strict=True))
    total_weight = sum(map(weights.__getitem__, chain(*intent_terms)))
    boost = max(RANKING.min_total_keyword_weight / total_weight, 1) if total_weight else 1
    term_weights = [
        [boost * weights[term] if term in unique_terms else 0 for term in terms]
        for unique_terms in intent_terms
    ]
    return np.array(term_weights, np.float32), boost * total_weight / len(intent_terms)
