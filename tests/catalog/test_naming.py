"""Entry names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.catalog.identifier import is_v09_identifier
from ardor.catalog.naming import create_slug, mint_identifier


@given(st.text(min_size=1))
def test_slug_of_any_name_is_a_valid_identifier_segment(name):
    assert is_v09_identifier(f"urn:air:acme.example:{create_slug(name)}")


def test_slugs_of_non_latin_names_stay_distinct():
    assert create_slug("Café Crème") == "cafe-creme"
    assert create_slug("天气 API") != create_slug("地图 API")


@pytest.mark.parametrize(
    ("name", "media_type", "expected"),
    [
        ("example.acme/pager", media.MCP, "pager:mcp"),
        ("io.github.ana/pager", "application/mcp-server+json", "io.github.ana.pager:mcp"),
        ("Release: Notes", "application/agent-skills+zip", "release-notes:skill"),
        ("Sales 2026", "text/csv", "sales-2026"),
    ],
)
def test_minted_identifier_is_lowercase_name_then_kind(name, media_type, expected):
    assert mint_identifier("Acme.Example", name, media_type) == f"urn:air:acme.example:{expected}"


@given(st.text(alphabet=st.sampled_from("aZ9:/.%_- é表")))
def test_minted_identifier_has_exactly_one_name_and_one_kind(name):
    identifier = mint_identifier("acme.example", name, media.MCP)
    assert is_v09_identifier(identifier)
    assert identifier.split(":")[4:] == ["mcp"]
