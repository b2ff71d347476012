"""Alerts and their delivery. The tests call each step themselves, with a clock that they set."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from standardwebhooks import Webhook

from ardor.errors import InvalidArgument
from ardor.policy.authorization import ADMIN
from ardor.registry.monitoring import webhooks
from ardor.registry.monitoring.alerts import MAX_ITEMS_PER_MESSAGE, AlertMonitor
from ardor.registry.monitoring.webhooks import WebhookSender, delete_expired_messages
from ardor.settings import WebhookSettings
from ardor.store.audit.queries import TrailQuery
from ardor.store.changelog import compact_log
from ardor.store.webhooks import count_deliveries, lease_deliveries
from tests.support.commands import wait_until
from tests.support.registry import RegistryDriver
from tests.support.scripted_server import ScriptedServer, define_tool
from tests.support.web import ARD, create_entry

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
IDENTIFIER = "urn:air:acme.example:crm"


class Receiver:
    """A webhook on the simulated web, and the steps that send to it."""

    def __init__(self, web):
        self.site = web.add_site("hooks.example")
        self.settings = WebhookSettings(url=self.set_status(200), secret_env="HOOK_SECRET")
        self.offset_seconds = self._read_count = 0

    def set_status(self, status, **options):
        return self.site.put_page("/hook", status=status, **options)

    def create_monitor(self, registry):
        settings = registry.settings.model_copy(update={"webhooks": (self.settings,)})
        return AlertMonitor(registry.database, settings)

    def send_messages(self, registry):
        WebhookSender(
            registry.database,
            self.settings,
            registry.settings.fetch,
            lambda: time.time() + self.offset_seconds,
        ).send_messages()

    def receive_messages(self, registry):
        """Run both steps, and return the new messages, verified by the reference library."""
        self.create_monitor(registry).queue_messages()
        self.send_messages(registry)
        requests = self.site.get_requests()[self._read_count :]
        self._read_count += len(requests)
        return [Webhook(SECRET).verify(request.body, request.headers) for request in requests]


@pytest.fixture
def receiver(web, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    return Receiver(web)


@pytest.fixture
def registry(registry, receiver):
    assert receiver.receive_messages(registry) == []
    return registry


def summarize_messages(messages, member):
    return [(item["type"], [row[member] for row in item["data"]["items"]]) for item in messages]


def count_pending(registry):
    with registry.database.begin_read() as connection:
        return count_deliveries(connection)


def test_held_entry_is_announced_once_for_each_review(registry, receiver):
    def publish_entry(description):
        entry = create_entry("acme.example", "crm", description=description)
        registry.add_catalog_file("catalog", entry, review=True)
        return summarize_messages(receiver.receive_messages(registry), "identifier")

    assert publish_entry("First.") == [("entry.held", [IDENTIFIER])]
    assert publish_entry("Second.") == []
    registry.record_decision(IDENTIFIER)
    assert publish_entry("Third.") == [("entry.held", [IDENTIFIER])]
    registry.add_catalog_file("other", create_entry("acme.example", "served"))
    compact_log(registry.database, time.time())
    assert receiver.receive_messages(registry) == []


def test_many_held_entries_are_batched_and_none_is_lost(registry, receiver):
    entries = [create_entry("acme.example", f"e{n}") for n in range(MAX_ITEMS_PER_MESSAGE + 1)]
    registry.add_catalog_file("catalog", *entries, review=True)
    sizes = sorted(len(message["data"]["items"]) for message in receiver.receive_messages(registry))
    assert sizes == [1, MAX_ITEMS_PER_MESSAGE]


def test_failing_source_is_announced_once_for_each_outage(registry, receiver, acme):
    acme.publish_catalog(create_entry("acme.example", "crm"))
    registry.add_source("acme.example")
    types = []
    for status in (500, 500, 500, 200, 500, 500):
        acme.pages[ARD].status = status
        registry.refresh_sources()
        types.append([message["type"] for message in receiver.receive_messages(registry)])
    assert types == [[], ["source.failing"], [], [], [], ["source.failing"]]


def test_drift_and_outage_are_announced(registry, receiver, tmp_path):
    def probe_entries():
        registry.health_service.probe_entries(ADMIN, [])
        return summarize_messages(receiver.receive_messages(registry), "added")

    registry.start(health={"enabled": True})
    server = ScriptedServer(tmp_path / "server")
    server.set_tools(define_tool("read"))
    with server.serve_http() as resource:
        registry.add_catalog_file(
            "catalog", create_entry("acme.example", "crm", data=resource.card)
        )
        assert probe_entries() == []
        server.set_tools(define_tool("read"), define_tool("delete"))
        assert probe_entries() == [("entry.drifted", [["delete"]])]
        assert probe_entries() == []
    assert probe_entries() == [("entry.down", [[]])]


def test_failed_message_is_retried_with_backoff_after_a_restart(registry, receiver):
    receiver.set_status(500)
    registry.add_revocation(IDENTIFIER, tool="write")
    [message] = receiver.receive_messages(registry)
    assert summarize_messages([message], "tool") == [("revocation.created", ["write"])]
    registry.start()
    assert receiver.receive_messages(registry) == []
    receiver.offset_seconds = webhooks.INITIAL_RETRY_SECONDS
    receiver.set_status(200, type="image/png")
    assert receiver.receive_messages(registry) == [message]
    assert len({request.headers["webhook-id"] for request in receiver.site.get_requests()}) == 1
    assert count_pending(registry) == 0


def test_concurrent_replicas_send_each_message_once(registry, receiver):
    def run_steps(_):
        receiver.create_monitor(registry).queue_messages()
        receiver.send_messages(registry)

    with ThreadPoolExecutor(6) as pool:
        for index in range(3):
            registry.add_revocation(f"{IDENTIFIER}{index}")
            list(pool.map(run_steps, range(6)))
    values = summarize_messages(receiver.receive_messages(registry), "value")
    assert values == [("revocation.created", [f"{IDENTIFIER}{index}"]) for index in range(3)]


def test_message_leased_by_a_crashed_process_is_sent_when_the_lease_expires(registry, receiver):
    registry.add_revocation(IDENTIFIER)
    receiver.create_monitor(registry).queue_messages()
    key = webhooks.compute_webhook_key(receiver.settings)
    assert lease_deliveries(registry.database, key, 1, time.time(), webhooks.LEASE_SECONDS)
    assert receiver.receive_messages(registry) == []
    receiver.offset_seconds = webhooks.LEASE_SECONDS
    assert len(receiver.receive_messages(registry)) == 1


def test_redirect_is_not_followed_and_an_expired_message_is_audited(registry, receiver, acme):
    receiver.set_status(307, headers={"Location": acme.put_page("/hook")})
    registry.add_revocation(IDENTIFIER)
    receiver.receive_messages(registry)
    delete_expired_messages(registry.database, time.time())
    assert (count_pending(registry), acme.get_requests()) == (1, [])
    delete_expired_messages(registry.database, time.time() + webhooks.MAX_AGE_SECONDS)
    event, *_ = registry.audit_service.list_records(ADMIN, TrailQuery(kind="act"))
    assert (count_pending(registry), event.action, event.detail) == (
        0,
        "webhook.expire",
        {"count": 1},
    )


def test_registry_sends_selected_events_and_no_earlier_revocations(tmp_path, web, receiver):
    with RegistryDriver(tmp_path, fetch=web.settings) as registry:
        registry.add_revocation("urn:air:acme.example:earlier")
        webhook = receiver.settings.model_dump() | {"events": ["revocation.created"]}
        registry.start(webhooks=[webhook])
        registry.add_catalog_file("catalog", create_entry("acme.example", "held"), review=True)
        registry.add_revocation(IDENTIFIER)
        wait_until(lambda: receiver.site.get_requests() and not count_pending(registry))
    messages = [json.loads(request.body) for request in receiver.site.get_requests()]
    assert summarize_messages(messages, "value") == [("revocation.created", [IDENTIFIER])]


@pytest.mark.parametrize("secret", ["", "c2hvcnQ=", "not base64, but long enough to be a secret"])
def test_invalid_secret_is_rejected_without_showing_it(monkeypatch, secret):
    monkeypatch.setenv("HOOK_SECRET", secret)
    with pytest.raises(InvalidArgument, match="names HOOK_SECRET") as raised:
        webhooks.read_secret("HOOK_SECRET")
    assert not secret or secret not in str(raised.value)
