"""Reading skill archives, and writing skills to disk."""

import io
import json
import re
import stat
import tarfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ardor.catalog.entry import compute_digest
from ardor.client.skills import (
    INSTALL_RECORD_FILE,
    MAX_UNPACKED_BYTES,
    Skill,
    SkillFile,
    read_skill,
)
from ardor.errors import InvalidArgument
from tests.support.artifacts import SKILL


def create_zip(*files, link=False):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, warnings.catch_warnings(action="ignore"):
        archive.writestr("SKILL.md", SKILL)
        for name, content in files:
            member = zipfile.ZipInfo(name)
            member.external_attr = ((stat.S_IFLNK if link else stat.S_IFREG) | 0o4755) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def create_tar(*files, link=False):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in [("./SKILL.md", SKILL.encode()), *files]:
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o4755
            if link and name != "./SKILL.md":
                member.type, member.linkname, member.size = tarfile.SYMTYPE, "../outside", 0
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


for_each_archive_format = pytest.mark.parametrize("create_archive", [create_zip, create_tar])


@for_each_archive_format
def test_writing_a_skill_keeps_unrelated_files(create_archive, tmp_path):
    skill = read_skill(create_archive(("scripts/fill.sh", b"true")))
    directory = skill.write(tmp_path)
    assert (directory / "scripts/fill.sh").stat().st_mode & 0o4100 == 0o100
    (directory / "notes.md").write_text("mine")
    (directory / "SKILL.md").write_text("edited")
    assert skill.find_conflicts(tmp_path) == [directory / "SKILL.md"]
    skill.write(tmp_path)
    assert (skill.find_conflicts(tmp_path), (directory / "notes.md").read_text()) == ([], "mine")
    assert [path.name for path in tmp_path.iterdir()] == ["pdf-forms"]


def test_new_version_removes_only_unmodified_installed_files(tmp_path):
    directory = tmp_path / "pdf-forms"
    directory.mkdir()
    for name in ("mine", "same"):
        (directory / name).write_text("x")
    names = ("old/deep/run.sh", "edited", "same", "grows")
    read_skill(create_zip(*((name, b"x") for name in names))).write(tmp_path)
    (directory / "edited").write_text("by the user")
    newer = read_skill(create_zip(("grows/up", b"x")))
    assert newer.find_stale_files(tmp_path) == [directory / "old/deep/run.sh", directory / "grows"]
    newer.write(tmp_path)
    remaining_paths = {str(path.relative_to(directory)) for path in directory.rglob("*")}
    assert remaining_paths == {
        INSTALL_RECORD_FILE,
        "SKILL.md",
        "mine",
        "same",
        "edited",
        "grows",
        "grows/up",
    }


def test_install_record_cannot_be_forged_or_remove_outside_files(tmp_path):
    with pytest.raises(InvalidArgument, match="unsafe path"):
        read_skill(create_zip((INSTALL_RECORD_FILE.upper(), b"{}")))
    skill, outside = read_skill(create_zip()), tmp_path / "outside"
    directory = skill.write(tmp_path)
    outside.write_text("x")
    (directory / "link").symlink_to(tmp_path)
    names = ("../outside", str(outside), "link/outside", "\0")
    (directory / INSTALL_RECORD_FILE).write_text(
        json.dumps(dict.fromkeys(names, compute_digest(b"x")))
    )
    skill.write(tmp_path)
    assert outside.exists()


@for_each_archive_format
@pytest.mark.parametrize(
    "name",
    [
        "../x",
        "a/../../x",
        "/x",
        "C:x",
        "a\\..\\x",
        ".git/config",
        "scripts/NUL.txt",
        "com1",
        "NUL.txt",
        "a\nb",
        "skill.MD",
        "SKILL.md/x",
    ],
)
def test_unsafe_path_rejects_the_whole_archive(create_archive, name):
    with pytest.raises(InvalidArgument, match=r"unsafe path|same path"):
        read_skill(create_archive((name, b"x")))


@for_each_archive_format
def test_symlinks_decompression_bombs_and_damaged_archives_are_rejected(create_archive):
    for archive, fragment in [
        (create_archive(("link", b"../outside"), link=True), "not a plain file"),
        (create_archive(("zeros", bytes(MAX_UNPACKED_BYTES + 1))), "at most"),
        (create_archive()[:60], "damaged"),
    ]:
        with pytest.raises(InvalidArgument, match=fragment):
            read_skill(archive)


@given(st.text("./\\a:~ ", min_size=1, max_size=8))
def test_accepted_paths_stay_within_the_skill_directory(name):
    with suppress(InvalidArgument):
        for path in read_skill(create_tar((name, b""))).files:
            assert Path("/skill") in Path("/skill", path).resolve().parents


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pdf-forms", r"pdf-forms"),
        ("Fill PDF Forms", r"fill-pdf-forms"),
        ("fill_forms.v2", r"fill-forms-v2"),
        ("Résumé", r"resume"),
        ("../forms", r"forms"),
        ("nul", r"nul-[0-9a-f]{8}"),
        ("pdf 表单", r"pdf-[0-9a-f]{8}"),
        ("формы", r"skill-[0-9a-f]{8}"),
        ("a" * 70, r"a{55}-[0-9a-f]{8}"),
        ("", r"default"),
    ],
)
def test_skill_is_written_unchanged_to_a_directory_with_a_safe_name(tmp_path, name, expected):
    content = SKILL.replace("pdf-forms", json.dumps(name, ensure_ascii=False)).encode()
    directory = read_skill(content, "default").write(tmp_path)
    assert re.fullmatch(expected, str(directory.relative_to(tmp_path)))
    assert (directory / "SKILL.md").read_bytes() == content


def test_names_without_ascii_letters_get_different_directories():
    skills = [read_skill(SKILL.replace("pdf-forms", name).encode()) for name in ("表单", "表格")]
    assert skills[0].name != skills[1].name


@pytest.mark.parametrize("is_executable", [False, True])
def test_new_version_changes_the_executable_bit(tmp_path, is_executable):
    Skill("forms", {"run": SkillFile(b"\0\r\n", not is_executable)}).write(tmp_path)
    skill = Skill("forms", {"run": SkillFile(b"\0\r\n", is_executable)})
    assert not skill.is_installed(tmp_path)
    path = skill.write(tmp_path) / "run"
    assert (path.read_bytes(), bool(path.stat().st_mode & 0o100)) == (b"\0\r\n", is_executable)
    assert skill.is_installed(tmp_path)


def test_script_in_an_archive_without_modes_is_executable():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("SKILL.md", SKILL)
        archive.writestr("run.sh", "#!/bin/sh")
        for member in archive.filelist:
            member.external_attr = 0x20  # The MS-DOS archive attribute.
    files = read_skill(buffer.getvalue()).files
    assert (files["SKILL.md"].executable, files["run.sh"].executable) == (False, True)


def test_install_record_is_not_written_through_a_symlink(tmp_path):
    target, directory = tmp_path / "settings.json", tmp_path / "skills/notes"
    target.write_text('{"theme": "dark"}')
    directory.mkdir(parents=True)
    (directory / INSTALL_RECORD_FILE).symlink_to(target)
    Skill("notes", {"SKILL.md": SkillFile(b"text")}).write(directory.parent)
    assert target.read_text() == '{"theme": "dark"}'
    assert list(json.loads((directory / INSTALL_RECORD_FILE).read_text())) == ["SKILL.md"]
