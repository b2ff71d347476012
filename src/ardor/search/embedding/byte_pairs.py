"""The tokenizer of the multilingual model: byte-level BPE over a table of hashed tokens.

The `tokenizers` library needs 280 MB to load this vocabulary, and this table has 2 MB. The
vocabulary is ordered by merge priority, so no list of merges is needed.
"""

import hashlib
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from ardor.search.arrays import Array

_MAX_CACHED_VALUES = 4_096
_MAX_WORD_CHARACTERS = 128
"""A longer word is split, because merging takes quadratic time."""
_UNKNOWN_ID = 2**32

# `re` has no Unicode categories, so the pattern runs on a copy of the text in which one character
# represents each category. `ª` represents caseless letters, and U+0300 combining marks.
_CATEGORY_CHARACTERS = {"Lu": "A", "Lt": "A", "Ll": "a", "L": "ª", "M": "\u0300", "N": "0"}
_UPPER, _LOWER, _ALPHANUMERIC = "[A-Zª\u0300]", "[a-zª\u0300]", "A-Za-zª0-9"
_WORD = re.compile(
    rf"[^\r\n{_ALPHANUMERIC}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[0-9]{{1,3}}| ?[^\s{_ALPHANUMERIC}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    re.ASCII,
)


class BytePairTokenizer:
    """Converts text to token ids. `table` is the result of `build_token_table`."""

    def __init__(self, table: Array) -> None:
        self._hashes, self._ids = memoryview(table[0]), memoryview(table[1])
        self._tokenize_word = lru_cache(_MAX_CACHED_VALUES)(self._merge_bytes)

    def iter_token_ids(self, text: str) -> Iterator[int]:
        """Yield the ids of `text`. The name of a special token is ordinary text."""
        categories = text if text.isascii() else "".join(map(_get_category_character, text))
        for match in _WORD.finditer(categories):
            word = text[match.start() : match.end()]
            for start in range(0, len(word), _MAX_WORD_CHARACTERS):
                yield from self._tokenize_word(word[start : start + _MAX_WORD_CHARACTERS])

    def _find_id(self, token: bytes) -> int:
        token_hash = _hash_token(token)
        index = bisect_left(self._hashes, token_hash, hi=len(self._hashes) - 1)
        return self._ids[index] if self._hashes[index] == token_hash else _UNKNOWN_ID

    def _merge_bytes(self, word: str) -> tuple[int, ...]:
        """Repeatedly merge the adjacent tokens of `word` whose concatenation has the lowest id."""
        data = word.encode(errors="replace")
        if (word_id := self._find_id(data)) != _UNKNOWN_ID:
            return (word_id,)
        tokens = [data[index : index + 1] for index in range(len(data))]
        pair_ids = [self._find_id(data[index : index + 2]) for index in range(len(data) - 1)]
        while (lowest_id := min(pair_ids, default=_UNKNOWN_ID)) != _UNKNOWN_ID:
            index = pair_ids.index(lowest_id)
            tokens[index] += tokens.pop(index + 1)
            del pair_ids[index]
            for neighbor in range(max(index - 1, 0), min(index + 1, len(pair_ids))):
                pair_ids[neighbor] = self._find_id(tokens[neighbor] + tokens[neighbor + 1])
        return tuple(token_id for token_id in map(self._find_id, tokens) if token_id != _UNKNOWN_ID)


def build_token_table(vocabulary: Mapping[str, int]) -> Array:
    """Return the sorted hashes of the tokens in a `tokenizer.json` vocabulary, and their ids."""
    # The file writes a printable byte as itself, and the others as characters from U+0100.
    printable = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    bytes_by_character = dict(enumerate(sorted(set(range(0x100)) - printable), 0x100))
    pairs = sorted(
        (_hash_token(token.translate(bytes_by_character).encode("latin-1")), token_id)
        for token, token_id in vocabulary.items()
    )
    return np.ascontiguousarray(np.array(pairs, np.uint64).T)


def _hash_token(token: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(token, digest_size=8).digest())


@lru_cache(_MAX_CACHED_VALUES)
def _get_category_character(character: str) -> str:
    if character.isascii():
        return character
    category = unicodedata.category(character)
    fallback = _CATEGORY_CHARACTERS.get(category[0], "\t" if character.isspace() else "!")
    return _CATEGORY_CHARACTERS.get(category, fallback)
