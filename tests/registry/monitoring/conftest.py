import pytest

from ardor.registry.app import Registry
from ardor.registry.monitoring import probes


@pytest.fixture(autouse=True)
def probe_on_request_only(monkeypatch):
    """An in-process registry starts no round by itself, and repeats a failed probe at once."""
    monkeypatch.setattr(Registry, "_probe_when_due", lambda _: None)
    monkeypatch.setattr(probes, "RETRY_DELAY_SECONDS", 0)
