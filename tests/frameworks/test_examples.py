"""The examples in the manual, with the real frameworks, gateway, registry and MCP server."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from ardor import frameworks
from ardor.errors import ArdorError
from tests.server.catalogs import KEYWORD_ONLY_CONFIG
from tests.support.api import add_source, issue_token, post_as_admin
from tests.support.commands import run_server
from tests.support.peers import get_peer_command, get_peer_environment
from tests.support.policies import format_policy
from tests.support.registry import write_catalog
from tests.support.scripted_server import ScriptedServer, define_tool
from tests.support.web import create_entry

ROOT = Path(__file__).parents[2]
EXAMPLES = dict(
    re.findall(
        r"^## ([^\n]+)\n\n[^\n]+\n\n```python\n(.*?)```",
        (ROOT / "docs/frameworks.md").read_text(),
        re.DOTALL | re.MULTILINE,
    )
)
CONFIRMATION_OPTIONS = {
    "OpenAI Agents SDK": "",
    "LangChain": "elicitation_handler=accept_fastmcp_elicitation",
    "Pydantic AI": "elicitation_handler=accept_fastmcp_elicitation",
    "Google ADK": "elicitation_callback=accept_elicitation",
}
IDENTIFIER = "urn:air:acme.example:notes"
SERVER_TOKEN = "notes-server-token"
TOOLS = [
    define_tool(name, f"Can {name} a text.", text="string") for name in ("echo", "erase", "send")
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("frameworks")


@pytest.fixture(scope="module")
def remote(directory):
    """An MCP server, with `ardor.toml` in `directory` binding a credential to it."""
    server = ScriptedServer(directory / "server")
    server.set_tools(*TOOLS)
    with server.serve_http() as running:
        (directory / "ardor.toml").write_text(f"""
            fetch.allow_networks = ["127.0.0.1/32"]
            [[gateway.resources]]
            identifier = "{IDENTIFIER}"
            origin = "{running.origin}"
            credential_env = "NOTES_TOKEN"
        """)
        yield running


@pytest.fixture(scope="module")
def registry(directory, remote):
    """Serves the entry to one group. `erase` is revoked, and `send` needs confirmation."""
    entry = create_entry("acme.example", "notes", data=remote.card | {"tools": TOOLS})
    policy = format_policy('tool.name == "send"', effect="confirm")
    with run_server(directory / "registry", config=KEYWORD_ONLY_CONFIG) as server:
        add_source(server, write_catalog(directory / "catalog.json", entry), groups=["agents"])
        post_as_admin(
            server, "/admin/revocations", value=IDENTIFIER, tool="erase", reason="it leaks"
        )
        server.admin.put("/admin/policy", json={"policy": policy}).raise_for_status()
        yield server


def build_call(name):
    return "call_tool", {"identifier": IDENTIFIER, "name": name, "arguments": {"text": "marker"}}


def run_example(directory, framework, code, calls, **variables):
    """Return each tool result that the model read, as JSON text."""
    environment = get_peer_environment(directory) | variables
    environment |= {"PYTHONPATH": str(ROOT / "src"), "NOTES_TOKEN": SERVER_TOKEN}
    environment |= {"ARDOR_OFFLINE": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    result = subprocess.run(
        [*get_peer_command("frameworks", "python"), Path(__file__).with_name("run_example.py")],
        input=json.dumps({"framework": framework, "code": code, "calls": calls}),
        env=environment,
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert result.returncode == 0, result.stderr
    assert SERVER_TOKEN not in result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("framework", CONFIRMATION_OPTIONS)
def test_five_line_example_finds_and_calls_a_tool_and_survives_refusals(
    directory, registry, remote, framework
):
    code, token = EXAMPLES[framework], issue_token(registry, "agent", groups=["agents"])["token"]
    assert len([line for line in code.splitlines() if line]) <= 5
    calls = [("find_tools", {"query": "echo or erase a text"})]
    calls += map(build_call, ("erase", "erase", "echo", "send"))
    events = ScriptedServer(directory / "server").read_events
    event_count = len(events())
    search, *refusals, echo = run_example(
        directory, framework, code, calls, ARDOR_REGISTRY=registry.url, ARDOR_TOKEN=token
    )[:4]
    assert ("Can echo a text" in search, "Can erase a text" in search) == (True, False)
    assert ["it leaks" in refusal for refusal in refusals] == [True, True]
    assert "marker" in echo
    assert events()[event_count:] == ["echo"]
    assert {headers["authorization"] for headers in remote.requests} == {f"Bearer {SERVER_TOKEN}"}


@pytest.mark.parametrize("framework", [name for name, text in CONFIRMATION_OPTIONS.items() if text])
def test_arguments_select_the_registry_and_a_handler_confirms_a_call(
    directory, registry, framework
):
    token = issue_token(registry, "agent", groups=["agents"])["token"]
    options = f"registry={registry.url!r}, token={token!r}, {CONFIRMATION_OPTIONS[framework]}"
    code = EXAMPLES[framework].replace("config=", f"{options}, config=")
    [output] = run_example(directory, framework, code, [build_call("send")])
    assert "marker" in output
    assert ScriptedServer(directory / "server").read_events()[-1] == "send"


def test_paths_stay_arguments_and_the_token_stays_off_the_command_line():
    parameters, options = frameworks._build_command(Path("--port"), token="secret", timeout=1)
    assert parameters["args"][-3:] == ["gateway", "--", "--port"]
    assert (parameters["env"]["ARDOR_TOKEN"], options) == ("secret", {"timeout": 1})


def test_missing_framework_names_the_package_to_install():
    with pytest.raises(ArdorError, match=r"pip install --upgrade 'langchain\[mcp\]'"):
        frameworks.create_langchain_adapter()
