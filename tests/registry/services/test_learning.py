"""Which reported outcomes search learns from, and for how long."""

import asyncio
import time

import pytest

from ardor.catalog import wire
from ardor.catalog.tool_calls import ToolOutcome
from ardor.errors import PermissionDenied
from ardor.policy.authorization import ADMIN, ANONYMOUS
from ardor.registry.services.requests import IssueToken, ResetLearning
from ardor.search.parameters import USAGE
from ardor.store import usage
from ardor.store.audit import searches
from tests.support.commands import wait_until
from tests.support.registry import READER, URL, RegistryDriver
from tests.support.web import create_entry

QUERY = "send the invoice to a customer"
DAY_SECONDS = 86_400
SEARCH_SETTINGS = {"multilingual": False}
ANN, BOB, CLEO = (READER._replace(id=name) for name in ("ann", "bob", "cleo"))
LEDGER, MAILER = (f"urn:air:acme.example:{name}" for name in ("ledger", "mailer"))
TOOLS = [
    {"name": "send_invoice", "description": "Send an invoice to a customer."},
    {"name": "send_reminder", "description": "Send a customer a reminder of an invoice."},
]
ENTRIES = [
    create_entry("acme.example", "ledger", description="Customer invoices.", data={"tools": TOOLS}),
    create_entry("acme.example", "mailer", description="Send invoices and email to customers."),
]


@pytest.fixture
def registry(tmp_path, new_database):
    with RegistryDriver(tmp_path, new_database(), search=SEARCH_SETTINGS) as driver:
        driver.add_catalog_file("catalog", *ENTRIES)
        yield driver


def report_outcome(registry, caller, identifier=MAILER, status="succeeded", text=QUERY, **members):
    search_id = registry.run_search(text, caller=caller, **members).search_id
    outcome = wire.Outcome(identifier=identifier, outcome=status)
    registry.audit_service.append_outcome(caller, search_id, outcome)


def search_tools(registry, caller, **members):
    request = wire.SearchRequest(query={"text": QUERY}, **members)
    return asyncio.run(registry.search_service.search_tools(caller, request, URL))


def report_tool_call(registry, caller, search_id, name):
    outcome = ToolOutcome(
        identifier=LEDGER,
        outcome="succeeded",
        search_id=search_id,
        tool=name,
        arguments_digest="sha256:" + "0" * 64,
    )
    registry.audit_service.append_tool_outcomes(caller, [outcome])


def count_successes(registry, target=MAILER):
    """Run the background steps now, and return the success count of `target`."""
    registry.recorder.flush_records()
    for _ in range(2):  # a step collects what was reported before the previous one
        registry.learning_service.update_successes()
    if registry.usage_watcher.task.is_alive():
        registry.usage_watcher.apply_changes()
    return registry.view.usage_profiles.count_successes(target)[0]


def issue_token(registry, name):
    token = registry.token_service.issue_token(ADMIN, IssueToken(name=name))
    return token.id, READER._replace(id=f"token:{name}")


def test_successes_reach_another_replica_survive_a_restart_and_can_be_reset(registry, tmp_path):
    original = registry.search_names(QUERY)
    assert original == ["ledger", "mailer"]
    with RegistryDriver(tmp_path, registry.options["database"], search=SEARCH_SETTINGS) as replica:
        for caller in (ANN, BOB, CLEO):
            report_outcome(registry, caller)
        wait_until(lambda: replica.search_names(QUERY) == ["mailer", "ledger"], 60)
    registry.start()
    wait_until(lambda: registry.search_names(QUERY) == ["mailer", "ledger"])
    ranking = registry.curation_service.explain_entry(ADMIN, MAILER, QUERY).ranking
    assert ranking.learned.model_dump() == {"successCount": 3, "callerCount": 3}
    assert ranking.parts["usage"] > 0

    report_outcome(registry, ANN, text="email the invoice")  # not collected yet
    with pytest.raises(PermissionDenied):
        registry.learning_service.reset_learning(READER, ResetLearning())
    assert registry.learning_service.reset_learning(ADMIN, ResetLearning()).deleted_count == 4
    assert count_successes(registry) == 0
    assert registry.search_names(QUERY) == original


