"""The registry's own well-known documents conform to ARD v1.0."""

import rfc8785
from starlette.testclient import TestClient

from ardor.publish.validation import validate_bytes
from ardor.server.app import create_app
from tests.support.artifacts import CARD
from tests.support.manifests import ABSENT, create_entry
from tests.support.registry import RegistryDriver
from tests.support.signing import Signer
from tests.support.web import AI_CATALOG, ARD


def test_well_known_documents_are_conforming_catalogs(tmp_path):
    entries = [
        create_entry("pager", version="1.0.0"),
        create_entry("pager"),
        create_entry("ops/wiki"),
        create_entry("large", metadata={"id": 2**60}),
        create_entry("nested", metadata={"limits": {"rate": 1}}),
        create_entry("untyped", type="mcp"),
    ]
    with (
        RegistryDriver(tmp_path) as driver,
        TestClient(create_app(driver.registry), "http://localhost") as client,
    ):
        driver.add_catalog_file("public", *entries, publish=True)
        for path, expected_names in ((ARD, ["ops/wiki", "pager"]), (AI_CATALOG, ["pager"])):
            response = client.get(path)
            assert response.headers["content-type"] == "application/ai-catalog+json"
            assert rfc8785.dumps(response.json())
            assert not validate_bytes(response.content, path).errors
            identifiers = [entry["identifier"] for entry in response.json()["entries"][1:]]
            assert identifiers == [f"urn:air:acme.example:{name}" for name in expected_names]


def test_signed_entry_is_republished_without_its_resolved_version(tmp_path):
    entry = create_entry("pager", url=ABSENT, data=CARD | {"version": "1.2.0"})
    entry = Signer("acme.example").sign_whole_entry(entry)
    with (
        RegistryDriver(tmp_path, fetch={"offline": True}) as driver,
        TestClient(create_app(driver.registry), "http://localhost") as client,
    ):
        driver.add_catalog_file("public", entry, publish=True)
        assert driver.list_names() == {"pager@1.2.0"}
        assert client.get(ARD).json()["entries"][1:] == [entry]
