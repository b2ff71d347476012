"""Times `ardor import` of a CSV inventory and of stdio servers, each into a new registry.

python -m benchmarks.imports [--rows N] [--servers N] [--keyword-only]

Each import runs twice: the second run finds nothing to change. The rows name hosts that offline
mode skips. The servers are real processes that use the MCP SDK.
"""

import argparse
import csv
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ardor.cli.terminal import print_table
from benchmarks.servers import find_free_port, start_server

ARDOR = [sys.executable, "-m", "ardor"]
SERVER_SCRIPT = """
import sys
from mcp.server import MCPServer

server = MCPServer(sys.argv[1])
for verb in ("find", "create", "update", "close", "export"):
    def handle_call(record_id: str, comment: str = "") -> str:
        return record_id
    server.add_tool(handle_call, f"{verb}_record", description=f"{verb} a {sys.argv[1]} record")
server.run()
"""


def write_inventory(directory: Path, row_count: int) -> Path:
    path = directory / "inventory.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["name", "description", "url", "type", "owner", "region"])
        for index in range(row_count):
            description = f"Looks up, creates and closes the records of system {index}."
            url = f"https://system-{index}.acme.example/mcp"
            writer.writerow([f"System {index}", description, url, "mcp", f"team{index % 50}", "eu"])
    return path


def write_client_config(directory: Path, server_count: int) -> Path:
    script, path = directory / "server.py", directory / ".mcp.json"
    script.write_text(SERVER_SCRIPT)
    names = (f"system-{index}" for index in range(server_count))
    servers = {name: {"command": sys.executable, "args": [str(script), name]} for name in names}
    path.write_text(json.dumps({"mcpServers": servers}))
    return path


def time_imports(path: Path, *, keyword_only: bool) -> list[tuple[object, ...]]:
    """Import `path` twice into a new registry. Return a table row for each run."""
    port, token, rows = find_free_port(), secrets.token_urlsafe(), []
    env = os.environ | {
        "ARDOR_OFFLINE": "1",
        "ARDOR_ADMIN_TOKEN": token,
        "ARDOR_TOKEN": token,
        "ARDOR_REGISTRY": f"http://127.0.0.1:{port}",
        "ARDOR_GOVERNANCE__REVIEW_SUBMISSIONS": "false",
        "ARDOR_SEARCH__KEYWORD_ONLY": str(keyword_only),
    }
    serve = [*ARDOR, "serve", "--data", path.with_name(f"data-{port}"), "--port", port]
    command = [*ARDOR, "import", str(path), "--publisher", "acme.example", "--yes", "--json"]
    with start_server(serve, port, "/readyz", env, path.with_name("log"), pinned=False) as server:
        for run in ("first", "second"):
            started = time.perf_counter()
            result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
            seconds = time.perf_counter() - started
            if result.returncode:
                raise SystemExit(result.stderr)
            entries = json.loads(result.stdout)["entries"]
            rows.append(
                (
                    path.name,
                    run,
                    f"{seconds:.1f}",
                    sum(entry["change"] in ("added", "updated") for entry in entries),
                    sum(entry["tools"] for entry in entries),
                    server.send_request("GET", "/agents")["total"],
                )
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--servers", type=int, default=50)
    parser.add_argument("--keyword-only", action="store_true", help="do not encode the entries")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = (
            write_inventory(Path(directory), options.rows),
            write_client_config(Path(directory), options.servers),
        )
        rows = [
            row for path in paths for row in time_imports(path, keyword_only=options.keyword_only)
        ]
    print_table(("Input", "Run", "Seconds", "Changed", "Tools", "Served"), rows)


if __name__ == "__main__":
    main()
