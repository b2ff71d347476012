"""Builds the files of a static site from a project's inputs."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from html import escape
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from urllib.parse import urlsplit

from ardor.catalog import media
from ardor.catalog.entry import Entry, get_lifecycle
from ardor.catalog.findings import Severity
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.manifest import WELL_KNOWN_PATHS
from ardor.catalog.serialization import Json, encode_json
from ardor.catalog.skill_index import build_skill_index
from ardor.catalog.spec_checks import NOT_CANONICALIZABLE, SINGULAR_TRUST_MANIFEST
from ardor.catalog.tools import MAX_TOOLS
from ardor.client.skills import read_skill
from ardor.config import Limits
from ardor.errors import InvalidArgument, format_truncated
from ardor.publish import output
from ardor.publish.entries import assign_names, build_entry, get_artifact_path
from ardor.publish.importers.collection import Interaction, read_listed_inputs
from ardor.publish.importers.server_lists import is_server_list
from ardor.publish.inputs import BuildInput, get_input_file, read_inputs
from ardor.publish.output import OutputFiles
from ardor.publish.previous_versions import PreviousBuild, iter_previous_versions, sort_by_version
from ardor.publish.project import PROJECT_FILE, Project, resolve_destination
from ardor.publish.signing import SigningKey
from ardor.publish.validation import CLAIM_UNBACKED, URL_NOT_PUBLIC, is_public_url, validate_bytes
from ardor.settings import Settings
from ardor.trust.identity import is_authoritative_for

_DISCOVERY_FILE = "ard-discovery.txt"
_SUPPRESSED_NOTE_CODES = (URL_NOT_PUBLIC.code, SINGULAR_TRUST_MANIFEST.code)


@dataclass(frozen=True)
class BuiltSite:
    """A catalog and its artifacts in memory, before signing and writing."""

    publisher: str
    base_url: str
    output_directory: Path
    signature_lifetime: timedelta
    catalog: Json
    inputs: list[BuildInput]
    """The input of each entry, in entry order."""
    artifacts: OutputFiles
    previous_entries: list[Entry]

    def write_output(self, key: SigningKey | None, now: datetime) -> bool:
        """Update the output directory, signing with `key` if given. Return True if it changed."""
        files = self._collect_files(self._encode_catalogs(key, now))
        return output.write_files(self.output_directory, files)

    def check_output(self, key: SigningKey | None, now: datetime, *, signed: bool) -> list[str]:
        """Return the output's drift and, if `signed`, signature problems. `key` is optional."""
        directory = self.output_directory
        if signed and not key:
            catalogs = output.get_reusable_files(self.catalog, directory)
        else:
            catalogs = self._encode_catalogs(key if signed else None, now)
        problems = output.find_drift(directory, self._collect_files(catalogs))
        if signed:
            problems += output.find_signature_problems(
                directory, self.publisher, now, self.signature_lifetime
            )
        return problems

    def format_discovery_hints(self) -> str:
        """Return the `robots.txt` line, link tags and DNS record that point to the catalog."""
        ard_url = f"{self.base_url}/{output.ARD_FILE}"
        ai_catalog_url = f"{self.base_url}/{output.AI_CATALOG_FILE}"
        return (
            f"In https://{self.publisher}/robots.txt:\n"
            f"  Agentmap: {ard_url}\n"
            f"In the <head> of https://{self.publisher}/:\n"
            f'  <link rel="ard" href="{escape(ard_url)}">\n'
            f'  <link rel="ai-catalog" href="{escape(ai_catalog_url)}">\n'
            "In DNS:\n"
            f'  _catalog._agents.{self.publisher}. 3600 IN TXT "url={ard_url}"\n'
        )

    def collect_notes(self, *, signed: bool) -> Iterator[str]:
        """Yield advice for the publisher that does not fail the build."""
        for finding in validate_bytes(encode_json(self.catalog)).findings:
            is_fixed_by_signing = (
                signed and finding.code == CLAIM_UNBACKED.code and "identity" in finding.pointer
            )
            if finding.code not in _SUPPRESSED_NOTE_CODES and not is_fixed_by_signing:
                yield f"{_get_input_source(self.inputs, finding.pointer)}: {finding.message}"
        for item in self.inputs:
            yield from (f"{item.source}: {note}" for note in _collect_input_notes(item))
        yield from self._collect_pin_notes()
        yield from self._collect_hosting_notes(signed)

    def _collect_pin_notes(self) -> Iterator[str]:
        digests = {
            (entry.key, entry.version): entry.document.get("digest")
            for entry in self.previous_entries
        }
        for entry, item in zip(self.catalog["entries"], self.inputs, strict=True):
            if digests.get((entry["identifier"], item.version)) not in (None, entry.get("digest")):
                yield f"{item.source}: it changed without a new version, which breaks its pins"

    def _collect_hosting_notes(self, signed: bool) -> Iterator[str]:
        url_parts, origin = urlsplit(self.base_url), f"https://{self.publisher}"
        is_publisher_host = is_authoritative_for(
            url_parts.hostname or "", parse_identifier(f"urn:air:{self.publisher}:x")
        )
        if not is_public_url(self.base_url):
            yield f"registries do not fetch artifacts from {self.base_url}; use a public HTTPS URL"
        elif url_parts.path or not is_publisher_host:
            yield f"the catalog is not at the root of {origin}: add one of the lines below there"
        if signed and self.base_url != origin:
            did_url = f"{origin}/{output.DID_FILE}"
            yield f"signatures verify only once {output.DID_FILE} is also served at {did_url}"

    def _encode_catalogs(self, key: SigningKey | None, now: datetime) -> OutputFiles:
        if not key:
            content = encode_json(self.catalog)
            return {output.AI_CATALOG_FILE: content, output.ARD_FILE: content}
        private_scalar = str(key.private["d"]).encode()
        for item in self.inputs:
            if private_scalar in item.content:
                raise InvalidArgument(f"{item.source} would publish the signing key; move the key")
        return output.build_signed_files(
            self.catalog, self.publisher, key, self.output_directory, now, self.signature_lifetime
        )

    def _encode_skill_index(self) -> OutputFiles:
        """Return the index of each skill's latest version, if there is an installable skill."""
        pairs = zip(self.catalog["entries"], self.inputs, strict=True)
        named_entries = []
        for entry, item in {entry["identifier"]: (entry, item) for entry, item in pairs}.values():
            if entry["type"] in media.SKILL_PACKAGINGS and get_lifecycle(entry) != "retired":
                with suppress(InvalidArgument):
                    named_entries.append((read_skill(item.content).name, entry))
        index = build_skill_index(named_entries)
        return {output.SKILL_INDEX_FILE: encode_json(index)} if named_entries else {}

    def _collect_files(self, catalogs: OutputFiles) -> OutputFiles:
        """Order `catalogs` last, so that they never reference a file that is not yet written."""
        return {
            **self.artifacts,
            **self._encode_skill_index(),
            output.NO_JEKYLL_FILE: b"",
            output.HEADERS_FILE: _format_headers_file().encode(),
            _DISCOVERY_FILE: self.format_discovery_hints().encode(),
            **catalogs,
        }


