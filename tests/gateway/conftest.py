import pytest

from tests.support.gateway import run_catalog_registry
from tests.support.scripted_server import ScriptedServer, define_tool

BEHAVIORS = ("image", "fail", "reject", "crash", "environment", "hang", "notify")


@pytest.fixture(scope="session")
def running_registry(tmp_path_factory):
    with run_catalog_registry(tmp_path_factory.mktemp("gateway-registry")) as registry:
        yield registry


@pytest.fixture
def registry(running_registry):
    running_registry.clear_entries()
    running_registry.set_policy("rules = []")
    return running_registry


@pytest.fixture
def tools():
    return [define_tool("echo", "Repeats a text.", text="string"), *map(define_tool, BEHAVIORS)]


@pytest.fixture
def server(tmp_path, tools):
    server = ScriptedServer(tmp_path / "server")
    server.set_tools(*tools)
    return server


@pytest.fixture
def remote(server):
    with server.serve_http() as running:
        yield running


@pytest.fixture
def remote_identifier(registry, remote, tools):
    return registry.publish_entry(remote.card | {"tools": tools})


@pytest.fixture
def command_card(server, tools):
    """A card that names the command of `server`."""
    package = {
        "registryType": "command",
        "identifier": server.stdio_config["command"],
        "packageArguments": [{"value": value} for value in server.stdio_config["args"]],
    }
    return {"name": "example.acme/scripted", "packages": [package], "tools": tools}
