"""`ardor init`, `build` and `keys`. No command prints a private key."""

import os
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ardor.cli.interaction import TerminalInteraction
from ardor.cli.options import ConfigOption, JsonOption, OfflineOption
from ardor.cli.terminal import print_json, print_line, print_table, print_warning
from ardor.errors import InvalidArgument
from ardor.publish import signing
from ardor.publish.project import (
    MCP_TOKEN_VARIABLE,
    NEW_PROJECT_IDENTIFIER_FORM,
    PROJECT_FILE,
    Project,
    format_project_file,
    load_project,
    resolve_destination,
)

if TYPE_CHECKING:
    from ardor.publish.build import BuiltSite

BaseUrlOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Where the output is served; by default https://DOMAIN."),
]
ProjectFileOption = Annotated[
    Path | None,
    typer.Option("--project", metavar="FILE", help=f"The project file; by default {PROJECT_FILE}."),
]
_PUBLISHER_OPTION = typer.Option(metavar="DOMAIN", help="The publisher domain in every identifier.")
_OUTPUT_OPTION = typer.Option(metavar="DIR", help="The output directory.")


keys_app = typer.Typer(help="Generate and rotate signing keys.", no_args_is_help=True)

KeyFileArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="The key file.", dir_okay=False)
]


def init_project(
    publisher: Annotated[str, _PUBLISHER_OPTION],
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="What `build` accepts; by default, this directory."),
    ] = None,
    base_url: BaseUrlOption = None,
    out: Annotated[Path, _OUTPUT_OPTION] = Path("site"),
    project_file: ProjectFileOption = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Skip the paths that match this glob; repeatable."),
    ] = None,
) -> None:
    """Write a project file that lists the cards, skills and API descriptions found here."""
    from ardor.config import DEFAULT_LIMITS
    from ardor.publish.entries import get_entry_name
    from ardor.publish.importers.collection import read_list_candidates
    from ardor.publish.importers.server_lists import is_server_list
    from ardor.publish.inputs import NoInputsError, get_public_url, read_inputs

    file = project_file or PROJECT_FILE
    if file.exists():
        raise InvalidArgument(f"{file} exists; edit it, or choose another name with --project")
    project = load_project(None, publisher=publisher, base_url=base_url, out=out)
    publisher, base_url, _ = resolve_destination(project)
    urls = [path for path in paths or () if path.startswith(("http://", "https://"))]
    local_paths = [Path(path) for path in paths or ["."] if path not in urls]
    lists = list(filter(is_server_list, local_paths))
    candidates = read_list_candidates(lists, publisher, TerminalInteraction())
    try:
        inputs = read_inputs(
            [path for path in local_paths if path not in lists],
            (),
            DEFAULT_LIMITS,
            exclude=exclude or (),
            output_directory=out,
            report_skipped=lambda message: print_warning(f"note: {message}"),
        )
    except NoInputsError:
        if paths:
            raise
        inputs = []

    def make_relative_path(path: str | Path) -> str:
        return Path(os.path.relpath(path, file.parent)).as_posix()

    names_by_path, name_counts = {}, Counter[str]()
    for item in inputs:
        base_name = name = get_entry_name(item, publisher, NEW_PROJECT_IDENTIFIER_FORM)
        while name in name_counts:
            name_counts[base_name] += 1
            name = base_name.replace(":", f"-{name_counts[base_name]}:")
        name_counts[name] = 1
        names_by_path[make_relative_path(item.source)] = name
    file.write_text(
        format_project_file(
            publisher,
            base_url,
            make_relative_path(out),
            exclude or [],
            names_by_path,
            list(map(make_relative_path, lists)),
            list(map(get_public_url, urls)),
        ),
        encoding="utf-8",
    )
    listed_names = [
        (
            candidate.item.source,
            get_entry_name(candidate.item, publisher, NEW_PROJECT_IDENTIFIER_FORM),
        )
        for candidate in candidates
    ]
    if rows := [*names_by_path.items(), *listed_names]:
        print_table(["Input", "Name"], rows)
    print_line(f"Wrote {file}. Add `queries` to each resource, then run `ardor build`.")


