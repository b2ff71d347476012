"""Build, sign, host, crawl and search, with the real command, registry and TLS."""

import shutil

from ardor.catalog.skill_index import SKILL_INDEX_PATH
from tests.support.artifacts import SKILL
from tests.support.commands import run_server
from tests.support.repository import Repository
from tests.support.web import SimulatedWeb

PAGER = "urn:air:acme.example:mcp:pager"


def test_built_catalog_is_searchable_and_a_modified_artifact_is_excluded(tmp_path):
    repo = Repository(tmp_path / "repository")
    repo.build_site("--key", repo.generate_key())
    with SimulatedWeb() as web:
        acme = web.add_site("acme.example")
        for name, content in repo.read_output().items():
            acme.put_page(f"/{name}", content)
        repo.write_files({"ardor.toml": web.toml})
        for command in (["validate", "--strict"], ["verify"]):
            result = repo.run_ardor(*command, "acme.example", "--config", "ardor.toml")
            assert result.code == 0, result
        for target in ("acme.example", "site"):
            report_text = repo.run_ardor("validate", target, "--config", "ardor.toml").out
            assert "[queries-missing]" in report_text
            assert "ai-catalog.json" not in report_text

        with run_server(tmp_path / "registry", "acme.example", config=web.toml) as registry:

            def refresh_and_search(text):
                assert registry.run_ardor("sources", "refresh").returncode == 0
                return {
                    result["identifier"]: result["ardor"]
                    for result in registry.search_entries(text)
                }

            checks = refresh_and_search("wake the engineer on call")[PAGER]
            assert (checks["signature"], checks["authority"]) == ("valid", "origin")
            assert checks["digest"] == "matches"
            result = repo.run_ardor("validate", registry.url, "--strict")
            assert result.code == 0, result

            path = repo.read_entries()["mcp:pager"]["url"].removeprefix(acme.origin)
            acme.put_page(path, acme.pages[path].content.replace(b"mcp.acme", b"mcp.acne"))
            assert PAGER not in refresh_and_search("wake the engineer on call")
            assert "urn:air:acme.example:agent:rail-agent" in refresh_and_search(
                "book a train ticket"
            )


def test_pins_of_a_catalog_and_of_a_skill_index_survive_a_new_version(tmp_path, monkeypatch):
    repo = Repository(tmp_path / "repository", {"SKILL.md": SKILL, "data/fields.txt": "first"})
    consumer = Repository(tmp_path / "consumer", {"README.md": ""})
    with SimulatedWeb() as web:
        acme, other = web.add_site("acme.example"), web.add_site("other.example")

        def publish_site():
            repo.build_site()
            acme.pages.clear()
            for name, content in repo.read_output().items():
                acme.put_page(f"/{name}", content)

        def run_consumer(*args):
            result = consumer.run_ardor(*args, "--config", "ardor.toml")
            assert result.code == 0, result

        publish_site()
        notes = "---\nname: notes\ndescription: Takes notes.\n---\n"
        skill = {"name": "notes", "url": other.put_page("/notes.md", notes)}
        other.put_page(SKILL_INDEX_PATH, {"skills": [skill]})
        consumer.write_files({"ardor.toml": web.toml})
        arguments = ("acme.example", "other.example", "--keyword-only")
        with run_server(tmp_path / "registry", *arguments, config=web.toml) as registry:
            monkeypatch.setenv("ARDOR_REGISTRY", registry.url)
            for name in ("acme.example:skill:pdf-forms", "other.example:notes:skill"):
                run_consumer("add", f"urn:air:{name}", "--yes", "--skills", "skills")
            repo.write_files(
                {"SKILL.md": SKILL.replace("1.10", "2.0"), "data/fields.txt": "second"}
            )
            publish_site()
            assert registry.run_ardor("sources", "refresh").returncode == 0
            shutil.rmtree(consumer.directory / "skills")
            run_consumer("lock", "check")
            run_consumer("install", "--yes")
    assert (consumer.directory / "skills/pdf-forms/data/fields.txt").read_text() == "first"
    assert (consumer.directory / "skills/notes/SKILL.md").read_text() == notes
