"""Verifies a submission that needs no fetch, so that it can be stored without a crawl."""

from datetime import datetime

from ardor.config import Limits
from ardor.crawl.authority import AuthorityContext
from ardor.crawl.cache import DocumentCache
from ardor.crawl.local_artifacts import read_attachments
from ardor.crawl.log import CrawlLog
from ardor.crawl.manifests import FetchedManifest, read_valid_manifest
from ardor.crawl.origin import SourceOrigin
from ardor.crawl.parsers import InvalidDocumentError
from ardor.crawl.results import CrawlResult
from ardor.crawl.verification import collect_evidence_claims, verify_entries
from ardor.trust.verifier import Verifier


def verify_submission(
    location: str, content: bytes, verifier: Verifier, limits: Limits, now: datetime
) -> CrawlResult | None:
    """Return the result that a crawl of the submission `content` would yield. Does no I/O.

    Returns None if it takes a crawl: to fetch a key, an artifact or an attestation, or to report
    an invalid manifest.
    """
    try:
        manifest = read_valid_manifest(content, location, limits)
    except InvalidDocumentError:
        return None
    context = AuthorityContext(operator=True)
    fetched = FetchedManifest(manifest, location, context, len(content), content=content)
    cache, log = DocumentCache({}, None, 0), CrawlLog()
    read_attachments(fetched, cache)
    if collect_evidence_claims([fetched], verifier, SourceOrigin()):
        return None
    log.add_event(location, "fetched")
    log.add_findings(location, manifest.findings)
    entries = verify_entries([fetched], {context.is_same_origin: {}}, verifier, now)
    return CrawlResult(entries, True, True, *cache.export_state(), log.events, log.findings)
