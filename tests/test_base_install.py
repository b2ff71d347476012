"""The base install, in the environment that `make base` creates on the newest Python."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from ardor.cli.main import COMMANDS
from tests.support.commands import ADMIN_TOKEN, run_server
from tests.support.gateway import run_catalog_registry
from tests.support.prerequisites import skip_outside_ci
from tests.support.scripted_server import ScriptedServer, define_tool

ROOT = Path(__file__).parents[1]
BASE_ENVIRONMENT = ROOT / ".venv-base"
MAX_ENVIRONMENT_BYTES = 125 * 1024 * 1024
"""The allocated size, in the unit of `du -m`."""
SERVER_ENTRY = {
    "identifier": "urn:air:acme.example:mcp:pager",
    "displayName": "Pager",
    "type": "application/mcp-server-card+json",
    "description": "Page the on-call engineer.",
    "data": {
        "name": "example.acme/pager",
        "description": "Page the on-call engineer.",
        "version": "1.0.0",
        "remotes": [{"type": "streamable-http", "url": "https://acme.example/mcp"}],
    },
}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    directory = tmp_path_factory.mktemp("registry")
    catalog = directory / "catalog.json"
    catalog.write_text(json.dumps({"specVersion": "1.0", "entries": [SERVER_ENTRY]}))
    with run_server(directory, catalog, "--keyword-only") as server:
        yield server


@pytest.fixture
def run_base(registry, tmp_path):
    """Runs a program of the base install in `tmp_path`, and checks its exit status."""
    if not (BASE_ENVIRONMENT / "installed").exists():
        skip_outside_ci("the base install is absent; run `make base`")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"ARDOR_REGISTRY": registry.url, "ARDOR_TOKEN": ADMIN_TOKEN}

    def run_program(program, *arguments, expected_status=0):
        run = subprocess.run(
            [BASE_ENVIRONMENT / "bin" / program, *arguments],
            env=variables,
            cwd=tmp_path,
            input="",
            capture_output=True,
            text=True,
        )
        assert run.returncode == expected_status, run.stdout + run.stderr
        return run

    return run_program


def test_environment_is_small_and_has_no_server_library(run_base):
    installed = json.loads(run_base("pip", "list", "--format=json").stdout)
    names = {package["name"].lower() for package in installed}
    assert "ardor" in names
    assert names.isdisjoint({"fastapi", "sqlalchemy", "onnx", "onnxruntime", "faiss-cpu", "numpy"})
    disk_bytes = sum(path.lstat().st_blocks * 512 for path in BASE_ENVIRONMENT.rglob("*"))
    assert disk_bytes < MAX_ENVIRONMENT_BYTES


def test_every_command_outside_operate_loads(run_base):
    names = [name for section in COMMANDS.keys() - {"Operate"} for name in COMMANDS[section]]
    script = "import sys; from ardor.cli.main import *; [*map(load_command, sys.argv[1:])]"
    assert run_base("python", "-c", script, *names).stderr == ""


def test_publisher_signs_validates_and_verifies(run_base, tmp_path):
    (tmp_path / "server.json").write_text(json.dumps(SERVER_ENTRY["data"]))
    run_base("ardor", "init", "--publisher", "acme.example")
    run_base("ardor", "keys", "generate", "signing.key")
    run_base("ardor", "build", "--key", "signing.key")
    run_base("ardor", "validate", "site", "--strict")
    assert "Validly signed: 1." in run_base("ardor", "verify", "site").stdout


def test_registry_commands_search_pin_and_govern(run_base, registry, tmp_path):
    assert SERVER_ENTRY["identifier"] in run_base("ardor", "search", "page the engineer").stdout
    run_base("ardor", "add", SERVER_ENTRY["identifier"], "--yes", "--mcp-config", ".mcp.json")
    assert "https://acme.example/mcp" in (tmp_path / ".mcp.json").read_text()
    run_base("ardor", "lock", "check")
    run_base("ardor", "audit", "verify")
    run_base("ardor", "validate", registry.url)
    query = {"text": "page the engineer", "relevant": [SERVER_ENTRY["identifier"]]}
    (tmp_path / "queries.jsonl").write_text(json.dumps(query))
    assert json.loads(run_base("ardor", "eval", "queries.jsonl", "--json").stdout)["hit@1"] == 1


def test_client_library_and_stdio_server_work_with_their_sdks(run_base):
    script = """
import asyncio, os, sys
import a2a.client, mcp
from ardor.client import *

async def search_over_stdio():
    command = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "ardor", "mcp"], env=dict(os.environ)
    )
    async with mcp.Client(command) as session:
        result = await session.call_tool("search", {"text": "page the engineer"})
        return result.structured_content["results"][0]["identifier"]

with Client(os.environ["ARDOR_REGISTRY"]) as client:
    print(Gate(client).check(asyncio.run(search_over_stdio())).identifier)
"""
    assert run_base("python", "-c", script).stdout.strip() == SERVER_ENTRY["identifier"]


def test_gateway_finds_and_calls_a_tool(run_base, tmp_path):
    server = ScriptedServer(tmp_path / "server")
    server.set_tools(tool := define_tool("echo", text="string"))
    script = """
import asyncio, os, sys, mcp

async def call_through_gateway():
    args = ["-m", "ardor", "gateway", "--registry", sys.argv[1]]
    env = os.environ | {"ARDOR_FETCH": '{"allow_networks": ["127.0.0.1"]}'}
    command = mcp.StdioServerParameters(command=sys.executable, args=args, env=env)
    async with mcp.Client(command) as gateway:
        found = await gateway.call_tool("find_tools", {"query": "echo"})
        [tool] = found.structured_content["results"]
        request = {"identifier": tool["identifier"], "name": "echo", "arguments": {"text": "hi"}}
        print((await gateway.call_tool("call_tool", request)).content[0].text)

asyncio.run(call_through_gateway())
"""
    with server.serve_http() as remote, run_catalog_registry(tmp_path) as registry:
        registry.publish_entry(remote.card | {"tools": [tool]})
        assert json.loads(run_base("python", "-c", script, registry.url).stdout) == {"text": "hi"}


@pytest.mark.parametrize(
    "arguments",
    [
        *([name] for name in COMMANDS["Operate"]),
        ["policy", "test", ROOT / "examples/policy.toml"],
        ["eval", ROOT / "examples/queries.jsonl", "--catalog", ROOT / "examples/catalog.json"],
        ["add", SERVER_ENTRY["identifier"], "--yes", "--policy", ROOT / "examples/policy.toml"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_absent_extra_fails_closed_in_one_line(run_base, tmp_path, arguments):
    [message] = run_base("ardor", *arguments, expected_status=1).stderr.splitlines()
    assert "pip install '.[server]'" in message
    assert "Python 3.14" in message
    assert list(tmp_path.iterdir()) == []
