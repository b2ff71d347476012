"""Writing and crawling `/.well-known/agent-skills/index.json`."""

import json

import pytest

from ardor.catalog.entry import compute_digest
from ardor.catalog.skill_index import SKILL_INDEX_PATH
from tests.support.artifacts import SKILL
from tests.support.repository import Repository
from tests.support.web import create_entry

pytestmark = pytest.mark.anyio

ACME = "acme.example"
SCHEMA_URL = "https://schemas.agentskills.io/discovery/0.2.0/schema.json"
LISTED_SKILL = {
    "name": "pdf-forms",
    "type": "skill-md",
    "description": "Fill in PDF forms and check them.",
    "url": "pdf-forms/SKILL.md",
    "digest": compute_digest(SKILL.encode()),
}


def publish_index(site, *skills, root=None):
    site.put_page("/.well-known/agent-skills/pdf-forms/SKILL.md", SKILL)
    root = {"$schema": SCHEMA_URL} if root is None else root
    site.put_page(SKILL_INDEX_PATH, {**root, "skills": list(skills)})


async def test_site_with_only_an_index_is_crawled_with_origin_authority(track_source, acme):
    publish_index(
        acme, LISTED_SKILL, {**LISTED_SKILL, "name": "a", "type": "future"}, {"name": "b"}
    )
    source = track_source(ACME)
    assert await source.crawl_authorities() == {"pdf-forms:skill": "origin"}
    assert source.entries["pdf-forms:skill"].verdict.digest == "matches"
    assert [finding.message for _, finding in source.last_result.findings] == [
        "skill 2 of the index needs a `name`, one `url` and its `digest`"
    ]


async def test_digest_in_the_index_is_verified(track_source, acme):
    publish_index(acme, {**LISTED_SKILL, "digest": compute_digest(b"other")})
    entries = await track_source(ACME).run_crawl()
    assert entries["pdf-forms:skill"].verdict.digest == "mismatch"


async def test_index_without_a_schema_is_read_and_an_unknown_schema_is_not(track_source, acme):
    publish_index(acme, {"name": "pdf-forms", "files": ["SKILL.md"]}, root={})
    assert list(await track_source(ACME).run_crawl()) == ["pdf-forms:skill"]
    publish_index(acme, LISTED_SKILL, root={"$schema": SCHEMA_URL.replace("0.2", "9.0")})
    assert await track_source(ACME).run_crawl() == {}


async def test_damaged_index_keeps_its_skills(track_source, acme):
    publish_index(acme, LISTED_SKILL)
    acme.publish_catalog(create_entry(ACME, "pager"))
    source = track_source(ACME)
    await source.run_crawl()
    acme.put_page(SKILL_INDEX_PATH, '{"skills": [')
    assert (await source.run_crawl()).keys() == {"pager", "pdf-forms:skill"}


async def test_catch_all_page_at_the_index_path_is_not_a_failure(track_source, acme):
    acme.publish_catalog(create_entry(ACME, "pager"))
    acme.put_html(SKILL_INDEX_PATH, "<html>Our app")
    source = track_source(ACME)
    await source.run_crawl()
    assert not [event for event in source.last_result.events if SKILL_INDEX_PATH in event.url]


async def test_built_index_lists_each_skill_and_adds_no_duplicate(track_source, acme, tmp_path):
    files = {"a/SKILL.md": SKILL, "b/SKILL.md": SKILL.replace("pdf-forms", "tax-forms"), "b/x": "x"}
    repo = Repository(tmp_path / "repository", files)
    repo.build_site()
    output, entries = repo.read_output(), repo.read_entries()
    index = json.loads(output[SKILL_INDEX_PATH[1:]])
    assert index["$schema"] == SCHEMA_URL
    assert index["skills"][0] == {**LISTED_SKILL, "url": entries["skill:pdf-forms"]["url"]}
    assert (index["skills"][1]["name"], index["skills"][1]["type"]) == ("tax-forms", "archive")
    for name, content in output.items():
        acme.put_page(f"/{name}", content)
    assert (await track_source(ACME).run_crawl()).keys() == entries.keys()
