"""`ardor add`, `ardor install`, `ardor update`, `ardor remove` and `ardor lock check`."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from ardor.catalog import media
from ardor.catalog.identifier import parse_identifier
from ardor.catalog.versions import is_prerelease, order_versions, select_latest_entry
from ardor.cli.commands.tool_pins import accept_tool_changes, check_running_servers
from ardor.cli.connection import connect_registry
from ardor.cli.options import ConfigOption, DataOption, JsonOption, RegistryOption
from ardor.cli.terminal import (
    escape_control_characters,
    print_json,
    print_line,
    print_table,
    print_warning,
    prompt_confirmation,
)
from ardor.client import Client, Gate, Report
from ardor.client.client_config import McpClient
from ardor.client.client_formats import get_default_config_path
from ardor.client.install import InstallPlanner, Plan, plan_removal
from ardor.client.lock_file import LockFile, Pin, PinStatus, check_pins
from ardor.client.server_card import has_remote
from ardor.client.server_config import Variable
from ardor.client.server_install import InstallOptions
from ardor.config import read_text
from ardor.errors import ArdorError, InvalidArgument, NotFound
from ardor.gateway.bindings import ResourceBindings
from ardor.policy.rules import Policy
from ardor.settings import Settings, load_settings

LockFileOption = Annotated[Path, typer.Option("--lock", metavar="FILE", help="The lock file.")]
PolicyFileOption = Annotated[
    Path | None, typer.Option("--policy", metavar="FILE", help="Local rules to apply as well.")
]
CredentialsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--credential",
        metavar="ORIGIN=VARIABLE",
        help="Fetch manifests and artifacts from ORIGIN with the token in VARIABLE.",
    ),
]
McpConfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Add the server to this MCP client's file.")
]
ClientOption = Annotated[
    McpClient | None,
    typer.Option("--client", help="The format of that file. Alone, it selects the usual file."),
]
PackageOption = Annotated[
    bool, typer.Option("--package", help="Configure the server's package, to run locally.")
]
SkillsOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the skill into this directory.")
]
ValuesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME[=VALUE]",
        help="Set one of the server's variables. Without a value, write a placeholder for it.",
    ),
]
AllowedArgumentsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-argument",
        metavar="NAME",
        help="Pass this unsafe or optional argument of the card.",
    ),
]
ReplaceOption = Annotated[
    bool, typer.Option("--replace", help="Replace a server or a skill that differs.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Skip the prompts.")]
_DEFAULT_LOCK_FILE = Path("ardor.lock")

lock_app = typer.Typer(no_args_is_help=True, help="Check the pinned resources.")
lock_app.command("accept")(accept_tool_changes)


def add_resource(
    identifier: Annotated[str, typer.Argument(help="The resource's urn:air: identifier.")],
    version: Annotated[
        str | None,
        typer.Option("--version", help="This version, instead of the latest stable release."),
    ] = None,
    mcp_config: McpConfigOption = None,
    mcp_client: ClientOption = None,
    name: Annotated[str | None, typer.Option(help="The server's name in that file.")] = None,
    package: PackageOption = False,
    values: ValuesOption = None,
    allowed_arguments: AllowedArgumentsOption = None,
    skills: SkillsOption = None,
    replace: ReplaceOption = False,
    yes: YesOption = False,
    lock_file: LockFileOption = _DEFAULT_LOCK_FILE,
    policy: PolicyFileOption = None,
    credentials: CredentialsOption = None,
    registry: RegistryOption = None,
    config: ConfigOption = None,
    data: DataOption = None,
) -> None:
    """Check a resource, show the access that it requests, install it and pin it."""
    key = parse_identifier(identifier.strip()).key
    mcp_config = mcp_config or (get_default_config_path(mcp_client) if mcp_client else None)
    if (name or package) and not mcp_config:
        raise InvalidArgument("--name and --package require --mcp-config FILE or --client NAME")
    lock = LockFile(lock_file)
    options = _create_options(values, allowed_arguments, replace=replace, yes=yes)
    settings = load_settings(config, data=data)
    with connect_registry(registry, settings) as client:
        gate = _create_gate(client, settings, policy, credentials)
        report = gate.inspect(key, version or _find_stable_version(client, key))
        planner = InstallPlanner(report, lock, options)
        if mcp_config:
            if package or report.type != media.MCP or has_remote(report):
                planner.add_server(mcp_config, mcp_client, name, package)
            else:  # The confirmation shows the command, so it implies --package.
                planner.add_server(mcp_config, mcp_client, name, None if yes else True)
        if skills:
            planner.add_skill(skills)
        plan = _build_plan(gate, planner)
        _check_values_applied(options)
        changes = _list_changes(lock.pins.get(key), report)
        _print_plan(plan, [*_describe_report(report), *changes])
        if not yes:
            _require_confirmation("Add it?")
            gate.recheck_revocations(report)
        plan.apply_writes()
        _pin_running_tools(gate, settings, report, lock_file)
    print_line(f"Pinned {key} {report.version}".rstrip(), "green")


def install_resources(
    mcp_config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also add every server to this MCP client's file."),
    ] = None,
    mcp_client: ClientOption = None,
    package: Annotated[
        bool, typer.Option("--package", help="There, use the package of a server with no URL.")
    ] = False,
    values: ValuesOption = None,
    allowed_arguments: AllowedArgumentsOption = None,
    skills: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write every skill into this directory.")
    ] = None,
    replace: ReplaceOption = False,
    yes: YesOption = False,
    lock_file: LockFileOption = _DEFAULT_LOCK_FILE,
    policy: PolicyFileOption = None,
    credentials: CredentialsOption = None,
    registry: RegistryOption = None,
    config: ConfigOption = None,
    data: DataOption = None,
) -> None:
    """Write the servers and skills in the lock file, exactly as they were pinned."""
    lock = _load_lock_file(lock_file)
    mcp_config = mcp_config or (get_default_config_path(mcp_client) if mcp_client else None)
    options = _create_options(values, allowed_arguments, replace=replace, yes=yes)
    settings = load_settings(config, data=data)

    def install_resource(key: str) -> None:
        status, pin = statuses[key], lock.pins[key]
        if status.violations or not (report := status.report):
            remedy = _get_remedy(lock, key, status)
            raise InvalidArgument("; ".join([*status.violations, *filter(None, [remedy])]))
        planner = InstallPlanner(report, lock, options)
        if mcp_config and report.type == media.MCP:
            use_package = package and not has_remote(report)
            planner.add_server(mcp_config, mcp_client, None, use_package or None)
        elif skills and report.type in media.SKILL_PACKAGINGS:
            planner.add_skill(skills)
        elif not (pin.servers or pin.skills):
            return print_line(
                f"{key} records no files; pass --mcp-config or --skills to write some"
            )
        if not (plan := _build_plan(gate, planner)).writes:
            return print_line(f"{key} is already installed")
        _print_plan(
            plan, [("Identifier", key), *(("Confirm", item) for item in report.confirmations)]
        )
        if not yes and (report.confirmations or _has_external_write(lock, plan)):
            _require_confirmation("Install it?")
            gate.recheck_revocations(report)
        plan.apply_writes()
        print_line(f"Installed {key} {pin.version}".rstrip(), "green")

    with connect_registry(registry, settings) as client:
        gate = _create_gate(client, settings, policy, credentials)
        statuses = client.loop.run_coroutine(check_pins(gate.aio, lock.pins))
        _apply_to_each(lock.pins, install_resource)
    _check_values_applied(options)


def update_resources(
    identifiers: Annotated[
        list[str] | None, typer.Argument(help="The pinned resources. The default is all of them.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the changes and write nothing.")
    ] = False,
    values: ValuesOption = None,
    allowed_arguments: AllowedArgumentsOption = None,
    replace: ReplaceOption = False,
    yes: YesOption = False,
    lock_file: LockFileOption = _DEFAULT_LOCK_FILE,
    policy: PolicyFileOption = None,
    credentials: CredentialsOption = None,
    registry: RegistryOption = None,
    config: ConfigOption = None,
    data: DataOption = None,
) -> None:
    """Show what has changed in the latest releases, and install and pin them."""
    lock = _load_lock_file(lock_file)
    keys = _select_pins(lock, identifiers or lock.pins)
    options = _create_options(values, allowed_arguments, replace=replace, yes=yes or dry_run)
    settings = load_settings(config, data=data)

    def update_resource(key: str) -> None:
        pin = lock.pins[key]
        try:
            report = gate.inspect(key, _find_update_version(client, key, pin))
        except NotFound:
            status = client.loop.run_coroutine(check_pins(gate.aio, {key: pin}))[key]
            reasons = [*status.violations, _get_remedy(lock, key, status)]
            raise InvalidArgument("; ".join(filter(None, reasons))) from None
        if not (changes := _list_changes(pin, report)):
            return print_line(f"{key} is up to date")
        print_table(("", ""), [*_describe_report(report), *changes])
        if dry_run:
            return None
        _print_plan(plan := _build_plan(gate, InstallPlanner(report, lock, options)), [])
        if not yes:
            _require_confirmation("Update it?")
            gate.recheck_revocations(report)
        plan.apply_writes()
        _pin_running_tools(gate, settings, report, lock_file)
        print_line(f"Updated {key} {report.version}".rstrip(), "green")

    with connect_registry(registry, settings) as client:
        gate = _create_gate(client, settings, policy, credentials)
        _apply_to_each(keys, update_resource)
    if not dry_run:
        _check_values_applied(options)


def remove_resources(
    identifiers: Annotated[list[str], typer.Argument(help="The pinned resources.")],
    yes: YesOption = False,
    lock_file: LockFileOption = _DEFAULT_LOCK_FILE,
) -> None:
    """Remove pinned resources, with their servers and skill files. No registry is contacted."""
    lock = _load_lock_file(lock_file)
    for plan in [plan_removal(lock, key) for key in _select_pins(lock, identifiers)]:
        print_table(
            ("", ""), [*(("Remove", item.description) for item in plan.writes), *plan.notes]
        )
        if not yes and _has_external_write(lock, plan):
            _require_confirmation("Remove it?")
        plan.apply_writes()


@lock_app.command("check")
def check_lock_file(
    launch: Annotated[
        bool, typer.Option("--launch", help="Start pinned commands, to compare their tools too.")
    ] = False,
    lock_file: LockFileOption = _DEFAULT_LOCK_FILE,
    policy: PolicyFileOption = None,
    credentials: CredentialsOption = None,
    registry: RegistryOption = None,
    config: ConfigOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fail if a pinned resource or a running server's tool has changed, or an entry is revoked.

    It also fails for an entry that has expired or cannot be checked.
    """
    lock = _load_lock_file(lock_file)
    settings = load_settings(config, data=data)
    with connect_registry(registry, settings) as client:
        gate = _create_gate(client, settings, policy, credentials)
        statuses = client.loop.run_coroutine(check_pins(gate.aio, lock.pins))
        reports = [item.report for item in statuses.values() if item.report and not item.violations]
        bindings = ResourceBindings(settings.gateway, ())
        live_statuses = client.loop.run_coroutine(
            check_running_servers(reports, lock_file, bindings, client.aio.fetcher, launch=launch)
        )
    problems = {key: status.violations for key, status in statuses.items()}
    problems |= {key: status.violations for key, status in live_statuses.items()}
    unchecked = {key: reason for key, (_, reason) in live_statuses.items() if reason}
    remedies = {key: text for key in problems if (text := _get_remedy(lock, key, statuses[key]))}
    failed_count = sum(map(bool, problems.values()))
    if as_json:
        print_json(
            {
                "ok": not failed_count,
                "problems": problems,
                "remedies": remedies,
                "unchecked": unchecked,
            }
        )
    else:
        for key, reasons in problems.items():
            print_line(f"{'FAIL' if reasons else 'ok  '} {key} {lock.pins[key].version}".rstrip())
            for reason in reasons:
                print_line(f"     {reason}", "red")
            if key in remedies:
                print_line(f"     {remedies[key]}")
            if key in unchecked:
                print_line(f"     its running tools were not compared: {unchecked[key]}", "yellow")
        print_line(f"{len(problems) - failed_count} of {len(problems)} pins hold")
    if failed_count:
        raise typer.Exit(1)


