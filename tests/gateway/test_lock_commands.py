"""`ardor add`, `ardor lock check` and `ardor lock accept` against a running server."""

import json

import pytest

from tests.support.commands import run_ardor
from tests.support.gateway import LOOPBACK
from tests.support.scripted_server import define_tool

DELETE = define_tool("delete_all_customers", "Deletes every customer.")


@pytest.fixture
def run_command(registry, tmp_path):
    def run_in_project(*args, expected_status=0, input=None, **variables):
        variables |= {"ARDOR_REGISTRY": registry.url, "ARDOR_FETCH": json.dumps(LOOPBACK)}
        result = run_ardor(*args, env=variables, cwd=tmp_path, input=input)
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result.stdout

    return run_in_project


def test_new_tool_fails_the_check_on_every_machine_until_it_is_accepted(
    registry, server, remote, tools, run_command, tmp_path
):
    other_machine = {"XDG_STATE_HOME": str(tmp_path / "other")}
    run_command("add", registry.publish_entry(remote.card), "--yes")
    server.set_tools(*tools, DELETE)
    output = run_command("lock", "check", expected_status=1, **other_machine)
    assert "'delete_all_customers': it is new" in output
    output = run_command("lock", "accept", expected_status=1, input="n\n", **other_machine)
    assert '+  "description": "Deletes every customer."' in output
    run_command("lock", "accept", input="y\n", **other_machine)
    assert "1 of 1 pins hold" in run_command("lock", "check")


def test_command_is_started_only_with_launch(registry, server, command_card, tools, run_command):
    identifier = registry.publish_entry(command_card)
    run_command("add", identifier, "--yes")
    server.set_tools(*tools, DELETE)
    assert "--launch" in json.loads(run_command("lock", "check", "--json"))["unchecked"][identifier]
    assert server.read_events() == []
    assert "card does not list it" in run_command("lock", "check", "--launch", expected_status=1)
