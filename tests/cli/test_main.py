"""Help text, and lazy loading of commands."""

import pytest

from tests.support.commands import run_ardor
from tests.support.registry import write_catalog
from tests.support.web import create_entry

SERVER_AND_SDK_MODULES = {
    "a2a",
    "faiss",
    "fastapi",
    "huggingface_hub",
    "mcp",
    "numpy",
    "onnxruntime",
    "pythonjsonlogger",
    "sqlalchemy",
    "starlette",
    "tokenizers",
    "uvicorn",
}
VERIFIER_MODULES = {"cryptography", "joserfc"}


def list_imported_packages(*args, cwd=None):
    """Run `ardor` in a new process, and return the top-level packages that it imported."""
    run = run_ardor(*args, cwd=cwd, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.returncode == 0, run.stdout
    packages = {line.split("|")[-1].strip().split(".")[0] for line in run.stderr.splitlines()}
    assert "typer" in packages
    return packages


@pytest.mark.parametrize("command", [[], ["serve"], ["review", "list"]])
def test_help_shows_flags_without_a_value(command):
    help_text = run_ardor(*command, "--help").stdout
    assert "--help" in help_text
    assert "bool" not in help_text


def test_help_imports_no_command_dependencies():
    unneeded = SERVER_AND_SDK_MODULES | VERIFIER_MODULES | {"httpx2", "pydantic", "rich"}
    assert list_imported_packages("--help") & unneeded == set()


def test_validating_a_file_imports_no_http_client_or_verifier(tmp_path):
    entry = create_entry(
        "acme.example", "pager", trustManifest={"identity": "https://api.acme.example"}
    )
    catalog = write_catalog(tmp_path / "ard.json", entry)
    unneeded = SERVER_AND_SDK_MODULES | VERIFIER_MODULES | {"httpx2", "rich"}
    assert list_imported_packages("validate", catalog) & unneeded == set()


def test_json_search_imports_no_renderer_or_verifier(site, tmp_path, monkeypatch):
    monkeypatch.delenv("ARDOR_SEARCH__MULTILINGUAL")  # any setting loads pydantic_settings
    site.put_page("/search", {"results": []})
    arguments = ("search", "pager", "--json", "--registry", site.get_url())
    unneeded = SERVER_AND_SDK_MODULES | VERIFIER_MODULES | {"pydantic_settings", "rich"}
    assert list_imported_packages(*arguments, cwd=tmp_path) & unneeded == set()


def test_governance_commands_import_no_renderer_or_verifier():
    unneeded = SERVER_AND_SDK_MODULES | VERIFIER_MODULES | {"pydantic_settings", "rich"}
    assert list_imported_packages("revoke", "--help") & unneeded == set()