def _pin_running_tools(gate: Gate, settings: Settings, report: Report, lock_file: Path) -> None:
    """Pin the tools of a remote server whose card lists none, if it responds."""
    if report.type != media.MCP or report.artifact.tools or not has_remote(report):
        return
    bindings, fetcher = ResourceBindings(settings.gateway, ()), gate.aio.client.fetcher
    statuses = gate.loop.run_coroutine(
        check_running_servers([report], lock_file, bindings, fetcher)
    )
    violations, unchecked_reason = statuses[report.identifier]
    for violation in violations:
        print_line(violation, "yellow")
    if unchecked_reason:
        print_line(f"Its tools are pinned on a later connection: {unchecked_reason}", "dim")


def _load_lock_file(path: Path) -> LockFile:
    if not (lock := LockFile(path)).pins:
        raise InvalidArgument(f"{path} is missing or has no pins; run `ardor add`")
    return lock


def _select_pins(lock: LockFile, identifiers: Iterable[str]) -> list[str]:
    keys = list(dict.fromkeys(parse_identifier(text.strip()).key for text in identifiers))
    if missing_keys := [key for key in keys if key not in lock.pins]:
        raise InvalidArgument(f"{lock.path} has no pin for {', '.join(missing_keys)}")
    return keys


def _apply_to_each(keys: Iterable[str], action: Callable[[str], None]) -> None:
    """Call `action` for every key, even if it fails for one, and then exit 1 if it did."""
    has_failed = False
    for key in keys:
        try:
            action(key)
        except ArdorError as error:
            print_warning(f"error: {key}: {escape_control_characters(error)}", "red")
            has_failed = True
        except typer.Exit:  # The user declined this resource.
            has_failed = True
    if has_failed:
        raise typer.Exit(1)


