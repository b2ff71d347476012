"""In-process search of a catalog, with the same model and index as a registry."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, count
from pathlib import Path
from tempfile import TemporaryDirectory

from pyroaring import BitMap

from ardor.catalog.artifacts import summarize_artifact
from ardor.catalog.entry import ArtifactPart, get_lifecycle
from ardor.catalog.filters import FilterCondition, parse_conditions
from ardor.catalog.serialization import Json
from ardor.errors import ArdorError
from ardor.evaluate.datasets import EvaluationQuery, LocalCatalog
from ardor.evaluate.metrics import RESULT_DEPTH, QueryResult, run_queries
from ardor.search.backends import IndexDocument, create_backend
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.routing import needs_multilingual_model
from ardor.search.selection import select_searchable_keys
from ardor.settings import SearchSettings

log = logging.getLogger("ardor")

_ENCODING_BATCH_SIZE = 64
_MAX_RETRIEVABLE_RANK = 3


class LocalSearch:
    """Ranks entries as a registry with only this catalog and no policy would."""

    def __init__(
        self,
        catalog: LocalCatalog,
        model: EmbeddingModel,
        settings: SearchSettings,
        query_texts: Iterable[str] = (),
    ) -> None:
        """Load the multilingual model only if `query_texts` or the entries need it."""
        self._entries = catalog.manifest.entries
        self._model, self._index = model, create_backend(model, settings)
        self._embeddings: defaultdict[EmbeddingModel, dict[str, bytes]] = defaultdict(dict)
        documents = [entry.document for entry in self._entries]
        summaries = [
            summarize_artifact(document, catalog.artifacts.get(document.get("url", "")))
            for document in documents
        ]
        self._parts = [summary.parts for summary in summaries]
        tool_keys = count()
        self._tools = [{next(tool_keys): tool for tool in summary.tools} for summary in summaries]
        passage_texts = [
            text
            for document, parts in zip(documents, self._parts, strict=True)
            for text in model.get_passage_texts(document, parts)
        ]
        if needs_multilingual_model(
            model, [*zip(documents, self._parts, strict=True)], query_texts
        ):
            with TemporaryDirectory(ignore_cleanup_errors=True) as fallback_directory:
                try:
                    model.fetch_multilingual(Path(fallback_directory), threading.Event())
                except ArdorError as error:  # a registry would also serve without it
                    log.warning("%s", error)
        for encoding_model in (model, model.multilingual):
            self._get_embeddings(encoding_model, passage_texts)
        self._index.update_entries(
            self._build_index_document(key, document, self._parts[key])
            for key, document in enumerate(documents)
        )
        lifecycles = list(enumerate(map(get_lifecycle, documents)))
        self._visible = BitMap(key for key, stage in lifecycles if stage != "retired")
        deprecated = BitMap(key for key, stage in lifecycles if stage == "deprecated")
        self._current = self._visible - deprecated

    def search_entries(self, query: EvaluationQuery) -> list[Json]:
        """Return the first `RESULT_DEPTH` entries for `query`, best first."""
        within = self._select_searchable(parse_conditions(query.filter or {}))
        hits = self._index.search_entries(query.text, within, 0, RESULT_DEPTH)
        return [self._entries[hit.key].document for hit in hits]

    def search_tools(self, query: EvaluationQuery) -> list[tuple[str, str]]:
        """Return the identifier and name of the first `RESULT_DEPTH` tools for `query`."""
        entry_keys = self._select_searchable(parse_conditions(query.filter or {}))
        within = self._index.select_tool_keys(entry_keys)
        hits = self._index.search_tools(query.text, within, 0, RESULT_DEPTH)
        tools = filter(None, (self._index.get_tool(hit.key) for hit in hits))
        return [(self._entries[entry_key].key, tool.name) for entry_key, tool in tools]

    def run_holdout_queries(self) -> Iterator[QueryResult]:
        """Run each representative query while its entry is indexed without that query."""
        for key in self._select_searchable([]):
            entry, parts = self._entries[key], self._parts[key]
            texts = [
                text for text in entry.document.get("representativeQueries", ()) if text.strip()
            ]
            for text in dict.fromkeys(texts):
                document = {**entry.document, "representativeQueries": _exclude_query(texts, text)}
                reduced_parts = [
                    part._replace(examples=tuple(_exclude_query(part.examples, text)))
                    for part in parts
                ]
                self._index.update_entries(
                    [self._build_index_document(key, document, reduced_parts)]
                )
                yield from run_queries(
                    self.search_entries, [EvaluationQuery(text, frozenset({entry.key}))]
                )
            if texts:
                self._index.update_entries([self._build_index_document(key, entry.document, parts)])

    def list_untested_entries(self) -> list[str]:
        """Return the identifiers of the searchable entries without representative queries."""
        entries = (self._entries[key] for key in self._select_searchable([]))
        return [entry.key for entry in entries if "representativeQueries" not in entry.document]

    def _select_searchable(self, conditions: list[FilterCondition]) -> BitMap:
        return select_searchable_keys(self._index, conditions, self._visible, self._current)

    def _build_index_document(
        self, key: int, document: Json, parts: Sequence[ArtifactPart]
    ) -> IndexDocument:
        texts = self._model.get_passage_texts(document, parts)
        embeddings = self._get_embeddings(self._model, texts)
        multilingual_embeddings = self._get_embeddings(self._model.multilingual, texts)
        served = {**document, "ardor": {"lifecycle": get_lifecycle(document)}}
        return IndexDocument(
            key,
            served,
            self._entries[key].host,
            parts,
            embeddings,
            self._tools[key],
            multilingual_embeddings,
        )

    def _get_embeddings(self, model: EmbeddingModel | None, texts: list[str]) -> list[bytes]:
        if model is None:
            return []
        embeddings = self._embeddings[model]
        new_texts = [text for text in dict.fromkeys(texts) if text not in embeddings]
        for batch in batched(new_texts, _ENCODING_BATCH_SIZE, strict=False):
            embeddings.update(zip(batch, model.encode_texts(list(batch)), strict=True))
        return [embeddings[text] for text in texts]


def find_unretrievable_entries(query_results: Sequence[QueryResult]) -> list[Json]:
    """Return the entries that rank in the top three for none of their held-out queries."""
    results_by_key: defaultdict[str, list[QueryResult]] = defaultdict(list)
    for result in query_results:
        for key in result.query.relevant:
            results_by_key[key].append(result)
    return [
        {
            "identifier": key,
            "beatenBy": sorted({top for result in results for top in result.returned_keys[:1]}),
        }
        for key, results in results_by_key.items()
        if not any(result.is_hit_at(_MAX_RETRIEVABLE_RANK) for result in results)
    ]


def _exclude_query(texts: Sequence[str], query: str) -> list[str]:
    """Also exclude variants in case or spacing, which would leak the held-out `query`."""
    return [text for text in texts if text.casefold().split() != query.casefold().split()]
