"""Collects inputs for `ardor import` and `ardor build`, asking before any command is started."""

import asyncio
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol

from ardor.catalog import media
from ardor.client.resource import Report
from ardor.client.responses import Result
from ardor.client.server_card import build_server_config
from ardor.config import Limits
from ardor.errors import InvalidArgument
from ardor.net.fetcher import Fetcher
from ardor.net.settings import FetchSettings
from ardor.publish.entries import get_entry_name
from ardor.publish.importers.config_secrets import redact_config
from ardor.publish.importers.server_cards import Candidate, ProbeResult
from ardor.publish.importers.server_lists import (
    PROJECT_CONFIG_PATHS,
    is_server_list,
    read_server_lists,
)
from ardor.publish.inputs import BuildInput, NoInputsError, read_inputs
from ardor.trust.verdict import Verdict

NOT_STARTED = "its command was not started"

_SHELL_SYNTAX = re.compile(r"\$\(|[`;|&<>]")
_SCRIPT_FLAG = re.compile(r"-[a-z]*c|/c|--eval|-command", re.IGNORECASE)


class Interaction(Protocol):
    """The user interface of a collection."""

    def confirm_commands(self, command_lines: Sequence[str]) -> bool:
        """Show `command_lines`, and return True if they may be started."""

    def report_note(self, message: str) -> None: ...

    def track_progress(self, label: str, total: int) -> AbstractContextManager[Callable[..., None]]:
        """Yield a function to call with the number of finished steps, by default one."""


def read_candidates(
    paths: Sequence[Path], publisher: str, limits: Limits, interaction: Interaction
) -> list[Candidate]:
    """Read `paths` for an import, without connecting to anything.

    A directory includes its client configurations. Raises `InvalidArgument` for a bad input.
    """
    list_paths: list[Path] = []
    items: list[BuildInput] = []
    for path in paths:
        if is_server_list(path):
            list_paths.append(path)
            continue
        configs = [path / name for name in PROJECT_CONFIG_PATHS if (path / name).is_file()]
        list_paths += configs
        try:
            items += read_inputs([path], (), limits, is_verbatim=True)
        except NoInputsError:
            if not configs:
                raise
    for item in items:
        if item.omitted_files:
            interaction.report_note(f"{item.source}: omitted {', '.join(item.omitted_files)}")
    lists = read_list_candidates(list_paths, publisher, interaction)
    return remove_duplicates([*lists, *map(_create_card_candidate, items)], publisher)


def read_list_candidates(
    paths: Sequence[Path], publisher: str, interaction: Interaction
) -> list[Candidate]:
    """Return the distinct resources in the client configurations and inventories `paths`."""
    candidates, notes = read_server_lists(paths, publisher)
    for note in notes:
        interaction.report_note(note)
    return remove_duplicates(candidates, publisher)


def read_listed_inputs(
    paths: Sequence[Path], publisher: str, settings: FetchSettings, interaction: Interaction
) -> list[BuildInput]:
    """Return the resources in the lists `paths` for a build, with their tools.

    Raises `InvalidArgument` if a server has neither tools nor a description, because a failure in
    CI must not publish an empty card in place of a complete one.
    """
    results = list_tools(read_list_candidates(paths, publisher, interaction), settings, interaction)
    failures = [(item, error) for item, error in results if error]
    for item, error in failures:
        if not item.resource.description:
            hint = "; pass --yes" if error == NOT_STARTED else ""
            raise InvalidArgument(f"cannot list the tools of {item.source}: {error}{hint}")
        interaction.report_note(f"{item.source}: no tools were listed: {error}")
    return [result.item for result in results]


def remove_duplicates(candidates: Iterable[Candidate], publisher: str) -> list[Candidate]:
    """Drop repeated `candidates`. Raises `InvalidArgument` if two differ and share a name."""

    def get_content(item: BuildInput) -> object:
        return item.content, item.artifact_url, item.resource.model_copy(update={"path": None})

    distinct: dict[tuple[str, str], Candidate] = {}
    for candidate in candidates:
        item, name = candidate.item, get_entry_name(candidate.item, publisher, "name:kind")
        first = distinct.setdefault((name, item.version), candidate).item
        if first is not item and get_content(first) != get_content(item):
            raise InvalidArgument(
                f"{first.source} and {item.source} differ, and would both be "
                f"urn:air:{publisher}:{name}; rename or remove one"
            )
    return list(distinct.values())


def list_tools(
    candidates: Sequence[Candidate],
    settings: FetchSettings,
    interaction: Interaction,
    *,
    connect: bool = True,
) -> list[ProbeResult]:
    """Return the input of each of `candidates`, with the tools of its server if it responds."""
    if not connect:
        return [item.skip_probe() for item in candidates]
    commands = [format_command(item) for item in candidates if item.server and item.server.command]
    is_confirmed = bool(commands) and interaction.confirm_commands(commands)
    indexes = [
        index
        for index, candidate in enumerate(candidates)
        if candidate.server and (is_confirmed or candidate.server.url)
    ]
    results = [item.skip_probe(NOT_STARTED) for item in candidates]

    async def probe_all(on_done: Callable[[], None]) -> list[ProbeResult]:
        from ardor.publish.importers.probing import probe_servers

        async with Fetcher(settings) as fetcher:
            return await probe_servers([candidates[index] for index in indexes], fetcher, on_done)

    if indexes:
        with interaction.track_progress("Listing tools", len(indexes)) as advance:
            for index, result in zip(indexes, asyncio.run(probe_all(advance)), strict=True):
                results[index] = result
    return results


def format_command(candidate: Candidate) -> str:
    """Return the name and command line of `candidate`'s server, with variables for its secrets.

    A value with shell syntax in a script is shown, so that it cannot hide another command.
    """
    if not candidate.server:
        return ""
    config, removed_values = redact_config(candidate.server)
    if any(map(_SCRIPT_FLAG.fullmatch, config.args)):
        names = config.find_variables(*config.args)
        values = {name: removed_values.get(name, "") for name in names}
        scripts = {name: value for name, value in values.items() if _SHELL_SYNTAX.search(value)}
        config = config.substitute_variables(scripts)
    assignments = (f"{name}={shlex.quote(value)} " for name, value in config.env.items())
    return f"{config.name}: {''.join(assignments)}{config.target}"


def _create_card_candidate(item: BuildInput) -> Candidate:
    """Return `item` with its server, if it is an MCP card that has one and lists no tools."""
    if item.artifact.type == media.MCP and not item.artifact.tools:
        # Without operator authority, a card cannot select the user's environment variables.
        entry = {
            "identifier": "urn:air:local.invalid:server",
            "type": media.MCP,
            "ardor": {"authority": "unproven"},
        }
        report = Report(Result(entry), entry, item.content, Verdict(), ())
        with suppress(InvalidArgument):
            name = item.artifact.name.rpartition("/")[2]
            return Candidate(item, build_server_config(report, name))
    return Candidate(item)
