import time

import msgspec
import pytest
from msgspec.structs import replace

from ardor.catalog.identifier import parse_identifier
from ardor.config import Limits
from ardor.crawl.crawler import Crawler
from ardor.crawl.results import CacheMetadata, CrawledEntry
from ardor.crawl.source import Source, parse_source_location
from ardor.net.fetcher import Fetcher
from ardor.settings import CrawlSettings
from ardor.trust.verifier import Verifier


class TrackedSource:
    """A source, with the state that a registry would store for it between crawls."""

    def __init__(self, crawler, source):
        self.crawler, self.source = crawler, source
        self.cache_metadata, self.blobs, self.entries = {}, {}, {}
        self.results = []

    async def iter_results(self):
        self.results = []
        async for result in self.crawler.crawl_source(
            self.source, self.cache_metadata, self._load_blob
        ):
            assert not any("internal error" in get_event.detail for get_event in result.events)
            self.results.append(result)
            self.cache_metadata = _round_trip_value(result.cache_metadata, dict[str, CacheMetadata])
            blobs = self.blobs | result.blobs
            self.blobs = {
                metadata.digest: blobs[metadata.digest] for metadata in self.cache_metadata.values()
            }
            if result.entries is not None:
                entries = _round_trip_value(result.entries, list[CrawledEntry])
                assert entries == result.entries
                assert len({(entry.key, entry.version) for entry in entries}) == len(entries)
                self.entries = {parse_identifier(entry.key).name: entry for entry in entries}
            yield result

    async def run_crawl(self):
        """Crawl once, and return the entries that a registry would then store, by name."""
        final_flags = [result.is_final async for result in self.iter_results()]
        assert final_flags in ([True], [False, True])
        return self.entries

    async def crawl_authorities(self):
        return {name: entry.authority for name, entry in (await self.run_crawl()).items()}

    @property
    def last_result(self):
        return self.results[-1]

    def get_event(self, url):
        return next(
            f"{event.outcome}: {event.detail}"
            for event in self.last_result.events
            if event.url == url
        )

    def age_cache(self, days):
        fetched_at = time.time() - days * 86_400
        self.cache_metadata = {
            key: replace(metadata, fetched_at=fetched_at)
            for key, metadata in self.cache_metadata.items()
        }

    async def _load_blob(self, digest):
        return self.blobs.get(digest)


def _round_trip_value(value, value_type):
    return msgspec.json.decode(msgspec.json.encode(value), type=value_type)


@pytest.fixture
async def track_source(web):
    """A factory of `TrackedSource`. Extra keyword arguments are `[crawl]` settings."""
    fetchers = []

    def create_source(location, *, source=None, fetch=None, limits=None, **settings):
        fetchers.append(Fetcher(web.settings.model_copy(update=fetch)))
        crawler = Crawler(
            fetchers[-1], Verifier(), CrawlSettings(**settings), Limits(**limits or {})
        )
        if not isinstance(location, Source):
            location = Source(*parse_source_location(str(location)), **source or {})
        return TrackedSource(crawler, location)

    yield create_source
    for fetcher in fetchers:
        await fetcher.aclose()
