"""A minimal ARD registry that conforms to the specification, except for one chosen violation."""

import json
from collections import Counter

import jsonpath

from ardor.catalog import media
from tests.support.web import SimulatedPage, create_entry

PEER = "https://peer.example"


class MockRegistry:
    """Every entry matches every text, in a fixed order."""

    def __init__(self, web, violation=None, entries=None, token=None):
        self.violation, self.token = violation, token
        self.entries = (
            entries
            if entries is not None
            else [
                create_entry(
                    "acme.example",
                    f"t{index}",
                    type=(media.MCP, media.A2A)[index % 2],
                    tags=["a", f"t{index}"],
                )
                for index in range(120)
            ]
        )
        self.site = web.add_http_site()
        self.url = self.site.origin
        self.site.put_page("/search", self.handle_search, etag=False)
        self.site.put_page("/explore", self.handle_explore, etag=False)
        self.site.put_page("/agents", self.handle_list, etag=False)

    def handle_search(self, request):
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return SimulatedPage({"errorCode": "UNAUTHENTICATED", "message": "no"}, 401)
        try:
            return self._run_search(json.loads(request.body))
        except (ValueError, KeyError, TypeError) as error:
            if self.violation == "other error body":
                return SimulatedPage({"detail": str(error)}, 400)
            is_malformed_key = isinstance(error.__cause__, jsonpath.JSONPathError)
            is_server_error = self.violation == "errors are 500" or (
                is_malformed_key and self.violation == "malformed keys are 500"
            )
            status = 500 if is_server_error else 400
            return SimulatedPage({"errorCode": "INVALID_ARGUMENT", "message": repr(error)}, status)

    def handle_explore(self, request):
        if self.violation == "explore is 404":
            return SimulatedPage({}, 404)
        entries = (
            self.entries if self.violation == "facets count versions" else self._select_entries({})
        )
        counts = Counter(entry["type"] for entry in entries)
        buckets = [{"value": value, "count": count} for value, count in counts.items()]
        [facet] = json.loads(request.body)["resultType"]["facets"]
        return {"resultType": "facets", "facets": {facet["field"]: {"buckets": buckets}}}

    def handle_list(self, request):
        size, token = int(request.query["pageSize"]), request.query.get("pageToken")
        start = 0 if self.violation == "list ignores tokens" else int(token or 0)
        next_page = {"pageToken": str(start + size)} if start + size < len(self.entries) else {}
        return {"items": self.entries[start : start + size], **next_page}

    def _run_search(self, body):
        query, mode = body["query"], body.get("federation", "auto")
        modes = ["none"] if self.violation == "only local" else ["auto", "referrals", "none"]
        if not query["text"] or mode not in modes:
            raise ValueError("text or federation")
        matches = self._select_entries(query.get("filter", {}))
        results = [self._build_result(entry, rank) for rank, entry in enumerate(matches)]
        if mode == "auto" or (mode == "referrals" and self.violation == "merges for referrals"):
            results.append({**create_entry("peer.example", "far"), "score": 0, "source": PEER})
            results = results[-1:] + results[:-1] if mode == "referrals" else results
        response = self._paginate_results(results, body)
        if mode == "referrals" or self.violation == "always refers":
            media_type = media.MCP if self.violation == "odd referral" else media.REGISTRY
            response["referrals"] = [
                create_entry("peer.example", "registry", type=media_type, url=PEER)
            ]
        return response | ({"total": len(results)} if self.violation == "extra member" else {})

    def _select_entries(self, filter):
        """Return the matching entries. The versions of an identifier are listed oldest first."""
        matches = [entry for entry in self.entries if self._is_filter_match(entry, filter)]
        if "version" in filter or self.violation == "all versions":
            return matches
        matches = matches[::-1] if self.violation == "oldest version" else matches
        return list({entry["identifier"]: entry for entry in matches}.values())

    def _paginate_results(self, results, body):
        size = int(body.get("pageSize", 20 if self.violation == "large default" else 10))
        size = size if self.violation == "no largest size" else min(size, 100)
        token = body.get("pageToken", "0")
        start = 0 if self.violation == "any token will do" and not token.isdigit() else int(token)
        step = size + {"pages overlap": -1, "pages skip": 1}.get(self.violation, 0)
        has_more = start + size < len(results) and self.violation != "no tokens"
        return {"results": results[start : start + size]} | (
            {"pageToken": str(start + step)} if has_more else {}
        )

    def _build_result(self, entry, rank):
        score = {"fractional score": 0.5, "rising scores": rank // 2}.get(
            self.violation, 90 - rank // 2
        )
        if self.violation == "only identifiers":
            entry = {"identifier": entry["identifier"]}
        omitted = {"no version": "version", "no updatedAt": "updatedAt", "no artifact": "data"}
        entry = {name: entry[name] for name in entry.keys() - {omitted.get(self.violation)}}
        return {**entry, "score": score} | (
            {} if self.violation == "no source" else {"source": self.url}
        )

    def _is_filter_match(self, entry, filter):
        outcomes = [
            self._is_condition_match(entry, key, expected) for key, expected in filter.items()
        ]
        return any(outcomes) if outcomes and self.violation == "keys are ORed" else all(outcomes)

    def _is_condition_match(self, entry, key, expected):
        if not isinstance(expected, list):
            expected = list(expected) if self.violation == "scalars are split" else [expected]
        if key.startswith("$"):
            return any(node in expected for node in self._find_nodes(entry, key))
        field_values = {"publisher": [entry["identifier"].split(":")[2]], "type": [entry["type"]]}
        field_values["tags"] = entry.get("tags", [])[
            : 1 if self.violation == "first element only" else None
        ]
        field_values["version"] = (
            [] if self.violation == "no version key" else [entry.get("version")]
        )
        if key not in field_values:
            return self.violation == "unknown keys are ignored"
        combine = all if self.violation == "values are ANDed" else any
        return combine(value in field_values[key] for value in expected)

    def _find_nodes(self, entry, key):
        if self.violation == "no path keys" or (".." in key and self.violation == "no descendants"):
            return []
        try:
            nodes = jsonpath.findall(key if key != "$" else "$.", entry, strict=True)
        except jsonpath.JSONPathError as error:
            if self.violation == "malformed keys match nothing":
                return []
            raise ValueError(key) from error
        is_flattened = self.violation == "arrays are flattened" and key == "$.tags"
        return nodes[0] if is_flattened else nodes