def collect_inputs(
    project: Project, selection: Project | None, settings: Settings, interaction: Interaction
) -> list[BuildInput]:
    """Read the inputs in `selection` (the command line's), or else all inputs of `project`.

    Raises `InvalidArgument` if an input is unreadable or there is none.
    """
    selection = selection or project
    files = [get_input_file(resource.path) for resource in selection.resources if resource.path]
    lists = list(filter(is_server_list, selection.inputs))
    inputs = read_inputs(
        [*(path for path in selection.inputs if path not in lists), *files],
        project.resources,
        settings.limits,
        exclude=project.exclude,
        output_directory=project.out,
    )
    publisher = resolve_destination(project).publisher
    inputs += read_listed_inputs(lists, publisher, settings.fetch, interaction)
    servers = [
        *((item.resource, item) for item in inputs if item.resource.mcp),
        *((resource, None) for resource in selection.resources if not resource.path),
    ]
    if servers:
        from ardor.publish.importers.mcp_http import read_live_server  # the MCP SDK loads slowly

        inputs = [item for item in inputs if not item.resource.mcp]
        inputs += [
            read_live_server(resource, card, publisher, settings) for resource, card in servers
        ]
    if not inputs:
        raise InvalidArgument(
            f"there is nothing to build: pass a PATH, or list one in {PROJECT_FILE}"
        )
    return inputs


