"""Which files in a repository `ardor init` and `ardor build` treat as inputs."""

import tomllib

import pytest

from tests.support.artifacts import CARD, SKILL
from tests.support.repository import Repository

AGENT_FILE = "---\nname: skill-auditor\ndescription: Audits skills.\n---\n"
BUNDLE = {"manifest_version": "0.3", "name": "pager-bundle", "tools": [{"name": "page"}]}


def run_init(repo, *args):
    """Return the result, and the names in the project file."""
    result = repo.run_ardor("init", "--publisher", "acme.example", *args)
    file = repo.directory / "ardor-catalog.toml"
    resources = tomllib.loads(file.read_text()).get("resources", []) if file.exists() else []
    return result, [resource["name"] for resource in resources]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("settings.json", '// editor\n{"tabs": 2,}'),
        ("card.template.json", '{"remotes": {{ remotes }}}'),
        ("blank.json", ""),
        ("events.json", '{"a": 1}\n{"a": 2}'),
        ("workspace.json", {"name": "monorepo", "packages": ["apps/*"]}),
        ("assistant.json", {"name": "helper", "tools": ["read", "write"]}),
        ("application.yml", "swagger:\n  enabled: true\n---\nport: 80"),
        ("skill-auditor.agent.md", AGENT_FILE),
        ("agents/skill-auditor.md", AGENT_FILE),
        ("docs/skills.md", "---\nlayout: {{ page }}\n---\n"),
        ("bundle/manifest.json", BUNDLE),
    ],
)
def test_other_files_are_skipped_by_init_and_build(tmp_path, name, content):
    repo = Repository(tmp_path, {"server.json": CARD, name: content})
    repo.build_site()
    assert list(repo.read_entries()) == ["mcp:pager"]
    result, names = run_init(repo)
    assert (result.code, result.err, names) == (0, "", ["pager:mcp"])


def test_bundle_manifest_without_a_card_is_an_input(tmp_path):
    assert run_init(Repository(tmp_path, {"manifest.json": BUNDLE}))[1] == ["pager-bundle:mcp"]


def test_damaged_card_with_another_name_is_a_note_in_init(tmp_path):
    repo = Repository(tmp_path, {"server.json": CARD, "tests/cut.json": '{"remotes": ['})
    result, names = run_init(repo)
    assert (result.code, names) == (0, ["pager:mcp"])
    assert "tests/cut.json: the JSON is malformed" in result.err


def test_malformed_server_json_fails_init_until_it_is_excluded(tmp_path):
    repo = Repository(tmp_path, {"server.json": CARD, "fixtures/server.json": "{"})
    result, _ = run_init(repo)
    assert result.code == 1 and "fixtures/server.json" in result.err and "--exclude" in result.err
    assert run_init(repo, "--exclude", "fixtures")[1] == ["pager:mcp"]
    repo.build_site()


def test_skipped_hidden_skill_directory_is_named(tmp_path):
    repo = Repository(tmp_path, {".claude/skills/forms/SKILL.md": SKILL})
    assert ".claude/skills" in repo.build_site(code=1).err
    assert ".claude/skills" in run_init(repo)[0].err
    repo.build_site(paths=[".claude/skills"])


@pytest.mark.parametrize("target", ["../store/forms", "../store"])
def test_symlinked_skill_directory_is_built_with_its_files(tmp_path, target):
    repo = Repository(tmp_path, {"store/forms/SKILL.md": SKILL, "store/forms/a.txt": "a"})
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills/link").symlink_to(target)
    (tmp_path / "skills/cycle").symlink_to(".", target_is_directory=True)
    for paths in (["skills"], ["skills/link"], ["."]):
        repo.build_site(paths=paths)
        assert repo.read_artifact("skill:pdf-forms").suffix == ".zip"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("description: Sort mail. Use when: asked", "Sort mail. Use when: asked"),
        (
            "description: Sort mail.\n  Triggers: inbox,\n\n  spam",
            "Sort mail. Triggers: inbox, spam",
        ),
        ('description: "Sort" means file', '"Sort" means file'),
        ("description: [beta] Sorts mail 📬", "[beta] Sorts mail 📬"),
        ("description: `sort` for mail", "`sort` for mail"),
        ("description: >\n  Use when: asked\nargument-hint: [from] [to]", "Use when: asked"),
        ("description: Sorts\nmetadata:\n  note: see: docs\n  version: 1.10", "Sorts"),
    ],
)
def test_front_matter_that_agents_accept_is_built_and_installable(tmp_path, lines, expected):
    repo = Repository(tmp_path, {"mail/SKILL.md": f"---\nname: mail\n{lines}\n---\nSort it.\n"})
    assert "will not install" not in repo.build_site().err
    entry = repo.read_entries()["skill:mail"]
    assert entry["description"] == expected
    assert entry.get("version") == ("1.10" if "version" in lines else None)
