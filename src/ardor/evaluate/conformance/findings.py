"""The violations that the conformance checks report."""

from collections.abc import AsyncIterator

from ardor.catalog import media
from ardor.catalog.findings import Finding, FindingType, Severity

type FindingStream = AsyncIterator[Finding]

_ERROR, _WARNING, _ADVICE = Severity.ERROR, Severity.WARNING, Severity.ADVICE

NO_SEARCH = FindingType(
    "registry-no-search", _ERROR, 'Respond to POST /search with {"results": [...]}.'
)
NEEDS_TOKEN = FindingType(
    "registry-needs-token", _ERROR, "Set ARDOR_TOKEN to a token that may search."
)
RESPONSE_SHAPE = FindingType(
    "registry-reply-shape", _WARNING, "Respond with `results`, `referrals` and `pageToken` only."
)
RESULT_SHAPE = FindingType(
    "registry-result-shape",
    _WARNING,
    "Give each result an `identifier`, a `type`, one of `url` and `data`, a `source`, "
    "and an integer `score` from 0 to 100.",
)
RESULT_ORDER = FindingType("registry-result-order", _WARNING, "Put higher scores first.")
PAGE_SIZE = FindingType(
    "registry-page-size", _WARNING, "Return at most `pageSize` results: 10 by default, 100 at most."
)
PAGING = FindingType("registry-paging", _WARNING, "Make pages consecutive slices of one order.")
FILTER_ADMITS = FindingType(
    "registry-filter-admits", _WARNING, "Return only entries that match every filter key."
)
FILTER_DROPS = FindingType(
    "registry-filter-drops",
    _WARNING,
    "Match any one value of a key, any element of an array, and a scalar as a list of one.",
)
PATH_KEY = FindingType(
    "registry-path-key",
    _WARNING,
    "Evaluate a filter key that starts with `$` as a JSONPath query. Reject one that is "
    "malformed or unsupported with status 400.",
)
VERSION_SELECTION = FindingType(
    "registry-version-selection",
    _WARNING,
    "Return only the latest version of each identifier, unless the filter has a `version` key.",
)
VERSION_MEMBERS = FindingType(
    "registry-version-members",
    _WARNING,
    "Give each result the `version` and `updatedAt` of its entry.",
)
EXPLORE = FindingType(
    "registry-explore",
    _WARNING,
    "Respond to POST /explore with facets over the matched set, or with status 501.",
)
ERROR_STATUS = FindingType(
    "registry-error-status", _WARNING, "Reject an invalid request with status 400."
)
ERROR_BODY = FindingType(
    "registry-error-body",
    _WARNING,
    'Respond with {"errorCode": "INVALID_ARGUMENT", "message": "..."}.',
)
FEDERATION = FindingType(
    "registry-federation",
    _WARNING,
    "Accept auto, referrals and none. Merge only for auto, and return no referrals for none.",
)
REFERRAL_SHAPE = FindingType(
    "registry-referral-shape", _WARNING, f"Make a referral an entry of type {media.REGISTRY}."
)
UNTESTED = FindingType(
    "registry-untested", _ADVICE, "Check again when the registry holds more entries."
)
