"""The publishing manual and the pre-commit hooks match the code."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import yaml

from ardor.catalog.findings import FindingType
from ardor.catalog.spec_checks import SPEC_ERROR_CODES
from ardor.publish.project import Project, ResourceConfig

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/publishing.md").read_text(encoding="utf-8")


def extract_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def iter_finding_types():
    for file in (ROOT / "src/ardor").rglob("*.py"):
        if "FindingType(" in file.read_text(encoding="utf-8"):
            name = ".".join(file.relative_to(ROOT / "src").with_suffix("").parts)
            members = vars(import_module(name)).values()
            yield from (member for member in members if isinstance(member, FindingType))


def test_findings_page_lists_every_code_once_with_its_severity():
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    documented = re.findall(r"^\| `([^`]+)` \| (\w+) \| \S", page, re.MULTILINE)
    assert sorted(documented) == sorted(
        (code, "error" if code in SPEC_ERROR_CODES else severity)
        for code, severity, _ in set(iter_finding_types())
    )


def test_publishing_page_documents_every_project_key():
    keys = {*Project.model_fields, *ResourceConfig.model_fields} - {"defaults", "resources"}
    assert [key for key in keys if f"`{key}`" not in GUIDE] == []


def run_command(repo, command):
    result = repo.run_ardor(*shlex.split(command.replace("~/", ""), comments=True)[1:])
    assert result.code == 0, (command, result)


def test_quick_start_commands_and_pre_commit_hooks_pass(repo):
    for command in extract_code_blocks("sh")[0].splitlines():
        run_command(repo, command)
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_bytes())
    [hook_repository] = yaml.safe_load(extract_code_blocks("yaml")[1])["repos"]
    assert [hook["id"] for hook in hooks] == [hook["id"] for hook in hook_repository["hooks"]]
    for hook in hooks:
        files = [
            f"site/{name}"
            for name in repo.read_output()
            if re.search(hook.get("files", "^$"), name)
        ]
        run_command(repo, " ".join([hook["entry"], *files]))


def test_ci_workflow_uploads_the_well_known_directory():
    steps = yaml.safe_load(extract_code_blocks("yaml")[0])["jobs"]["deploy"]["steps"]
    [upload] = [step for step in steps if "upload-pages-artifact" in step.get("uses", "")]
    assert int(upload["uses"].rpartition("@v")[2]) >= 5
    assert upload["with"]["include-hidden-files"] is True


def test_ci_workflow_commands_pass_on_the_example_project(repo, web, monkeypatch):
    web.add_site("acme.example")
    repo.write_files({"ardor.toml": web.toml})
    monkeypatch.setenv("ARDOR_CONFIG", "ardor.toml")
    repo.write_files({"ardor-catalog.toml": extract_code_blocks("toml")[0]})
    key = (repo.directory / repo.generate_key()).read_text()
    for job in yaml.safe_load(extract_code_blocks("yaml")[0])["jobs"].values():
        for step in (step for step in job["steps"] if step.get("run", "").startswith("ardor")):
            monkeypatch.setenv("ARDOR_SIGNING_KEY", key if "env" in step else "")
            run_command(repo, step["run"])
    assert repo.read_entries().keys() == {"ops.pager:mcp", "pdf-forms:skill"}
    assert "signature" in repo.read_catalog()
