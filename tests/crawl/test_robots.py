"""Selection of the robots.txt group that applies to Ardor."""

import pytest

from ardor.crawl.robots import RobotsRules

URL = "https://acme.example/catalog.json"


@pytest.mark.parametrize("field", ["User-agent: ", " user agent ", "USERAGENT :"])
@pytest.mark.parametrize(
    ("token", "is_match"),
    [
        *((token, True) for token in ("Ardor", "ARDOR", "ardor/0.1", "Ardor # bot", "Ardor*", "*")),
        *((token, False) for token in ("a", "Ard", "A*", "dor", "Ardorbot", "Ardor-News", "")),
    ],
)
def test_group_applies_only_if_the_whole_product_token_matches(field, token, is_match):
    rules = RobotsRules(f"{field}{token}\nDisallow: /\nCrawl-delay: 3".encode())
    assert (rules.is_allowed(URL), rules.delay) == (not is_match, 3 * is_match)


def test_prefix_token_does_not_override_the_wildcard_group():
    assert not RobotsRules(b"User-agent: a\nAllow: /\n\nUser-agent: *\nDisallow: /").is_allowed(URL)


def test_group_with_several_tokens_overrides_the_wildcard_group():
    content = b"User-agent: *\nDisallow: /\n\nUser-agent: ardor\nUser-agent: b\nAllow: /"
    assert RobotsRules(content).is_allowed(URL)
