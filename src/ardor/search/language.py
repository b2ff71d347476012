"""Detects whether a text is English, which decides the model that embeds it.

Each word is evidence for or against. Names, code and words that several languages share count for
little or nothing, and a tie is English.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from ardor.search.embedding.vocabulary import TokenEmbeddings
from ardor.search.text import get_content_words, get_word_terms, tokenize_words

_FOREIGN_FUNCTION_WORDS = """
al como con cual cuando de del desde donde el en entre es esta este esto hacer las lo los mis muy
necesito para pero por puedes puedo que quiero sobre sus tengo un una unos y la
au aux avec ce ces cette dans des du elle est et faire il je le les mes moi mon nous ou peux pouvez
quel quelle quelles quels qui sur te tu une veux votre vous
auf aus bei bitte das dem den der die diese ein eine einem einen einer eines gibt ich ist kann
kannst mein meine meinem meinen meiner mich mir mit nach nicht oder sie sind und vom von welche wie
wo zu zum zur
che cosa da degli dei della delle di gli mi mia mio nel nella puoi questo sono sul uno voglio
ao dos eu meu minha na nas nos pode preciso qual quero uma
een het hoe ik kun met mijn naar niet op voor wat zijn
att av det ett hur hvad hva hvordan jag jeg och og som til vad
czy dla jak jaka jaki jest nie od po prosim pro se
apa bagaimana dan dari dengan ini ke saya tolong untuk yang
bana bir bu icin ile nedir ve
ang mga ng sa kwa katika ya mika minulle
"""
_SHARED_FUNCTION_WORDS = "a also am an as by d do her i im in is m me no on s so t to was we will"
_FOREIGN_WORDS = frozenset(_FOREIGN_FUNCTION_WORDS.split())
_SHARED_WORDS = frozenset(_SHARED_FUNCTION_WORDS.split())
_LITERAL = re.compile(
    r"""`[^`]*`| '[^']*'| "[^"]*"|(?<![!-~])[!-~]*?(?:[_/\\@=]|\w\.[A-Za-z])[!-~]*""", re.ASCII
)
"""Code spans, quotations, and ASCII tokens such as URLs, paths, file names and identifiers."""

_MAX_EXAMINED_CHARACTERS = 400
_MAX_ENTRY_CHARACTERS = 300
_MIN_CONTENT_WORD_CHARACTERS = 4
_MAX_LATIN_CHARACTER = "\u024f"
_MAX_CACHED_WORDS = 16_384
_CONTENT_WORD_EVIDENCE = 0.5
"""The evidence of a word that is not a function word, relative to one that is."""


class LanguageDetector:
    """Recognizes English content words by `vocabulary`, which is that of an English model."""

    def __init__(self, vocabulary: TokenEmbeddings) -> None:
        self._vocabulary = vocabulary
        self._get_evidence = lru_cache(_MAX_CACHED_WORDS)(self._compute_evidence)

    def is_english_query(self, text: str, is_foreign_word: Callable[[str], bool]) -> bool:
        """Return True if `text` is English, or has no evidence of any language.

        `is_foreign_word` decides on an ASCII word that is not in the vocabulary, which may also be
        a product, a typo or noise. It is called only if the result depends on it.
        """
        if len(text) > _MAX_EXAMINED_CHARACTERS:  # a task precedes or follows its context
            text = (
                f"{text[: _MAX_EXAMINED_CHARACTERS // 2]} {text[-_MAX_EXAMINED_CHARACTERS // 2 :]}"
            )
        words = _extract_natural_words(text)
        evidence = [*map(self._get_evidence, words)]
        total = sum(filter(None, evidence))
        if total < 0 or total >= _CONTENT_WORD_EVIDENCE * evidence.count(None):
            return total >= 0
        unknown_words = (word for word, value in zip(words, evidence, strict=True) if value is None)
        return total >= _CONTENT_WORD_EVIDENCE * sum(map(is_foreign_word, unknown_words))

    def is_english_entry(self, description: str) -> bool:
        """Return True if `description` is English. Unknown words are usually product names."""
        text = description[:_MAX_ENTRY_CHARACTERS]
        if text.isascii() and _FOREIGN_WORDS.isdisjoint(text.split()):
            return True
        return self.is_english_query(text, lambda _: False)

    def _compute_evidence(self, word: str) -> float | None:
        """Return the evidence that `word` is English, from -1 to 1, or None if it is unknown.

        A run of a script without spaces has the evidence of several words.
        """
        if not word.isascii():
            if min(word) <= _MAX_LATIN_CHARACTER and word[0].isupper():
                return -_CONTENT_WORD_EVIDENCE / 2  # probably a name, such as Zürich
            return -max(len(get_word_terms(word)) * _CONTENT_WORD_EVIDENCE / 2, 1)
        if word in _FOREIGN_WORDS:
            return -1
        lowercase_word = word.lower()
        is_name_or_code = not word.isalpha() or word[1:] != lowercase_word[1:]
        if is_name_or_code or lowercase_word in _SHARED_WORDS or lowercase_word in _FOREIGN_WORDS:
            return 0
        if not get_content_words(word):
            return 1
        if len(word) < _MIN_CONTENT_WORD_CHARACTERS:
            return 0
        if not self._vocabulary.has_word(word):
            return None
        return _CONTENT_WORD_EVIDENCE if word.islower() else _CONTENT_WORD_EVIDENCE / 2


def drop_foreign_function_words(words: Sequence[str]) -> list[str]:
    """Remove words such as `de` and `und`, which are rare in a catalog and so have a high IDF."""
    return [word for word in words if word.lower() not in _FOREIGN_WORDS]


def _extract_natural_words(text: str) -> list[str]:
    """Return the words of `text` outside literals. The first is lowercase if it is capitalized."""
    words = tokenize_words(_LITERAL.sub(" ", text))
    if words and words[0].istitle():
        words[0] = words[0].lower()
    return words