def build_site(
    project: Project,
    inputs: list[BuildInput],
    limits: Limits,
    previous: PreviousBuild | None = None,
) -> BuiltSite:
    """Build the catalog of `inputs`, and of their earlier versions in `previous`.

    Raises `InvalidArgument` if it would violate the spec.
    """
    publisher, base_url, output_directory = resolve_destination(project)
    named_inputs = assign_names(inputs, publisher, project.identifier_form)
    if previous:
        named_inputs = list(_add_previous_versions(named_inputs, previous, project))
    catalog = {
        "specVersion": "1.0",
        "host": {"displayName": project.display_name or publisher},
        "entries": [
            build_entry(name, item, publisher, base_url, project.defaults)
            for name, item in named_inputs
        ],
    }
    sorted_inputs = [item for _, item in named_inputs]
    for finding in validate_bytes(encode_json(catalog), output.AI_CATALOG_FILE, limits).findings:
        if finding.severity is not Severity.ADVICE or finding.code == NOT_CANONICALIZABLE.code:
            source = _get_input_source(sorted_inputs, finding.pointer)
            raise InvalidArgument(f"cannot build {source}: {finding.message}")
    return BuiltSite(
        publisher=publisher,
        base_url=base_url,
        output_directory=output_directory,
        signature_lifetime=timedelta(days=project.signature_days),
        catalog=catalog,
        inputs=sorted_inputs,
        artifacts={
            get_artifact_path(name, item): item.content
            for name, item in named_inputs
            if item.content
        },
        previous_entries=previous.entries if previous else [],
    )


def _add_previous_versions(
    named_inputs: list[tuple[str, BuildInput]], previous: PreviousBuild, project: Project
) -> Iterator[tuple[str, BuildInput]]:
    """Yield `named_inputs`, each name's versions preceded by up to `keep_versions` earlier ones."""
    entries_by_name = defaultdict(list)
    for entry in previous.entries:
        if entry.publisher == project.publisher:
            entries_by_name[entry.identifier.name].append(entry)
    for name, group in groupby(named_inputs, key=itemgetter(0)):
        items = [item for _, item in group]
        if (latest := sort_by_version(items)[-1]).version:
            built_versions = {item.version for item in items}
            versions = iter_previous_versions(
                latest, built_versions, entries_by_name[name], previous.read_file
            )
            items += islice(versions, project.keep_versions)
        yield from ((name, item) for item in sort_by_version(items))


def check_key_location(key_file: Path | None, output_directory: Path) -> None:
    """Raise `InvalidArgument` if `key_file` or its link target is in `output_directory`."""
    locations = (key_file.resolve(), key_file.parent.resolve()) if key_file else ()
    if any(location.is_relative_to(output_directory.resolve()) for location in locations):
        raise InvalidArgument(
            f"the key {key_file} is inside {output_directory}, which gets published; move the key"
        )


def _format_headers_file() -> str:
    """Return the catalogs' response headers, in the format of Netlify and Cloudflare Pages."""
    return "".join(f"{path}\n  Content-Type: {media.CATALOG}\n" for path in WELL_KNOWN_PATHS)


def _collect_input_notes(item: BuildInput) -> Iterator[str]:
    if item.was_redacted:
        yield "environment values or credentials were left out"
    if item.omitted_files:
        yield f"not published with the skill: {', '.join(item.omitted_files)}"
    if references := item.artifact.unresolved_references:
        yield (
            f"{len(references):,} of its `$ref`s, such as {format_truncated(references[0])}, name "
            "another file or nothing, so operations or arguments are missing; bundle it as one file"
        )
    if len(item.artifact.tools) == MAX_TOOLS:
        yield f"only its first {MAX_TOOLS:,} tools are read; split it into several entries"
    for url in dict.fromkeys(url for url, _ in item.artifact.endpoints):
        if not is_public_url(url):
            yield f"others cannot call {url}"
    if item.content and item.artifact.type in media.SKILL_PACKAGINGS:
        try:
            read_skill(item.content)
        except InvalidArgument as error:
            yield f"clients will not install it: {error}"


def _get_input_source(inputs: list[BuildInput], pointer: str) -> str:
    """Return the source of the entry that the JSON `pointer` (`/entries/3/...`) is in."""
    index_segment = pointer.split("/")[2:3]
    return inputs[int(index_segment[0])].source if index_segment else "the catalog"
