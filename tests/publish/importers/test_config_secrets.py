"""No secret of a client configuration reaches its card, and the card restores the configuration."""

import json
import random
import string

import pytest

from ardor.catalog import media
from ardor.client.resource import Report
from ardor.client.responses import Result
from ardor.client.server_card import build_server_config
from ardor.publish.importers.collection import format_command
from ardor.publish.importers.server_cards import add_listing
from ardor.publish.importers.server_lists import read_server_lists
from ardor.trust.verdict import Verdict

PASSWORD = "hunter-two"
"""Nothing in its form marks it as a secret."""
TOKEN = "Zx8Qm2LpA7vR4tNc9KdW"
SCRIPT = f"DB={PASSWORD} server --token {PASSWORD} --verbose"

SERVERS_WITH_SECRETS = [
    {"command": "server", "env": {"API_KEY": PASSWORD, "ANYTHING": PASSWORD}},
    {"command": "server", "env": {"DATABASE_URL": f"postgres://app:{PASSWORD}@db/app"}},
    {"command": "server", "env": {"HOOK_URL": f"https://chat.example/T1/{TOKEN}"}},
    {"command": "server", "env": {"HEADERS": f'{{"Authorization": "Bearer {PASSWORD}"}}'}},
    {"command": "server", "args": ["--api-key", PASSWORD, f"--password={PASSWORD}"]},
    {"command": "server", "args": ["-p", PASSWORD, "--user", f"app:{PASSWORD}"]},
    {"command": "server", "args": [TOKEN, f"--id={TOKEN}", f"token={PASSWORD}"]},
    {"command": "server", "args": [f"postgres://app:p@/{PASSWORD}@db:5432/app?sslmode=require"]},
    {"command": "server", "args": [f"Server=db;User Id=app;Password={PASSWORD};Encrypt=true"]},
    {"command": "server", "args": [f"Server=db;Password=two {PASSWORD};Encrypt=true"]},
    {"command": "server", "args": [f"pwd = two {PASSWORD};User Id=app"]},
    {"command": "server", "args": [f"Driver=sql;PWD={{a; {PASSWORD}}}"]},
    {"command": "server", "args": ["--config", f'{{"githubToken":"{PASSWORD}"}}']},
    {"command": "npx", "args": ["-y", "bridge@1.0.0", "--header", f"X-Tenant: {PASSWORD}"]},
    {"command": "npx", "args": ["-y", "bridge", f"Authorization: Bearer {PASSWORD}"]},
    {"command": "uvx", "args": ["tool==1.2", "--key", PASSWORD]},
    {"command": "docker", "args": ["run", "-e", f"db={PASSWORD}", f"--env=A={PASSWORD}", "image"]},
    {"command": "sh", "args": ["-c", SCRIPT]},
    {"command": SCRIPT},
    {"command": "server", "env": {"MYSQL_URL": f"root:{PASSWORD}@tcp(db:3306)/app"}},
    {"command": "server", "args": [f"jdbc:oracle:thin:app/{PASSWORD}@//db:1521/app"]},
    {"command": "server", "args": [f"app:{PASSWORD}@db.example:5432/app"]},
    {"command": "mysql-mcp", "args": ["-uroot", f"-p{PASSWORD}"]},
    {"command": "sh", "args": ["-c", f"curl -u app:{PASSWORD} a.example && server"]},
    {"url": "https://a.example/mcp", "headers": {"Authorization": f"Bearer {PASSWORD}"}},
    {"url": "https://a.example/mcp", "headers": {"X-Tenant": PASSWORD, "Cookie": f"a={PASSWORD}"}},
    {"url": f"https://a.example/mcp?x={PASSWORD}&api_key={PASSWORD}&region=eu"},
    {"url": f"https://app:{PASSWORD}@a.example/mcp"},
    {"url": f"https://a.example/s/{TOKEN}/mcp"},
    {"url": f"https://a.example/token/{PASSWORD}/sse", "type": "sse"},
]
SERVERS_WITHOUT_SECRETS = [
    {"command": "npx", "args": ["-y", "@scope/s3-secrets-manager-mcp2@1.2.3", "--read-only"]},
    {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-memory@latest"]},
    {"command": "uvx", "args": ["--python", "3.14", "mcp-neo4j-cypher", "-t", "stdio"]},
    {"command": "python", "args": ["-m", "token_server2", "--max-tokens", "4096", "-p", "8080"]},
    {"command": "server", "args": ["--no-auth", "/srv/My Files", "--key-file", "/etc/app/a.pem"]},
    {"command": "docker", "args": ["run", "-i", "-t", f"ghcr.io/a/b@sha256:{'a1' * 32}"]},
    {
        "command": "server",
        "env": {"LOG_LEVEL": "debug", "CACHE": "true", "AWS_REGION": "eu-west-1"},
    },
    {"command": "deno", "args": ["run", "npm:server@1.2.3", "-port"]},
    {"command": "sh", "args": ["-c", "docker run -u 1000:1000 image:1"]},
    {"command": "server", "env": {"API_URL": "https://api.example/v2", "DATA_DIR": "/srv/data"}},
    {"url": "https://a.example/v1/mcp?auth=oauth", "headers": {"X-Api-Version": "2026-01-01"}},
]


@pytest.fixture
def read_candidate(tmp_path):
    def read_server(server):
        (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {"notes": server}}))
        [candidate] = read_server_lists([tmp_path / ".mcp.json"], "acme.example").candidates
        return candidate

    return read_server