def build_catalog(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH",
            help="Files, directories, MCP or A2A URLs; by default, the project's inputs.",
        ),
    ] = None,
    publisher: Annotated[str | None, _PUBLISHER_OPTION] = None,
    base_url: BaseUrlOption = None,
    out: Annotated[Path | None, _OUTPUT_OPTION] = None,
    project_file: ProjectFileOption = None,
    key_file: Annotated[
        Path | None,
        typer.Option("--key", metavar="FILE", help="Sign with this key, not ARDOR_SIGNING_KEY."),
    ] = None,
    unsigned: Annotated[
        bool, typer.Option("--unsigned", help="Do not sign, even if the output was signed.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if the output is out of date.")
    ] = False,
    from_published: Annotated[
        bool,
        typer.Option(
            "--from-published", help="Keep the earlier versions at the base URL, not in the output."
        ),
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Start stdio servers without asking.")] = False,
    config: ConfigOption = None,
    offline: OfflineOption = False,
) -> None:
    """Build a catalog, ready for a static host, from cards, skills and API descriptions."""
    from ardor.publish import output
    from ardor.publish.build import build_site, check_key_location, collect_inputs
    from ardor.publish.previous_versions import fetch_published_build, read_previous_output
    from ardor.settings import load_settings

    if unsigned and key_file:
        raise typer.BadParameter("pass --key or --unsigned, not both")
    file = project_file or (PROJECT_FILE if PROJECT_FILE.exists() else None)
    if not file and not (paths and publisher and out):
        raise typer.BadParameter("pass PATH, --publisher and --out, or run `ardor init` first")
    project = load_project(file, publisher=publisher, base_url=base_url, out=out)
    publisher, base_url, out = resolve_destination(project)
    check_key_location(key_file, out)
    key = None if unsigned else signing.load_signing_key(key_file)
    signed = not unsigned and bool(key or project.sign or output.is_signed(out))
    if signed and not key and not check:
        raise InvalidArgument(
            f"{out} must be signed, because registries hold entries that lose their signature. "
            f"Pass --key FILE, set {signing.KEY_VARIABLE}, or pass --unsigned."
        )
    settings = load_settings(config, offline=offline, locate_data=False)
    selection = _select_inputs(paths, project) if paths else None
    inputs = collect_inputs(project, selection, settings, TerminalInteraction(yes or None))
    previous = (
        fetch_published_build(base_url, publisher, key, datetime.now(UTC), settings)
        if from_published
        else read_previous_output(out, settings)
    )
    site = build_site(project, inputs, settings.limits, previous)
    if not check:
        _print_build_summary(site, changed=site.write_output(key, datetime.now(UTC)), signed=signed)
    elif problems := site.check_output(key, datetime.now(UTC), signed=signed):
        fix = "Run `ardor build` with the signing key." if signed else "Run `ardor build`."
        raise InvalidArgument("\n".join([f"{out} is not up to date:", *problems, fix]))
    else:
        print_line(f"{out} is up to date.")


def _select_inputs(paths: list[str], project: Project) -> Project:
    """Convert `paths` to a project of inputs. A URL that `project` lists keeps its settings."""
    resources_by_url = {
        resource.mcp: resource for resource in project.resources if not resource.path
    }
    variable = MCP_TOKEN_VARIABLE if os.environ.get(MCP_TOKEN_VARIABLE) else None
    urls = [path for path in paths if path.startswith(("http://", "https://"))]
    if variable and len(urls) > 1:
        raise InvalidArgument(f"{variable} applies to one server; set `credential_env` for each")
    servers = [
        resources_by_url.get(url) or {"mcp": url, "credential_env": variable} for url in urls
    ]
    return load_project(
        None, inputs=[path for path in paths if path not in urls], resources=servers
    )


def _print_build_summary(site: BuiltSite, *, changed: bool, signed: bool) -> None:
    rows = zip(site.catalog["entries"], site.inputs, strict=True)
    print_table(
        ["Entry", "Version", "From"],
        ((entry["identifier"], item.version, item.source) for entry, item in rows),
    )
    for note in dict.fromkeys(site.collect_notes(signed=signed)):
        print_warning(f"note: {note}")
    state = (
        f"Wrote {site.output_directory}" if changed else f"{site.output_directory} is up to date"
    )
    print_line(
        f"{state}, {'signed' if signed else 'unsigned'}. Serve it at {site.base_url}/.", "bold"
    )
    for line in site.format_discovery_hints().splitlines():
        print_line(line)


@keys_app.command("generate")
def generate_key(file: KeyFileArgument) -> None:
    """Write a new key to a file with mode 0600."""
    key = signing.generate_key()
    signing.create_key_file(file, key)
    print_line(f"Wrote {key.name} to {file}. Keep it out of version control.")
    print_line(
        f"Sign with `ardor build --key {file}`; in CI, put its content in {signing.KEY_VARIABLE}."
    )


@keys_app.command("rotate")
def rotate_key(file: KeyFileArgument) -> None:
    """Start signing with a new key. The old one stays published until you retire it."""
    old_key = signing.read_key_file(file)
    new_key = old_key.rotate_key()
    signing.update_key_file(file, new_key)
    print_line(
        f"{new_key.name} signs from now on. Build and publish again, and update any CI secret."
    )
    print_line(f"Once nothing relies on the old key: ardor keys retire {file} {old_key.name}")


@keys_app.command("retire")
def retire_key(
    file: KeyFileArgument,
    name: Annotated[str, typer.Argument(help="An earlier key, as listed by `ardor keys show`.")],
) -> None:
    """Stop publishing an earlier key, so that its signatures no longer verify."""
    signing.update_key_file(file, signing.read_key_file(file).retire_key(name))
    print_line(f"Retired {name}. Build and publish again, and update any CI secret.")


@keys_app.command("show")
def show_keys(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help=f"The key file; by default, {signing.KEY_VARIABLE}."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the public keys. With --json, as a JWKS that a registry's operator can pin."""
    key = signing.load_signing_key(file)
    if key is None:
        raise InvalidArgument(f"pass a key file, or set {signing.KEY_VARIABLE}")
    if as_json:
        print_json(key.to_public_jwks())
        return
    rows = (
        (
            signing.get_key_name(published_key),
            "signs" if published_key is key.private else "published",
            published_key.thumbprint(),
        )
        for published_key in key.published
    )
    print_table(("Key", "State", "Thumbprint"), rows)