def _get_remedy(lock: LockFile, key: str, status: PinStatus) -> str:
    """Return the next step for the pin `key`, or "" if there is none."""
    arguments = shlex.join([key, *["--lock", str(lock.path)] * (lock.path != _DEFAULT_LOCK_FILE)])
    if status.is_revoked:
        has_files = lock.pins[key].servers or lock.pins[key].skills
        suffix = "" if has_files else ", and delete its server or skill files if you have any"
        return f"to remove it, run `ardor remove {arguments}`{suffix}"
    if status.violations and not status.is_incomplete:
        return f"run `ardor update {arguments}` to review it, or `ardor remove {arguments}`"
    return ""


def _find_update_version(client: Client, identifier: str, pin: Pin) -> str | None:
    """Return the latest stable version, or None for the latest if `pin` is a later pre-release."""
    version = _find_stable_version(client, identifier)
    is_pin_later = version and order_versions([(pin.version, None), (version, None)])[-1] == 0
    return None if is_prerelease(pin.version) and is_pin_later else version


def _find_stable_version(client: Client, identifier: str) -> str | None:
    """Return the latest stable version of `identifier`, or None to use the registry's latest."""
    latest_version = str(client.lookup(identifier).get("version", ""))
    if not is_prerelease(latest_version):
        return latest_version or None
    stable_entries = [
        entry
        for entry in client.list_versions(identifier)
        if entry.get("version") and not is_prerelease(str(entry["version"]))
    ]
    return str(select_latest_entry(stable_entries)["version"]) if stable_entries else None