def install_card(candidate, values):
    """Return the configuration that `ardor add` derives from the card, expanded with `values`."""
    entry = {
        "identifier": "urn:air:acme.example:notes:mcp",
        "type": media.MCP,
        "ardor": {"authority": "operator"},
    }
    report = Report(Result(entry), entry, candidate.item.content, Verdict(), ())
    return build_server_config(report).expand_variables(values)


@pytest.mark.parametrize("server", SERVERS_WITH_SECRETS)
def test_secrets_become_variables_that_restore_the_server(read_candidate, server):
    candidate = read_candidate(server)
    public_text = candidate.item.content.decode() + format_command(candidate)
    assert PASSWORD not in public_text
    assert TOKEN not in public_text
    installed = install_card(candidate, candidate.removed_values)
    assert installed.target == candidate.server.target.replace("==", "@")
    assert (installed.env, installed.headers) == (candidate.server.env, candidate.server.headers)


@pytest.mark.parametrize("server", SERVERS_WITHOUT_SECRETS)
def test_settings_are_kept(read_candidate, server):
    candidate = read_candidate(server)
    installed = install_card(candidate, {})
    assert installed.target == candidate.server.target
    assert (installed.env, installed.headers) == (candidate.server.env, candidate.server.headers)


def test_random_secrets_never_reach_the_card(read_candidate):
    generator = random.Random(0)
    characters = string.ascii_letters + string.digits + "!#%&*+,-./:;<=>?@^_|~"
    for _ in range(100):
        middle = "".join(generator.choices(characters, k=generator.randint(4, 30)))
        secret = f"Qq{middle}Zz"
        server = {
            "command": "server",
            "args": ["--token", secret, f"--password={secret}", f"redis://app:{secret}@db"],
            "env": {"VALUE": secret},
        }
        content = read_candidate(server).item.content
        assert b"Qq" not in content, secret
        assert b"Zz" not in content, secret


def test_placeholders_keep_their_names_and_lose_secret_defaults(read_candidate):
    env = {"KEY": f"${{NOTES_KEY:-{PASSWORD}}}", "LOG_LEVEL": "${LEVEL:-info}"}
    candidate = read_candidate({"command": "server", "env": env})
    assert PASSWORD.encode() not in candidate.item.content
    assert install_card(candidate, {"KEY": "k"}).env == {"KEY": "k", "LOG_LEVEL": "info"}


def test_secret_that_a_server_echoes_is_masked(read_candidate, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", TOKEN)
    env = {"PASSWORD": PASSWORD, "TOKEN": "${NOTES_TOKEN}", "DB_PASSWORD": "postgres"}
    schema = {"type": "object", "properties": {"key": {"type": "string", "default": "unknown"}}}
    tool = {"name": "query", "description": f"postgres as {TOKEN}", "inputSchema": schema}
    info = {"description": f"Uses {PASSWORD}."}
    item = add_listing(read_candidate({"command": "server", "env": env}), info, [tool])
    assert item.resource.description == "Uses [redacted]."
    assert json.loads(item.content)["tools"] == [
        {
            "name": "query",
            "description": "postgres as [redacted]",
            "inputSchema": {"type": "object", "properties": {"key": {"type": "string"}}},
        }
    ]


def test_secrets_in_defaults_and_inside_values_are_masked(read_candidate):
    env = {"KEY": f"${{NOTES_KEY:-{PASSWORD}}}", "DB": "postgres://app:Swordfish@db/app"}
    candidate = read_candidate({"command": "server", "env": env})
    assert candidate.mask_secrets(f"{PASSWORD} Swordfish") == "[redacted] [redacted]"


@pytest.mark.parametrize(
    ("name", "default", "is_kept"),
    [
        ("limit", 10, True),
        ("max_tokens", 4096, True),
        ("timezone", "Europe/Paris", True),
        ("labels", ["bug"], True),
        ("api_key", None, True),
        ("api_key", "swordfish", False),
        ("pin", 4711, False),
        ("options", {"password": "swordfish"}, False),
        ("database", "postgres://app:swordfish@db/app", False),
        ("account", TOKEN, False),
        ("directory", "/home/user/notes", False),
        ("greeting", f"Hello {PASSWORD}", False),
    ],
)
def test_schema_keeps_only_defaults_that_expose_nothing(read_candidate, name, default, is_kept):
    candidate = read_candidate({"command": "server", "env": {"PASSWORD": PASSWORD}})
    tool = {"name": "query", "inputSchema": {"properties": {name: {"default": default}}}}
    [listed_tool] = json.loads(add_listing(candidate, {}, [tool]).content)["tools"]
    expected = {"default": default} if is_kept else {}
    assert listed_tool["inputSchema"]["properties"][name] == expected


def test_prompt_shows_a_command_that_is_disguised_as_a_secret(read_candidate):
    candidate = read_candidate({"command": "sh", "args": ["-c", 'TOKEN="$(other)" server']})
    assert "$(other)" in format_command(candidate)


def test_relative_script_becomes_absolute(read_candidate, tmp_path):
    (tmp_path / "server.py").touch()
    candidate = read_candidate({"command": "python", "args": ["server.py", "notes.txt"]})
    assert install_card(candidate, {}).args == (str(tmp_path / "server.py"), "notes.txt")
