import pytest

from ardor.catalog.identifier import get_key_publisher, is_publisher_identity, parse_identifier
from ardor.errors import InvalidArgument


@pytest.mark.parametrize(
    "text",
    [
        "https://Registry.example/ids/7?a=%2f#b",
        "urn:uuid:6e8bc430-9c3a-11d9-9669-0800200c9a66",
        "urn:example:acme.example:pager",
        "did:web:acme.example",
        "tag:acme.example,2026:pager",
        "x:y",
    ],
)
def test_any_absolute_uri_is_an_opaque_identifier_without_a_publisher(text):
    identifier = parse_identifier(text)
    assert identifier.text == identifier.key == text
    assert identifier.publisher == get_key_publisher(identifier.key) == ""
    assert identifier.components is None


@pytest.mark.parametrize(
    "text",
    [
        *("", "pager", "/ids/7", "x:", "1x:y", "x:a b", "x:a\n", "x:%zz", "x:<a>", "x:é"),
        *("urn:air:acme.example", "urn:air:acme.example:", "URN:AIR:localhost:x"),
        *("urn:air:acme.example.:x", "urn:air:acme%2Eexample:x", "urn:air:ac\u00adme.example:x"),
    ],
)
def test_malformed_identifier_is_rejected(text):
    with pytest.raises(InvalidArgument):
        parse_identifier(text)


@pytest.mark.parametrize(
    ("name", "expected_components"),
    [("ops/pager", ("ops/pager", "")), ("ops/pager:mcp", ("ops/pager", "mcp")), ("a:b:c", None)],
)
def test_colons_separate_the_name_and_the_kind(name, expected_components):
    assert parse_identifier(f"urn:air:acme.example:{name}").components == expected_components


def test_kind_case_and_percent_encoding_distinguish_identifiers():
    names = ["a", "A", "a:skill", "a:Skill", "a%2f", "a%2F", "a/"]
    texts = [f"urn:air:acme.example:{name}" for name in names]
    assert [parse_identifier(text).key for text in texts] == texts


@pytest.mark.parametrize(
    ("publisher", "contributor", "is_aligned"),
    [
        ("acme.com", "spiffe://acme.com/ns/prod/sa/weather", True),
        ("Acme.com", "did:web:acme.com", True),
        ("acme.com", "https://ACME.com:8443/keys", True),
        ("acme.com", "spiffe://prod.acme.com/ns/prod/sa/weather", False),
        ("prod.acme.com", "did:web:acme.com", False),
        ("acme.com", "spiffe://acme.com.evil.example/a", False),
        ("acme.com", "https://acme.com@evil.example/", False),
        ("xn--bcher-kva.example", "https://Bücher.example/", True),
        ("xn--bcher-kva.example", "did:web:b%C3%BCcher.example", True),
        ("bücher.example", "did:web:xn--bcher-kva.example", True),
        ("fass.example", "https://faß.example/", False),
    ],
)
def test_contributor_aligns_only_with_equal_a_labels(publisher, contributor, is_aligned):
    identifier = parse_identifier(f"urn:air:{publisher}:weather")
    assert is_publisher_identity(contributor, identifier) is is_aligned
    assert identifier.text == f"urn:air:{publisher}:weather"


@pytest.mark.parametrize("contributor", ["did:web:acme.com", "https://", "did:key:z6Mk", ""])
def test_no_contributor_aligns_with_an_identifier_without_a_publisher(contributor):
    assert not is_publisher_identity(contributor, parse_identifier("https://acme.com/weather"))
