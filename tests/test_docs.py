"""The manual covers every command and setting, and has no broken links."""

import re
from pathlib import Path
from typing import get_args

import pytest

from ardor.cli.main import COMMANDS
from ardor.config import Section
from ardor.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}


def iter_setting_keys(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            yield name
            yield from iter_setting_keys(field.annotation)
    for type_argument in get_args(annotation):
        yield from iter_setting_keys(type_argument)


def test_reference_lists_every_command():
    reference = PAGES[ROOT / "docs" / "reference.md"]
    names = [name for section in COMMANDS.values() for name in section]
    assert [name for name in names if f"`ardor {name}" not in reference] == []


def test_manual_mentions_every_setting():
    code = re.findall(r"```.*?```|`[^`\n]+`", "".join(PAGES.values()), re.DOTALL)
    assert set(iter_setting_keys(Settings)) - set(re.findall(r"\w+", " ".join(code))) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            }


def test_every_conformance_row_names_an_existing_test():
    rows = re.findall(r"^\| (?!Section).*", PAGES[ROOT / "docs" / "conformance.md"], re.MULTILINE)
    assert rows
    for row in rows:
        [(name, path)] = re.findall(r"\[`(test_\w+)`\]\(\.\./(tests/[^)]+)\)", row)
        assert f"def {name}(" in (ROOT / path).read_text(), row


def test_readme_serves_only_files_that_a_clone_has():
    arguments = " ".join(re.findall(r"^ardor serve (.*)", PAGES[ROOT / "README.md"], re.MULTILINE))
    paths = re.findall(r"\S+\.json", arguments)
    assert paths
    assert [path for path in paths if not (ROOT / path).is_file()] == []
