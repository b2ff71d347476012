"""Plans the installation and the removal of a pinned resource. Planning changes no file."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ardor.catalog import media
from ardor.catalog.identifier import parse_identifier
from ardor.client.client_config import McpClient, read_client_config
from ardor.client.config_file import ConfigFile
from ardor.client.lock_file import InstalledServer, LockFile, Pin
from ardor.client.pin_contents import format_names
from ardor.client.resource import Report, validate_endpoint
from ardor.client.server_card import (
    build_server_config,
    get_server_name,
    has_remote,
    is_imported_command,
)
from ardor.client.server_install import InstallOptions, ServerPlan, has_same_target
from ardor.client.skills import (
    INSTALL_RECORD_FILE,
    Skill,
    find_installed_files,
    read_skill,
    remove_skill,
)
from ardor.errors import HostUnreachable, InvalidArgument
from ardor.net.fetcher import Fetcher


class PlannedWrite(NamedTuple):
    """A change to `path` that is described to the user, and applied only after approval."""

    path: Path
    description: str
    apply: Callable[[], object]


@dataclass
class Plan:
    writes: list[PlannedWrite] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)
    """A label and a line for each further fact that the user should know."""
    urls: list[str] = field(default_factory=list)
    """The URLs that the configured servers call."""

    async def check_addresses(self, fetcher: Fetcher) -> None:
        """Run the address check on `urls`. Raises `FetchRefused` if one fails it."""
        for url in dict.fromkeys(self.urls):
            try:
                await validate_endpoint(url, fetcher)
            except HostUnreachable as error:
                note = f"the address of {url} is unknown, so it was not checked: {error}"
                self.notes.append(("Unchecked", note))

    def apply_writes(self) -> None:
        for write in self.writes:
            write.apply()


class InstallPlanner:
    """Plans pinning the resource in `report`, and updating each copy that `lock_file` records."""

    def __init__(self, report: Report, lock_file: LockFile, options: InstallOptions) -> None:
        self._report, self._lock_file, self._options = report, lock_file, options
        self._previous = lock_file.pins.get(report.identifier)
        self._servers = list(self._previous.servers) if self._previous else []
        self._skill_paths = list(self._previous.skills) if self._previous else []
        self._new_skill_parent: Path | None = None
        self._plan = Plan()

    def add_server(
        self, path: Path, client: McpClient | None, name: str | None, package: bool | None
    ) -> None:
        """Also configure the server in the file `path`.

        If `package` is None, an earlier choice applies, or else the server's URL or, for an
        imported stdio server, its command.
        """
        report = self._report
        if report.type != media.MCP:
            raise InvalidArgument(f"--mcp-config is for an MCP server, and this is {report.type}")
        if name is not None and not (name.strip() and name.isprintable()):
            raise InvalidArgument("--name must be one line of text")
        stored_path = self._lock_file.format_path(path)
        in_file = (server for server in self._servers if server.path == stored_path)
        if server := next((server for server in in_file if name in (None, server.name)), None):
            self._servers.remove(server)
        else:
            server = InstalledServer(
                path=stored_path,
                client=ConfigFile(path, client).client,
                name=name or self._find_unrecorded_name(path, client) or get_server_name(report),
                package=is_imported_command(report),
            )
            if self._servers:  # The choices for another client apply to this one too.
                other = self._servers[0]
                server = replace(
                    other, path=server.path, client=server.client, name=name or other.name, table={}
                )
        package = server.package if package is None else package
        if not (package or has_remote(report)) and report.artifact.document.get("packages"):
            raise InvalidArgument(
                "the server's card names no URL; pass --package to run its package on this machine"
            )
        self._servers.append(replace(server, client=client or server.client, package=package))

    def add_skill(self, parent: Path) -> None:
        """Also write the skill under the directory `parent`."""
        if self._report.type not in media.SKILL_PACKAGINGS:
            raise InvalidArgument(f"--skills is for a skill, and this is {self._report.type}")
        self._new_skill_parent = parent

    def build_plan(self) -> Plan:
        """Return the writes. There are none if the files and the pin are current.

        Raises `InvalidArgument` if a write would lose content and `options.replace` is not set.
        """
        servers = [self._plan_server(server) for server in self._servers]
        pin = replace(
            Pin.from_report(self._report), servers=tuple(servers), skills=self._plan_skills()
        )
        if self._previous and self._previous.digest == pin.digest and not pin.tools:
            pin = replace(pin, tools=self._previous.tools)  # They were pinned on a connection.
        previous = self._previous
        # Both fields follow from the digest, so their absence alone is no reason to write.
        if (
            not previous
            or replace(pin, tools=previous.tools, contents=previous.contents) != previous
        ):
            path, identifier = self._lock_file.path, self._report.identifier
            self._add_write(
                path, f"a pin in {path}", lambda: LockFile(path).save_pin(identifier, pin)
            )
        return self._plan

    def _find_unrecorded_name(self, path: Path, client: McpClient | None) -> str:
        """Return the name of this server in `path`, if it was pinned without a record, or ""."""
        if not (self._previous and path.exists()):
            return ""
        pins = self._lock_file.pins.values()
        recorded_names = {server.name for pin in pins for server in pin.servers}
        with suppress(InvalidArgument):
            target = build_server_config(self._report).target
            for server in read_client_config(path, client).servers:
                if server.target == target and server.name not in recorded_names:
                    return server.name
        return ""

    def _plan_server(self, server: InstalledServer) -> InstalledServer:
        path = self._lock_file.parse_path(server.path)
        plan = ServerPlan(self._report, path, server, self._options)
        if plan.is_current:
            return plan.server
        self._plan.urls += [plan.url] if plan.url else []
        description = f"the server {server.name} in {path}, which {plan.describe_effect()}"
        self._add_write(path, description, plan.write_server)
        self._plan.notes += [note for note in plan.iter_notes() if note not in self._plan.notes]
        return plan.server

    def _plan_skills(self) -> tuple[str, ...]:
        """Plan each copy of the skill, and return their paths for the lock file."""
        recorded = [self._lock_file.parse_path(path) for path in self._skill_paths]
        parents = [directory.parent for directory in recorded]
        parents += [self._new_skill_parent] if self._new_skill_parent else []
        if not parents:
            return ()
        skill = read_skill(self._report.content, parse_identifier(self._report.identifier).name)
        format_path = self._lock_file.format_path
        directories = {format_path(parent / skill.name): parent / skill.name for parent in parents}
        for directory in recorded:
            if format_path(directory) not in directories:  # The skill was renamed.
                _plan_skill_removal(self._plan, directory, "the removal of ")
        for stored_path, directory in directories.items():
            is_update = (
                stored_path in self._skill_paths and directory.parent != self._new_skill_parent
            )
            if not skill.is_installed(directory.parent):
                self._plan_skill(skill, directory, is_update=is_update)
        return tuple(directories)

    def _plan_skill(self, skill: Skill, directory: Path, *, is_update: bool) -> None:
        """Plan writing `skill`. If `is_update`, unmodified files need no `replace`."""
        parent = directory.parent
        stale_files = skill.find_stale_files(parent)
        blocking_paths = {*skill.find_conflicts(parent), *stale_files}
        if is_update:
            installed_files = set(find_installed_files(directory))
            blocking_paths = {
                path for path in blocking_paths if not installed_files.issuperset(_list_files(path))
            }
        if blocking_paths and not self._options.replace:
            raise InvalidArgument(
                f"{min(blocking_paths)} was edited or is from another version; use --replace"
            )
        for name in skill.files:
            if not (directory / name).parent.resolve().is_relative_to(directory.resolve()):
                raise InvalidArgument(f"{directory / name} is behind a symlink; remove the symlink")
        description = f"{directory}: {format_names(skill.files)}"
        if stale_files:
            stale_names = (str(path.relative_to(directory)) for path in stale_files)
            description += f"; removing {format_names(stale_names)}"
        self._add_write(directory, description, partial(skill.write, parent))

    def _add_write(self, path: Path, description: str, apply: Callable[[], object]) -> None:
        self._plan.writes.append(PlannedWrite(path, description, apply))


def plan_removal(lock_file: LockFile, identifier: str) -> Plan:
    """Plan removing the pin `identifier` and what it installed, except what the user changed."""
    plan, pin = Plan(), lock_file.pins[identifier]
    for server in pin.servers:
        path = lock_file.parse_path(server.path)
        description = f"the server {server.name} in {path}"
        existing = ConfigFile(path, server.client).get_server(server.name)
        if has_same_target(existing, server.table):
            plan.writes.append(
                PlannedWrite(path, description, partial(_remove_server, path, server))
            )
        elif existing is not None:
            plan.notes.append(("Kept", f"{description}, whose URL or command was edited"))
    for stored_path in pin.skills:
        _plan_skill_removal(plan, lock_file.parse_path(stored_path))
    if not (pin.servers or pin.skills):
        plan.notes.append(("Kept", "any server or skill files, because the pin records none"))
    plan.writes.append(
        PlannedWrite(
            lock_file.path,
            f"the pin of {identifier} in {lock_file.path}",
            lambda: LockFile(lock_file.path).remove_pin(identifier),
        )
    )
    return plan


def _remove_server(path: Path, server: InstalledServer) -> None:
    ConfigFile(path, server.client).remove_server(server.name)


def _plan_skill_removal(plan: Plan, directory: Path, prefix: str = "") -> None:
    if not directory.is_dir():
        return
    installed_paths = {*find_installed_files(directory), directory / INSTALL_RECORD_FILE}
    files = _list_files(directory)
    kept_names = [str(path.relative_to(directory)) for path in files if path not in installed_paths]
    if kept_names:
        note = f"{format_names(kept_names)} in {directory}, which were edited or added"
        plan.notes.append(("Kept", note))
    description = f"{prefix}the skill in {directory}"
    plan.writes.append(PlannedWrite(directory, description, partial(remove_skill, directory)))


def _list_files(path: Path) -> list[Path]:
    """Return the files under the directory `path`, or `path` itself if it is not a directory."""
    return [child for child in path.rglob("*") if not child.is_dir()] if path.is_dir() else [path]
