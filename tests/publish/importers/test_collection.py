"""`ardor init` and `ardor build` read the inputs of `ardor import`."""

from io import StringIO

import pytest

from ardor.catalog import media
from ardor.config import Limits
from ardor.publish.importers.server_cards import create_generated_input
from ardor.publish.project import ResourceConfig
from ardor.publish.submission import create_submission
from tests.support.peers import create_reference_server_configs
from tests.support.resources import run_travel_agent

SECRET = "hunter-two"
INVENTORY = (
    "name,description,url,type\n"
    "Payroll,Pays salaries,https://pay.acme.example/mcp,\n"
    "Notes,Drafts notes,https://acme.example/notes/SKILL.md,skill\n"
)


def test_project_is_built_from_a_client_config_an_inventory_and_an_agent(
    repo, tmp_path, monkeypatch
):
    monkeypatch.setattr("sys.stdin", StringIO("n\n"))
    server = create_reference_server_configs(tmp_path / "git")["time"] | {"env": {"KEY": SECRET}}
    repo.write_files({".mcp.json": {"mcpServers": {"clock": server}}, "tools.csv": INVENTORY})
    with run_travel_agent() as agent:
        targets = (".mcp.json", "tools.csv", agent.origin)
        assert "clock:mcp" in repo.run_ardor("init", *targets, "--publisher", "acme.example").out
        unconfirmed = repo.run_ardor("build")
        assert (unconfirmed.code, "pass --yes" in unconfirmed.err) == (1, True)
        assert "tools.csv, line 2: no tools were listed" in repo.run_ardor("build", "--yes").err
    entries = repo.read_entries()
    assert entries.keys() == {"clock:mcp", "payroll:mcp", "notes:skill", "flights:agent"}
    assert entries["clock:mcp"]["capabilities"] == ["convert_time", "get_current_time"]
    assert entries["notes:skill"]["url"] == "https://acme.example/notes/SKILL.md"
    assert SECRET.encode() not in b"".join(repo.read_output().values())


@pytest.mark.parametrize(("number", "is_inline"), [(2**53 - 1, True), (2**53 + 1, False)])
def test_card_without_a_canonical_form_is_hosted(number, is_inline):
    card = {"name": "example.acme/pager", "description": "Pages.", "_meta": {"build": number}}
    item = create_generated_input(ResourceConfig.model_construct(), card, media.MCP, "server.json")
    assert ("data" in create_submission(item, "acme.example", Limits()).entry) == is_inline