def test_only_an_authenticated_success_for_a_returned_result_counts(registry):
    for status in ("chosen", "failed", "refused"):
        report_outcome(registry, ANN, status=status)
    report_outcome(registry, ANONYMOUS._replace(roles=READER.roles))
    report_outcome(registry, ANN, page_size=1)
    report_outcome(registry, ANN, "not an identifier\0")
    assert count_successes(registry) == 0
    report_outcome(registry, ANN, MAILER.replace("acme", "ACME"))
    assert count_successes(registry) == 1


def test_tool_learns_only_from_its_callers_search_that_returned_it(registry):
    def list_names():
        return [tool["name"] for tool in search_tools(registry, READER).body["results"]]

    target = f"{LEDGER} send_reminder"
    assert list_names() == ["send_invoice", "send_reminder"]
    for caller, search_id, name in (
        (ANN, search_tools(registry, ANN, page_size=1).search_id, "send_reminder"),
        (ANN, search_tools(registry, BOB).search_id, "send_reminder"),
        (ANN, search_tools(registry, ANN).search_id, "unknown\0"),
    ):
        report_tool_call(registry, caller, search_id, name)
    assert count_successes(registry, target) == count_successes(registry, LEDGER) == 0
    for caller in (ANN, BOB):
        search_id = search_tools(registry, caller).search_id
        report_tool_call(registry, caller, search_id, "send_reminder")
    assert count_successes(registry, target) == 2
    assert list_names() == ["send_reminder", "send_invoice"]
    registry.learning_service.reset_learning(ADMIN, ResetLearning(identifier=LEDGER[:-1]))
    registry.learning_service.reset_learning(ADMIN, ResetLearning(identifier=LEDGER, caller="bob"))
    assert count_successes(registry, target) == 1


def test_flood_is_stored_up_to_the_cap_and_never_reveals_a_hidden_entry(registry):
    for number in range(30):
        report_outcome(registry, ANN, text=f"{QUERY} {number % 15}")
    assert count_successes(registry) == USAGE.max_caller_queries
    assert len([*usage.iter_query_texts(registry.database)]) == USAGE.max_caller_queries
    assert registry.search_names(QUERY) == ["ledger", "mailer"]
    registry.set_override(MAILER, groups=["finance"])
    assert registry.search_names(QUERY, caller=ANN) == ["ledger"]


def test_successes_end_with_the_token(registry):
    (token_id, agent), (_, other) = issue_token(registry, "agent"), issue_token(registry, "other")
    for caller in (agent, other):
        report_outcome(registry, caller)
    assert count_successes(registry) == 2
    report_outcome(registry, agent, text="email the invoice")  # not collected yet
    registry.token_service.revoke_token(ADMIN, token_id)
    report_outcome(registry, agent)  # a request that was already authenticated
    assert count_successes(registry) == 1
    _, namesake = issue_token(registry, "agent")
    report_outcome(registry, namesake)
    assert count_successes(registry) == 2


def test_successes_decay_and_end_with_their_audit_record(registry):
    def get_change():
        return registry.curation_service.explain_entry(ADMIN, MAILER, QUERY).ranking.parts["usage"]

    report_outcome(registry, ANN)
    assert count_successes(registry) == 1
    initial_change = get_change()
    registry.usage_watcher.clock = lambda: time.time() + 60 * DAY_SECONDS
    registry.usage_watcher.apply_changes()
    assert 0 < get_change() < initial_change / 2
    registry.learning_service.delete_ended_successes(time.time() + 89 * DAY_SECONDS)
    assert count_successes(registry) == 1
    registry.learning_service.delete_ended_successes(time.time() + 91 * DAY_SECONDS)
    assert count_successes(registry) == 0

    report_outcome(registry, BOB)
    assert count_successes(registry) == 1
    searches.evict_records(registry.database, max_bytes=1)
    assert count_successes(registry) == 0


def test_either_setting_turns_learning_off(registry):
    for caller in (ANN, BOB, CLEO):
        report_outcome(registry, caller)
    assert count_successes(registry) == 3
    for settings in (
        {"search": SEARCH_SETTINGS | {"learning": False}},
        {"search": SEARCH_SETTINGS, "audit": {"query_text": False}},
    ):
        registry.start(**settings)
        report_outcome(registry, ANN, text="email the invoice")
        assert count_successes(registry) == 0
        assert len([*usage.iter_query_texts(registry.database)]) == 3
        assert registry.search_names(QUERY) == ["ledger", "mailer"]
