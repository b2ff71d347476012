"""The demo, run with the same command as `make demo`."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

FLIGHTS = "urn:air:skyways.example:agent:flight-booker"
EXPENSES = "urn:air:acme.example:mcp:expenses"
VERIFIED = "gate passed: authority origin, signature valid, digest matches"
EXPECTED_STEPS = [
    f"found file_expense of {EXPENSES} call_tool report 1 filed: 32.00 for a taxi",
    f"found list_expenses of {EXPENSES} call_tool 32.00 for a taxi",
    "read_skill List each decision",
    f"the tool 'delete_all_reports' of {EXPENSES} is refused. pin",
    f"the tool 'list_expenses' of {EXPENSES} is refused. revocation",
    "ask Send 'book a flight to Tokyo' to Travel Registry",
    f"found {FLIGHTS}",
    f"ask Use {FLIGHTS}",
    VERIFIED,
    "A2A booking SKY-0001",
    f"found {EXPENSES}",
    VERIFIED,
    "MCP report 2 filed: 1240.00 for flight SKY-0001",
    f"gate {FLIGHTS} is refused. revocation",
    f"searched 'file an expense report' succeeded {EXPENSES} file_expense",
    "token:assistant searched 'book a flight to Tokyo'",
    f"chosen {FLIGHTS} succeeded {FLIGHTS}",
    f"chosen {EXPENSES} succeeded {EXPENSES}",
    f"refused {FLIGHTS}",
    f"admin revoked {FLIGHTS}",
    "is intact",
    "Bookings that Skyways got: 1. Reports that Acme got: 2.",
]


def test_demo_prints_its_steps_in_order_and_cleans_up(tmp_path):
    variables = {"TMPDIR": str(tmp_path), "ARDOR_CONFIG": str(tmp_path / "not-for-the-demo.toml")}
    result = subprocess.run(
        [sys.executable, "-m", "examples.demo"],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    remaining_output = " ".join(result.stdout.split())
    for step in EXPECTED_STEPS:
        assert step in remaining_output, result.stdout
        remaining_output = remaining_output.partition(step)[2]
    assert not list(tmp_path.glob("ardor-demo-*"))
    ports = re.findall(r"registry is at http://localhost:(\d+)", result.stdout)
    assert len(ports) == 2
    for port in ports:
        socket.create_server(("127.0.0.1", int(port))).close()  # Fails if a registry still listens.
