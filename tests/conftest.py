import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ardor.settings import SearchSettings, Settings
from tests.server.catalogs import EXAMPLE_CATALOG
from tests.support.commands import run_server
from tests.support.postgres import run_postgres
from tests.support.prerequisites import skip_outside_ci
from tests.support.web import SimulatedWeb

for name in [name for name in os.environ if name.startswith("ARDOR_")]:
    del os.environ[name]
os.environ["ARDOR_OFFLINE"] = "1"
os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"  # its tracing warns when imported
# Only the tests about languages load the second model, in a subprocess or in this one.
os.environ["ARDOR_SEARCH__MULTILINGUAL"] = "false"
SearchSettings.model_fields["multilingual"].default = False
SearchSettings.model_rebuild(force=True)
Settings.model_rebuild(force=True)

settings.register_profile(
    "ardor", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ardor")


@pytest.fixture(scope="session")
def shared():
    """The directory of public catalogs, schemas and retrieval sets beside the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        skip_outside_ci(f"{directory} is absent")
    return directory


@pytest.fixture(autouse=True)
def state_directory(monkeypatch, tmp_path_factory):
    """Keeps each test's tool pins and private indexes out of the user's home directory."""
    directory = tmp_path_factory.getbasetemp() / f"state-{uuid.uuid4().hex}"
    monkeypatch.setenv("XDG_STATE_HOME", str(directory))
    return directory / "ardor"


@pytest.fixture
def web():
    with SimulatedWeb() as web:
        yield web


@pytest.fixture
def acme(web):
    return web.add_site("acme.example")


@pytest.fixture(scope="session")
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def new_database(request, tmp_path_factory):
    """A factory of URLs of empty databases. The test runs on SQLite and on PostgreSQL."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").create_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/ardor.db"


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def example_server(tmp_path_factory):
    """A server with the example catalog and the real model. Tests do not change its entries."""
    with run_server(tmp_path_factory.mktemp("example"), EXAMPLE_CATALOG) as server:
        yield server
