"""Which files `ardor build` publishes with a skill, and their modes."""

import re
import zipfile

import pytest

from ardor.client.skills import read_skill
from tests.support.artifacts import CARD, SKILL
from tests.support.repository import Repository


def create_skill_repository(directory, names, markdown=SKILL):
    return Repository(directory, {"SKILL.md": markdown, **{name: name for name in names}})


def list_published_files(repo):
    with zipfile.ZipFile(repo.read_artifact("skill:pdf-forms")) as archive:
        return sorted(set(archive.namelist()) - {"SKILL.md"})


def test_whole_directory_is_published_without_the_build_output(tmp_path):
    names = ["LICENSE", "engine/__init__.py", "fonts/é/mono.ttf", "office/_rels/.rels", "usage.md"]
    repo = create_skill_repository(tmp_path, [*names, "engine/__pycache__/a.pyc"])
    assert repo.run_ardor("init", "--publisher", "acme.example").code == 0
    (tmp_path / "ardor-catalog.toml").write_text("")
    assert "not published" not in repo.build_site().err
    assert list_published_files(repo) == names
    repo.build_site("--check")


def test_executable_bit_survives_packing_and_installation(tmp_path):
    repo = create_skill_repository(tmp_path / "skill", ["bin/convert", "data.txt"])
    repo.write_files({"run.sh": "#!/bin/sh"})
    (repo.directory / "bin/convert").chmod(0o755)
    repo.build_site()
    installed = read_skill(repo.read_artifact("skill:pdf-forms").read_bytes()).write(tmp_path)
    is_executable = {
        name: bool((installed / name).stat().st_mode & 0o100)
        for name in ("bin/convert", "run.sh", "data.txt")
    }
    assert is_executable == {"bin/convert": True, "run.sh": True, "data.txt": False}


def test_private_files_are_omitted_and_named(tmp_path):
    private_names = [".env", "assets/TLS.PEM", "lib/credentials.json", "scripts/id_rsa"]
    repo = create_skill_repository(tmp_path, [*private_names, "usage.md"])
    assert f"not published with the skill: {', '.join(private_names)}" in repo.build_site().err
    assert list_published_files(repo) == ["usage.md"]


def test_adjacent_card_with_a_secret_is_not_published_unredacted(tmp_path):
    repo = create_skill_repository(tmp_path, ["usage.md"])
    repo.write_files({"server.json": {**CARD, "apiKey": "s3cret"}})
    repo.build_site()
    assert not any(b"s3cret" in content for content in repo.read_output().values())


def test_links_are_copied_only_if_their_target_is_published(tmp_path):
    (tmp_path / "outside.txt").write_text("private")
    repo = create_skill_repository(tmp_path / "skill", ["lib/a.py", ".env"])
    targets = {"b.py": "lib/a.py", "pkg": "lib", "env": ".env", "out": "../outside.txt", "up": ".."}
    for name, target in targets.items():
        (repo.directory / name).symlink_to(target)
    assert "env, out, up" in repo.build_site(paths=["SKILL.md"]).err
    assert list_published_files(repo) == ["b.py", "lib/a.py", "pkg/a.py"]


@pytest.mark.parametrize("marker", [".git/HEAD", "pyproject.toml"])
def test_skill_at_a_repository_root_publishes_only_declared_files(tmp_path, marker):
    names = ["docs/guide.md", "docs/plan.md", "src/app.py", "scripts/fill.sh", "tips.md", ".env"]
    markdown = SKILL + "Read [the guide](docs/guide.md) and tips.md. [up](../x) [root](/etc)"
    repo = create_skill_repository(tmp_path, [marker, *names], markdown)
    assert "not published with the skill: tips.md" in repo.build_site().err
    assert list_published_files(repo) == ["docs/guide.md", "scripts/fill.sh"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("*.log\nout/", ["assets/sample.log", "kept.log", "package.json"]),
        ("forms/", ["assets/sample.log", "kept.log", "out/a.txt", "package.json", "run.log"]),
    ],
)
def test_git_ignored_and_excluded_files_are_omitted(tmp_path, patterns, expected):
    names = ["run.log", "kept.log", "out/a.txt", "assets/sample.log", "package.json", "big.bin"]
    create_skill_repository(tmp_path / "forms", names).write_files({".gitignore": "!kept.log"})
    project = 'exclude = ["*.bin"]'
    repo = Repository(
        tmp_path, {".git/HEAD": "", ".gitignore": patterns, "ardor-catalog.toml": project}
    )
    repo.build_site()
    assert list_published_files(repo) == expected


def test_oversized_skill_fails_and_names_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("ARDOR_LIMITS__ARTIFACT_BYTES", "1000")
    repo = Repository(tmp_path, {"SKILL.md": SKILL, "data/rows.csv": "x" * 900})
    assert "limits.artifact_bytes (1,000)" in repo.build_site(code=1).err


@pytest.mark.parametrize("name", ["Fill Forms", "fill_forms", "forms.v2", "填表", "a" * 80])
def test_skill_with_a_nonstandard_name_is_installable_and_indexed(tmp_path, name):
    repo = Repository(tmp_path, {"SKILL.md": SKILL.replace("pdf-forms", name)})
    assert "will not install" not in repo.build_site().err
    [skill] = repo.read_catalog("agent-skills/index.json")["skills"]
    assert re.fullmatch(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*", skill["name"])
    assert [entry["displayName"] for entry in repo.read_entries().values()] == [name]
