"""Times the MCP registry API of `ardor serve`.

python -m benchmarks.mcp_registry [--servers N]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.api import post_as_admin
from tests.support.commands import ServerProcess, run_server
from tests.support.registry import write_catalog
from tests.support.web import create_entry

REPEAT_COUNT = 50


def create_server_entry(number: int) -> dict[str, object]:
    name = f"tool-{number}"
    card = {
        "name": f"example.acme/{name}",
        "description": f"Looks up the records of system {number}.",
        "remotes": [{"type": "streamable-http", "url": f"https://acme.example/{name}/mcp"}],
    }
    return create_entry("acme.example", name, version="1.0.0", data=card)


def time_request(server: ServerProcess, suffix: str) -> float:
    """Return the milliseconds that an anonymous request for `/v0.1/servers` + `suffix` takes."""
    start = time.perf_counter()
    server.http.get(f"/v0.1/servers{suffix}").raise_for_status()
    return (time.perf_counter() - start) * 1000


def time_full_listing(server: ServerProcess, expected_count: int) -> float:
    start, count, cursor = time.perf_counter(), 0, ""
    while cursor is not None:
        page = server.http.get("/v0.1/servers", params={"limit": 100, "cursor": cursor}).json()
        count, cursor = count + len(page["servers"]), page["metadata"].get("nextCursor")
    if count != expected_count:
        raise SystemExit(f"the listing has {count} servers, expected {expected_count}")
    return (time.perf_counter() - start) * 1000


def measure_latencies(server: ServerProcess, server_count: int) -> dict[str, float]:
    latencies = {"first request": time_request(server, "?limit=1")}
    for name, suffix in {
        "page of 50": "?limit=50&version=latest",
        "search with no match": "?search=absent",
        "one server": "/example.acme%2Ftool-0/versions/latest",
    }.items():
        latencies[name] = statistics.median(
            time_request(server, suffix) for _ in range(REPEAT_COUNT)
        )
    latencies["all pages"] = time_full_listing(server, server_count)
    identifier = create_server_entry(0)["identifier"]
    post_as_admin(server, "/admin/revocations", kind="identifier", value=identifier, reason="test")
    return latencies | {"after a revocation": time_request(server, "?limit=50")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=10_000)
    server_count = parser.parse_args().servers
    with tempfile.TemporaryDirectory() as directory:
        entries = map(create_server_entry, range(server_count))
        location = json.dumps(str(write_catalog(Path(directory, "catalog.json"), *entries)))
        config = (
            f"sources = [{{location = {location}, publish = true}}]\nsearch.keyword_only = true"
        )
        with run_server(Path(directory), config=config) as server:
            for name, milliseconds in measure_latencies(server, server_count).items():
                print(f"{name:<22}{milliseconds:8.1f} ms")


if __name__ == "__main__":
    main()
