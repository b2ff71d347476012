"""An uploaded file has none of the privileges of a file on the operator's command line."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from ardor.errors import InvalidArgument
from ardor.publish.importers.uploads import Upload, import_upload
from ardor.settings import Settings
from tests.support.resources import run_expense_server

EMPTY_REGISTRY = SimpleNamespace(
    preview_manifest=lambda manifest: [
        {"change": "added", "dropsCapabilities": False} for _ in manifest["entries"]
    ]
)


def preview_upload(content, file_name="", *, connect=False, **fetch):
    if isinstance(content, dict):
        content = json.dumps({"mcpServers": content})
    upload = Upload(file_name, content.encode() if isinstance(content, str) else content)
    settings = Settings(fetch={"offline": True, **fetch})
    return import_upload(
        upload, "acme.example", EMPTY_REGISTRY, settings, connect=connect, dry_run=True
    )


def test_private_address_needs_allow_networks():
    with run_expense_server() as resource:
        url = f"{resource.origin}/mcp"
        # Ten servers on one origin also cause a shared check of that origin.
        servers = {f"expenses-{index}": {"url": url} for index in range(10)}
        report = preview_upload(servers, connect=True)
        assert all("allow_networks" in item.error for item in report.submissions)
        assert resource.requests == []
        report = preview_upload(
            {"expenses": {"url": url}}, connect=True, allow_networks=["127.0.0.1/32"]
        )
    assert [(item.tool_count, item.error) for item in report.submissions] == [(1, "")]


def test_environment_variables_are_neither_sent_nor_compared(monkeypatch):
    monkeypatch.setenv("REGISTRY_TOKEN", "file_expense")
    with run_expense_server() as resource:
        url = f"{resource.origin}/mcp"
        servers = {"expenses": {"url": url, "headers": {"X-Key": "${REGISTRY_TOKEN:-none}"}}}
        report = preview_upload(servers, connect=True, allow_networks=["127.0.0.1/32"])
    assert {headers["x-key"] for headers in resource.requests} == {"none"}
    assert report.submissions[0].entry["capabilities"] == ["file_expense"]


def test_local_files_and_directories_are_neither_read_nor_named(tmp_path):
    headers = {"X-Home": "${userHome}", "X-Key": str(tmp_path)}
    servers = {
        "remote": {"url": "https://acme.example/${workspaceFolder}", "headers": headers},
        "local": {"command": "server", "envFile": str(tmp_path / "absent.env")},
    }
    report = preview_upload(servers)
    [submission] = report.submissions
    text = json.dumps(submission.entry) + repr(report.notes)
    assert [path for path in (Path.home(), Path.cwd(), tmp_path) if str(path) in text] == []
    assert "the stdio server local was skipped" in text


@pytest.mark.parametrize(
    "url", ["file:///srv/mcp.json", "unix:///run/mcp.sock", "acme.example/mcp"]
)
def test_server_without_an_http_url_is_skipped(url):
    report = preview_upload({"local": {"url": url}, "pager": {"url": "${PAGER_URL}/mcp"}})
    assert [item.entry["displayName"] for item in report.submissions] == ["pager"]
    assert "the server local was skipped" in report.notes[0]
    with pytest.raises(InvalidArgument, match="does not start with https://"):
        preview_upload({"local": {"url": url}})


@pytest.mark.parametrize(
    ("content", "file_name"),
    [
        ('\ufeff{"servers": {"pager": {"url": "https://acme.example/mcp"}}}', ""),
        ('// comment\n{"servers": {"pager": {"url": "https://acme.example/mcp"}}}', ""),
        ('model = "x"\n[mcp_servers.pager]\nurl = "https://acme.example/mcp"\n', ""),
        ("name\turl\r\npager\thttps://acme.example/mcp\r\n", ""),
        ("name,url\npager,https://acme.example/mcp".encode("utf-16"), "../Servers.CSV"),
        ('{"pager": {"url": "https://acme.example/mcp"}}'.encode("utf-16"), "mcp.json"),
    ],
)
def test_format_is_detected(content, file_name):
    [submission] = preview_upload(content, file_name).submissions
    assert submission.entry["identifier"] == "urn:air:acme.example:pager:mcp"


@pytest.mark.parametrize(
    ("content", "file_name", "message"),
    [
        ({"local": {"command": "server"}}, "", "only stdio servers"),
        (b"PK\x03\x04", "servers.xlsx", "save its sheet as CSV"),
        (b"\x89PNG\xff", "logo\0.png", "not UTF-8"),
        (b"", "mcp.json", "no enabled server"),
        ("hello", "", "no header row"),
    ],
)
def test_invalid_upload_has_a_clear_error(content, file_name, message):
    with pytest.raises(InvalidArgument, match=message):
        preview_upload(content, file_name)
