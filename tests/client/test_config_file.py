"""Editing the files of MCP clients."""

import json
import re
import stat
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ardor.client.config_file import ConfigFile
from ardor.client.jsonc import delete_jsonc_value, parse_jsonc, set_jsonc_value
from ardor.errors import InvalidArgument

SERVER = {"url": "https://mcp.acme.example/"}
VSCODE_TEXT = """\
{
\t// For the team.
\t"servers": {
\t\t"wiki": {"url": "https://wiki/"}, // Read only.
\t\t/* "old": {} */
\t},
}
"""
CODEX_TEXT = """\
model = "large"  # The default.

[mcp_servers.wiki]
url = "https://wiki/"

# For reviews.
[profiles.review]
model = "small"
"""


@pytest.fixture
def create_file(tmp_path):
    def create_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is not None:
            path.write_text(text, newline="")
        return path

    return create_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_keeps_its_members_layout_permissions_and_symlink(tmp_path, encoding):
    target, path = tmp_path / "real.json", tmp_path / "mcp.json"
    config = {"theme": "thème", "mcpServers": {"old": {"command": "x"}}}
    target.write_text(json.dumps(config, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    target.chmod(0o640)
    path.symlink_to(target)
    ConfigFile(path).save_server("new", SERVER)
    config["mcpServers"]["new"] = SERVER
    expected = json.dumps(config, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert target.read_bytes() == expected.encode()
    assert (stat.S_IMODE(target.stat().st_mode), len(list(tmp_path.iterdir()))) == (0o640, 2)


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        (".mcp.json", None, ["mcpServers"]),
        (".mcp.json", '{"wiki": {"url": "https://wiki/"}}', []),
        (".mcp.json", '{"mcpServers": null}', ["mcpServers"]),
        (".claude.json", '{"projects": {"/a": {}}}', ["mcpServers"]),
        (".cursor/mcp.json", "", ["mcpServers"]),
        (".vscode/mcp.json", "// Empty.", ["servers"]),
        ("Code/User/mcp.json", None, ["servers"]),
        ("Code/User/profiles/-5a/mcp.json", "{}", ["servers"]),
        ("settings.json", '{"mcp": {"servers": {}}}', ["mcp", "servers"]),
        ("config.toml", None, ["mcp_servers"]),
        ("config.toml", 'mcp_servers = { wiki = { url = "a" } }', ["mcp_servers"]),
        ("config.toml", 'mcp_servers.wiki.url = "a"\n[b]\nc = 1', ["mcp_servers"]),
        ("config.toml", '[mcp_servers]\nwiki = { url = "a" }', ["mcp_servers"]),
    ],
)
def test_server_is_added_changed_and_removed_where_the_client_reads_it(
    create_file, name, text, keys
):
    path = create_file(name, text)

    def read_servers():
        text = path.read_text()
        value = tomllib.loads(text) if path.suffix == ".toml" else parse_jsonc(text, name)
        for key in keys:
            value = value.get(key, {})
        return value

    for table in (SERVER, {"command": "a", "env": {"A": "1"}}, {"env": {"B": "2"}, "url": "b"}):
        ConfigFile(path).save_server("com.example/x", table)
        assert read_servers()["com.example/x"] == table
    ConfigFile(path).remove_server("com.example/x")
    assert list(read_servers()) == ["wiki"] * ("wiki" in (text or ""))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".vscode/mcp.json", VSCODE_TEXT),
        (".vscode/mcp.json", VSCODE_TEXT.replace("},", "}")),
        (".vscode/mcp.json", VSCODE_TEXT.replace("\n", "\r")),
        (".mcp.json", '{"mcpServers": {"wiki": {"url": "a"}}}'),
        ("config.toml", CODEX_TEXT),
        ("config.toml", CODEX_TEXT.replace("\n", "\r\n")),
    ],
)
def test_adding_and_removing_a_server_restores_the_file(create_file, name, text):
    path = create_file(name, text)
    ConfigFile(path).save_server("new", SERVER | {"env": {"A": "1"}})
    assert ConfigFile(path).get_server("new")["env"] == {"A": "1"}
    ConfigFile(path).remove_server("new")
    assert path.read_bytes().decode() == text


@pytest.mark.parametrize(("name", "text"), [("mcp.json", VSCODE_TEXT), ("a.toml", CODEX_TEXT)])
def test_comments_survive_changing_and_removing_a_neighbor(create_file, name, text):
    path = create_file(name, text)
    comment_pattern = r"(?:// |/\* |# ).*"
    ConfigFile(path).save_server("wiki", SERVER | {"env": {"A": "1"}, "timeout": 5})
    assert re.findall(comment_pattern, path.read_text()) == re.findall(comment_pattern, text)
    ConfigFile(path).remove_server("wiki")
    assert re.findall(comment_pattern, path.read_text()) == re.findall(comment_pattern, text)
    assert "wiki" not in path.read_text()


def test_vscode_input_is_shared_and_removed_with_its_last_user(create_file):
    path = create_file(".vscode/mcp.json", '{"inputs": [{"id": "mine"}]}')
    for name in "ab":
        ConfigFile(path).save_server(name, {"url": "${input:key}"}, [{"id": "key"}])
    for name, expected_ids in (("a", ["mine", "key"]), ("b", ["mine"])):
        ConfigFile(path).remove_server(name)
        assert [item["id"] for item in json.loads(path.read_text())["inputs"]] == expected_ids


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mcp.json", "[]"),
        ("mcp.json", '{"a": 1, "a": 2}'),
        ("mcp.json", '{"mcpServers": []}'),
        ("mcp.json", '{"servers": {}, "inputs": {}}'),
        ("config.toml", "{}"),
        ("config.toml", "mcp_servers = 1"),
    ],
)
def test_invalid_file_is_rejected_by_name(create_file, name, text):
    with pytest.raises(InvalidArgument, match=name):
        ConfigFile(create_file(name, text))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("abc"), unique=True), st.sampled_from("abc"), st.data())
def test_jsonc_edit_changes_one_member_and_keeps_the_comments_between_members(keys, key, data):
    def draw_gap():
        return data.draw(st.sampled_from(["", " ", "\n  ", '/* #",} */', ' // #",}\n']))

    members = [f'{draw_gap()}"{name}": "//,}}"{draw_gap()}' for name in keys]
    trailing_comma = "," * (bool(keys) and data.draw(st.booleans()))
    text = f"{draw_gap()}{{{','.join(members)}{trailing_comma}{draw_gap()}}}{draw_gap()}"
    document = dict.fromkeys(keys, "//,}")
    edited = set_jsonc_value(text, [key], {"x": [1]})
    assert parse_jsonc(edited, "") == document | {key: {"x": [1]}}
    deleted = delete_jsonc_value(edited, [key])
    assert parse_jsonc(deleted, "") == {name: document[name] for name in keys if name != key}
    assert text.count("#") == edited.count("#") == deleted.count("#")
