"""Splitting a query into intents: the separate tasks that it asks for."""

import math
import re
from itertools import batched, islice

from ardor.search.text import get_content_words

_MAX_INTENTS = 6
_SHORT_SENTENCE_WORDS = 7
"""In a sentence with at most this many content words, any conjunction can separate intents."""
_KEYWORD_SENTENCE_WORDS = 3
"""In a sentence with at most this many content words, one word can be an intent."""
_LONG_CLAUSE_CHARACTERS = 600
_CLAUSE_ENDING_CHARACTERS = 60
"""This many characters at the end of a long final clause are a separate intent."""

_REQUEST_OPENING_WORDS = """
add also analyse analyze book build buy calculate can cancel check compare compute convert could
create delete deploy determine download draft draw email estimate explain export fetch finally find
generate get give help how i is let list look make notify open order play please post provide query
read recommend remind retrieve run save scan schedule search send set show store suggest summarise
summarize take tell then track translate update upload what when where which who write
"""
_OPENING_WORD = rf"(?:{'|'.join(_REQUEST_OPENING_WORDS.split())})\b"
_CONJUNCTION = r" (?:and|plus|as well as|& |(?=then |also ))"
_NON_VERB = r"about|all|and|are|as|at|but|by|for|from|has|have|if|in|into|of|on|or|that|to|with"
_COMMAND = rf"(?!(?:{_NON_VERB}|\w+ing) )[a-z]+ (?:an?|the|my|our|this|these|me|it|them|some)\b"
"""Any verb, recognized by the object that follows it, as in "reserve a table"."""

_SENTENCE_END = re.compile(r"(?<=[.?!;])\s+(?:(?:Next|First|Second|Third|Last),)?|[\n。；？！]+")
_ANY_CONJUNCTION = re.compile(rf"{_CONJUNCTION}\b", re.IGNORECASE)
_CLAUSE_CONJUNCTION = re.compile(rf"{_CONJUNCTION} ?(?={_OPENING_WORD}|{_COMMAND})", re.IGNORECASE)
_COMMA_BEFORE_COMMAND = re.compile(rf", (?={_COMMAND})", re.IGNORECASE)
_REQUEST_START = re.compile(rf"{_OPENING_WORD}|{_COMMAND}", re.IGNORECASE)

_FILE_PATH = re.compile(r"(?<![^\s'\"`(])(?:~/|\.\.?/|[A-Za-z]:\\|/(?=\S{1,200}\.[a-z]\w{0,4}\b))")
_FILE_VERB = re.compile(
    r"\b(?:(save|write|store|export|output|generate|create|draft|make)d?"
    r"|read|open|load|convert)\b",
    re.IGNORECASE,
)
_MAX_VERB_DISTANCE_CHARACTERS = 200
_MAX_EXAMINED_PATHS = 8
_WRITE_FILE_INTENT = "write file"


def split_intents(text: str) -> list[str]:
    """Return from 1 to `_MAX_INTENTS` intents of `text`.

    A task that names an output path also needs a file to be written, although it seldom says so.
    """
    if _has_output_path(text):
        return [*_split_stated_intents(text, _MAX_INTENTS - 1), _WRITE_FILE_INTENT]
    return _split_stated_intents(text, _MAX_INTENTS)


def _has_output_path(text: str) -> bool:
    """Return True if the last file verb before a path, in its sentence, is one of writing."""
    if "/" not in text and "\\" not in text:
        return False
    for path in islice(_FILE_PATH.finditer(text), _MAX_EXAMINED_PATHS):
        prefix = text[max(path.start() - _MAX_VERB_DISTANCE_CHARACTERS, 0) : path.start()]
        verbs = _FILE_VERB.findall(_SENTENCE_END.split(prefix)[-1])
        if verbs and verbs[-1]:
            return True
    return False


def _split_stated_intents(text: str, max_count: int) -> list[str]:
    sentences = _SENTENCE_END.split(text)
    clauses = [clause for sentence in sentences for clause in _split_clauses(sentence)]
    if clauses and len(last_clause := clauses[-1]) > _LONG_CLAUSE_CHARACTERS:
        index = last_clause.find(" ", -_CLAUSE_ENDING_CHARACTERS)
        if index > 0:
            clauses[-1:] = last_clause[:index], last_clause[index:]
    if len(clauses) <= 2 * max_count:
        return _group_clauses(clauses, max_count) or [text]
    # In a very long query the task is usually first or last, so those clauses are not grouped.
    return [clauses[0], *_group_clauses(clauses[1:-1], max_count - 2), clauses[-1]]


def _group_clauses(clauses: list[str], max_groups: int) -> list[str]:
    group_size = math.ceil(len(clauses) / max_groups) or 1
    return [" ".join(group) for group in batched(clauses, group_size, strict=False)]


def _split_clauses(sentence: str) -> list[str]:
    # Other commas list the details of one task, or end a condition: "If it rains, book a taxi".
    if sentence.count(", ") == 1 and _REQUEST_START.match(sentence):
        sentence = _COMMA_BEFORE_COMMAND.sub(" and ", sentence)
    word_count = len(get_content_words(sentence))
    separator = _ANY_CONJUNCTION if word_count <= _SHORT_SENTENCE_WORDS else _CLAUSE_CONJUNCTION
    fragments = separator.split(sentence)
    if len(fragments) == 1:
        return fragments if word_count else []
    min_clause_words = 1 if word_count <= _KEYWORD_SENTENCE_WORDS else 2
    clauses: list[str] = []
    last_clause_words = 0
    for fragment in (fragment.strip().rstrip(",，") for fragment in fragments):
        fragment_words = len(get_content_words(fragment))
        if clauses and min(fragment_words, last_clause_words) < min_clause_words:
            clauses[-1] += f" and {fragment}"
            last_clause_words += fragment_words
        else:
            clauses.append(fragment)
            last_clause_words = fragment_words
    return clauses