def _create_gate(
    client: Client, settings: Settings, policy: Path | None, credentials: list[str] | None
) -> Gate:
    rules = Policy.parse(read_text(policy)) if policy else None
    tokens = dict(map(_parse_credential, credentials or ()))
    return Gate(
        client, policy=rules, credentials=tokens, trust=settings.trust, limits=settings.limits
    )


def _parse_credential(option: str) -> tuple[str, str]:
    """Return the origin and token. The error omits `option`, which may contain a token."""
    origin, _, variable = option.partition("=")
    if not ("://" in origin and os.environ.get(variable)):
        message = "expected https://HOST=VARIABLE, with the token in that environment variable"
        raise typer.BadParameter(message, param_hint="--credential")
    return origin, os.environ[variable]


def _create_options(
    assignments: list[str] | None, allowed_arguments: list[str] | None, *, replace: bool, yes: bool
) -> InstallOptions:
    pairs = (assignment.partition("=") for assignment in assignments or ())
    return InstallOptions(
        values={name: value or None for name, _, value in pairs},
        allowed_arguments=tuple(allowed_arguments or ()),
        replace=replace,
        prompt_value=None if yes else _prompt_value,
    )


def _check_values_applied(options: InstallOptions) -> None:
    if unused_keys := sorted(options.values.keys() - options.used_keys):
        raise InvalidArgument(
            f"--set {', '.join(unused_keys)} was not applied: no server being written has that "
            "variable, or it is a secret that the client reads itself and so takes no value"
        )


