"""Tool analysis. A tool is indexed like an entry of its own, in the context of its real entry."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np

from ardor.catalog.serialization import Json, get_object, get_string, to_object
from ardor.catalog.tools import Tool
from ardor.search.arrays import normalize_vectors, quantize_to_int8
from ardor.search.documents import (
    DocumentAnalysis,
    IndexDocument,
    analyze_document,
    is_stuffed_part,
)
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.parameters import RANKING
from ardor.search.passages import get_field_strings
from ardor.search.text import get_content_words, get_terms

_MAX_INDEXED_ARGUMENTS = 16
_MAX_CONTEXT_CHARACTERS = 300


class IndexedTool(NamedTuple):
    """The value that a backend stores for a tool, as JSON in `IndexRecord.entry_json`."""

    entry_key: int
    tool: Tool


decode_indexed_tool = msgspec.json.Decoder(IndexedTool).decode


def analyze_tools(document: IndexDocument, model: EmbeddingModel) -> Iterator[DocumentAnalysis]:
    """Compute the values that a backend stores for each tool of `document`."""
    entry, tool_count = document.entry, len(document.tools)
    if not tool_count:
        return
    identity: Json = {
        name: entry[name] for name in ("identifier", "version", "ardor") if name in entry
    }
    entry_name = " ".join(get_field_strings(entry, "displayName"))[:_MAX_CONTEXT_CHARACTERS]
    entry_terms = get_terms(get_content_words(entry_name))
    for (key, tool), part, vectors, multilingual_vectors in zip(
        document.tools.items(),
        document.parts[-tool_count:],
        _add_entry_context(document.vectors, tool_count),
        _add_entry_context(document.multilingual_vectors, tool_count),
        strict=True,
    ):
        description = " ".join((part.description, *part.examples))
        tool_entry = {**identity, "displayName": part.name, "description": description}
        tool_document = IndexDocument(
            key, tool_entry, None, (), vectors, multilingual_vectors=multilingual_vectors
        )
        analysis = analyze_document(tool_document, model)
        weights = analysis.term_weights
        discount = RANKING.stuffed_tool_discount if is_stuffed_part(part) else 1
        for terms, min_weight in (
            (entry_terms, RANKING.tool_entry_term_weight),
            (_extract_argument_terms(tool), RANKING.tool_argument_term_weight),
        ):
            for term in terms:
                weights[term] = max(weights.get(term, 0), min_weight * analysis.stuffing_discount)
        entry_json = bytes(memoryview(msgspec.json.encode(IndexedTool(document.key, tool))))
        yield analysis._replace(
            record=msgspec.structs.replace(analysis.record, name=tool.name, entry_json=entry_json),
            similarity_discount=analysis.similarity_discount * discount,
        )


def _add_entry_context(embeddings: Sequence[bytes], tool_count: int) -> list[list[bytes]]:
    """Return the passage embeddings of each tool: its own, moved toward the entry's main one."""
    if not embeddings:
        return [[]] * tool_count
    passage_embeddings = b"".join((embeddings[0], *embeddings[-tool_count:]))
    matrix = np.frombuffer(passage_embeddings, np.int8).reshape(1 + tool_count, -1)
    vectors = normalize_vectors(matrix)
    blended = vectors[1:] + RANKING.tool_entry_weight * vectors[0]
    return [[embedding.tobytes()] for embedding in quantize_to_int8(blended)]


def _extract_argument_terms(tool: Tool) -> list[str]:
    """Return the terms in the names and descriptions of the first arguments of `tool`."""
    arguments = islice(get_object(tool.input_schema, "properties").items(), _MAX_INDEXED_ARGUMENTS)
    texts = (
        f"{name} {get_string(to_object(schema), 'description')}"[:_MAX_CONTEXT_CHARACTERS]
        for name, schema in arguments
    )
    return get_terms(get_content_words(" ".join(texts)))
