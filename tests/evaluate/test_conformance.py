from unittest.mock import AsyncMock

import pytest

from ardor.catalog.findings import FindingType
from ardor.errors import FetchError
from ardor.evaluate.conformance import check_registry, findings, probe
from tests.support.commands import find_free_port
from tests.support.mock_registry import MockRegistry
from tests.support.web import SimulatedPage, create_entry

FINDINGS_BY_VIOLATION = {
    "extra member": findings.RESPONSE_SHAPE,
    "fractional score": findings.RESULT_SHAPE,
    "no source": findings.RESULT_SHAPE,
    "rising scores": findings.RESULT_ORDER,
    "large default": findings.PAGE_SIZE,
    "no largest size": findings.PAGE_SIZE,
    "pages overlap": findings.PAGING,
    "pages skip": findings.PAGING,
    "no tokens": findings.PAGING,
    "list ignores tokens": findings.PAGING,
    "keys are ORed": findings.FILTER_ADMITS,
    "unknown keys are ignored": findings.FILTER_ADMITS,
    "values are ANDed": findings.FILTER_DROPS,
    "scalars are split": findings.FILTER_DROPS,
    "first element only": findings.FILTER_DROPS,
    "errors are 500": findings.ERROR_STATUS,
    "any token will do": findings.ERROR_STATUS,
    "other error body": findings.ERROR_BODY,
    "only local": findings.FEDERATION,
    "always refers": findings.FEDERATION,
    "merges for referrals": findings.FEDERATION,
    "odd referral": findings.REFERRAL_SHAPE,
    "no artifact": findings.RESULT_SHAPE,
    "no path keys": findings.PATH_KEY,
    "no descendants": findings.PATH_KEY,
    "malformed keys match nothing": findings.PATH_KEY,
    "malformed keys are 500": findings.ERROR_STATUS,
    "arrays are flattened": findings.PATH_KEY,
    "explore is 404": findings.EXPLORE,
}
FINDINGS_BY_VERSION_VIOLATION = {
    "all versions": findings.VERSION_SELECTION,
    "oldest version": findings.VERSION_SELECTION,
    "no version key": findings.VERSION_SELECTION,
    "no version": findings.VERSION_MEMBERS,
    "no updatedAt": findings.VERSION_MEMBERS,
    "facets count versions": findings.EXPLORE,
}
VERSIONED_ENTRIES = [
    create_entry("acme.example", name, version=version, updatedAt="2026-01-01T00:00:00Z")
    for name in ("ledger", "payroll", "pager")
    for version in ("1.9.0", "1.10.0")
]


def get_finding_codes(url, token=None):
    return {finding.code for finding in check_registry(url, token, None)}


def test_conforming_registry_has_no_findings_at_either_url_form(web):
    registry = MockRegistry(web)
    assert get_finding_codes(registry.url) == get_finding_codes(f"{registry.url}/search") == set()


@pytest.mark.parametrize("violation", FINDINGS_BY_VIOLATION)
def test_each_violation_produces_only_its_finding(web, violation):
    assert get_finding_codes(MockRegistry(web, violation).url) == {
        FINDINGS_BY_VIOLATION[violation].code
    }


@pytest.mark.parametrize("violation", [None, *FINDINGS_BY_VERSION_VIOLATION])
def test_each_version_violation_produces_only_its_finding(web, violation):
    expected = {FINDINGS_BY_VERSION_VIOLATION[violation].code} if violation else set()
    assert get_finding_codes(MockRegistry(web, violation, VERSIONED_ENTRIES).url) == expected


def test_results_with_only_identifiers_are_reported_and_not_filtered(web):
    codes = get_finding_codes(MockRegistry(web, "only identifiers").url)
    assert codes == {findings.RESULT_SHAPE.code, findings.UNTESTED.code}


def test_every_finding_type_is_covered():
    defined = {value for value in vars(findings).values() if isinstance(value, FindingType)}
    assert defined == {
        *FINDINGS_BY_VIOLATION.values(),
        *FINDINGS_BY_VERSION_VIOLATION.values(),
        findings.UNTESTED,
        findings.NO_SEARCH,
        findings.NEEDS_TOKEN,
    }


def test_token_is_required_and_sent(web):
    registry = MockRegistry(web, token="secret")
    assert get_finding_codes(registry.url) == {findings.NEEDS_TOKEN.code}
    assert get_finding_codes(registry.url, "secret") == set()


def test_empty_registry_is_reported_as_untested(web):
    assert get_finding_codes(MockRegistry(web, entries=[]).url) == {findings.UNTESTED.code}


def test_missing_list_route_and_rate_limit_produce_no_findings(web, monkeypatch):
    sleep = AsyncMock()
    monkeypatch.setattr(probe, "sleep", sleep)
    registry = MockRegistry(web)
    rate_limit_pages = [SimulatedPage({}, 429, headers={"Retry-After": "1"})]
    registry.site.put_page(
        "/search",
        lambda request: (
            rate_limit_pages.pop() if rate_limit_pages else registry.handle_search(request)
        ),
    )
    registry.site.remove_page("/agents")
    assert get_finding_codes(registry.url) == set()
    assert not rate_limit_pages
    sleep.assert_awaited_once_with(1)


@pytest.mark.parametrize("body", ["<html>", [], {"results": None}])
def test_non_registry_response_produces_no_search(web, body):
    site = web.add_http_site()
    site.put_page("/search", body)
    assert get_finding_codes(site.origin) == {findings.NO_SEARCH.code}


def test_malformed_results_produce_result_shape(web):
    site = web.add_http_site()
    results = [{"identifier": [], "score": {}}, {"identifier": "x", "type": "y", "tags": 1}]
    site.put_page("/search", {"results": results, "pageToken": {}, "referrals": 3})
    assert findings.RESULT_SHAPE.code in get_finding_codes(site.origin)


def test_unreachable_registry_raises_fetch_error():
    with pytest.raises(FetchError):
        get_finding_codes(f"http://127.0.0.1:{find_free_port()}")