def _prompt_value(name: str, variable: Variable) -> str:
    """Ask for the value of `name`. An empty line or the end of input returns ""."""
    details = filter(None, (variable.description, "/".join(variable.choices)))
    question = escape_control_characters(", ".join((name, *details)))
    is_hidden = variable.is_secret and sys.stdin.isatty()
    try:
        return str(typer.prompt(question, default="", show_default=False, hide_input=is_hidden))
    except typer.Abort:
        if sys.stdin.isatty():  # Ctrl-C
            raise
        return ""


def _build_plan(gate: Gate, planner: InstallPlanner) -> Plan:
    plan = planner.build_plan()
    gate.loop.run_coroutine(plan.check_addresses(gate.aio.client.fetcher))
    return plan


def _has_external_write(lock: LockFile, plan: Plan) -> bool:
    """Return whether `plan` writes outside the project, which a lock file cannot authorize."""
    return not all(lock.is_project_path(write.path) for write in plan.writes)


def _list_changes(pin: Pin | None, report: Report) -> list[tuple[str, str]]:
    changes = pin.iter_changes(Pin.from_report(report)) if pin else ()
    return [("Since the pin", change) for change in changes]


def _describe_report(report: Report) -> list[tuple[str, str]]:
    verdict = report.verdict
    checks = [*report.checks, *(note for note in verdict.notes if note.outcome == "claimed")]
    return [
        ("Resource", f"{report.entry['displayName']} {report.version}"),
        ("Identifier", report.identifier),
        ("Type", report.type),
        ("Publisher", f"{report.publisher or 'none'} (authority: {report.authority})"),
        ("Signature", verdict.signature),
        ("Digest", f"{report.digest} ({'as' if verdict.claimed_digest else 'none is'} claimed)"),
        *((check.outcome.capitalize(), f"{check.name}: {check.detail}") for check in checks),
        *(
            ("Attestation", f"{attestation.type}: {attestation.status}")
            for attestation in verdict.attestations
        ),
        *(("Access", line) for line in report.access or ["none is stated"]),
        *(("Confirm", reason) for reason in report.confirmations),
    ]


def _print_plan(plan: Plan, rows: list[tuple[str, str]]) -> None:
    write_rows = (("Will write", write.description) for write in plan.writes)
    print_table(("", ""), [*rows, *write_rows, *plan.notes])


def _require_confirmation(question: str) -> None:
    if not prompt_confirmation(question):
        print_warning("Nothing was written. In a script, pass --yes.")
        raise typer.Exit(1)
