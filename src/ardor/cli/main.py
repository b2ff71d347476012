"""The `ardor` command. A subcommand's module is imported only when it runs."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Annotated, Any, override

import typer
from typer.core import TyperCommand, TyperGroup

from ardor import __version__
from ardor.cli.terminal import print_warning
from ardor.errors import ArdorError
from ardor.extras import require_extra

# Help section -> command -> (`module:attribute` in `ardor.cli.commands`, summary).
COMMANDS = {
    "Find and use resources": {
        "search": ("search:search_entries", "Find resources by describing a task."),
        "explore": ("search:explore_facets", "Count resources by the values of their fields."),
        "list": ("search:list_entries", "List resources."),
        "show": ("search:show_entry", "Show one resource."),
        "add": ("install:add_resource", "Check a resource, install it and pin it in ardor.lock."),
        "install": ("install:install_resources", "Write the servers and skills in ardor.lock."),
        "update": ("install:update_resources", "Review and install newer releases."),
        "remove": ("install:remove_resources", "Remove a pinned resource and its files."),
        "lock": ("install:lock_app", "Check the pinned resources."),
        "gateway": ("gateway:serve_gateway", "Give an agent one MCP server for every tool."),
        "mcp": ("search:serve_mcp", "Expose a registry as an MCP server over stdio."),
    },
    "Publish": {
        "init": ("publish:init_project", "Write a project file for a catalog."),
        "build": (
            "publish:build_catalog",
            "Build a catalog from cards, skills and API descriptions.",
        ),
        "keys": ("publish:keys_app", "Generate and rotate signing keys."),
        "validate": (
            "validate:validate_targets",
            "Check a catalog or a registry against the spec.",
        ),
        "verify": (
            "validate:verify_catalog",
            "Check the signatures, digests and claims of a catalog.",
        ),
        "eval": ("evaluate:evaluate_queries", "Measure how well queries find their resources."),
    },
    "Govern": {
        "sources": ("sources:sources_app", "Manage what the registry crawls."),
        "import": ("imports:import_resources", "Register existing servers, skills and CSV files."),
        "submit": ("review:submit_entries", "Submit entries without hosting them."),
        "withdraw": ("review:withdraw_submission", "Withdraw a submitted entry."),
        "review": ("review:review_app", "Approve or reject held entries."),
        "revoke": (
            "governance:create_revocation",
            "Revoke a resource, tool, publisher, digest or key.",
        ),
        "revocations": ("governance:revocations_app", "List and undo revocations."),
        "set": ("governance:set_fields", "Set an entry's lifecycle, groups or inventory fields."),
        "why": ("governance:explain_entry", "Explain an entry's visibility and rank."),
        "policy": ("governance:policy_app", "Test a policy before it takes effect."),
        "health": ("health:health_app", "Show which endpoints are down or have drifted."),
        "tokens": ("tokens:tokens_app", "Issue and revoke API tokens."),
        "learning": ("usage:learning_app", "Reset what search has learned from use."),
        "overview": ("usage:show_overview", "Show unmet demand and the most used tools."),
        "audit": ("audit:audit_app", "Read, export and verify the audit trail."),
    },
    "Operate": {
        "serve": ("serve:serve_registry", "Run a registry."),
        "worker": ("serve:run_worker", "Crawl and encode for a registry, without serving."),
        "backup": ("maintenance:back_up_database", "Write the registry's data to one file."),
        "restore": ("maintenance:restore_database", "Load a backup into an empty database."),
        "doctor": (
            "maintenance:diagnose_registry",
            "Check the settings, database, model and upstreams.",
        ),
    },
}
_SERVER_COMMANDS = COMMANDS["Operate"].keys()
# Typer's Rich formatter shows every flag as taking a `<bool>`, so help is plain text.
_APP_OPTIONS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}


class LazyCommandGroup(TyperGroup):
    """Lists `COMMANDS` without importing them, and imports only the invoked command."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for commands in COMMANDS.values():
            for name in commands:
                self.add_command(TyperCommand(name))

    @override
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for section, commands in COMMANDS.items():
            with formatter.section(section):
                formatter.write_dl([(name, summary) for name, (_, summary) in commands.items()])

    @override
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, placeholder, remaining_args = super().resolve_command(ctx, args)
        return name, load_command(name) if name else placeholder, remaining_args


def load_command(name: str) -> Any:
    """Import the command `name`. Raises `ArdorError` if it requires an extra that is absent."""
    target = next(commands[name][0] for commands in COMMANDS.values() if name in commands)
    module, attribute = target.split(":")
    if name in _SERVER_COMMANDS:
        require_extra("server", f"`ardor {name}`")
    command = getattr(import_module(f"ardor.cli.commands.{module}"), attribute)
    if isinstance(command, typer.Typer):
        command.rich_markup_mode = None
        return typer.main.get_group(command)
    single_command_app = typer.Typer(**_APP_OPTIONS)
    single_command_app.command(name)(command)
    return typer.main.get_command(single_command_app)


app = typer.Typer(cls=LazyCommandGroup, no_args_is_help=True, **_APP_OPTIONS)


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Agentic Resource Discovery: run a registry, publish a catalog, find a resource."""
    if version:
        print(f"ardor {__version__}")
        raise typer.Exit


def main() -> None:
    """Run the command line. `ArdorError` and `OSError` exit with a message, not a traceback."""
    # Skip the collection at interpreter exit, which takes over 10% of a short command's time.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that lack UTF-8
    try:
        app(prog_name="ardor")
    except ArdorError as error:
        print_warning(f"error: {error}", "red")
        sys.exit(1)
    except OSError as error:
        print_warning(
            f"error: {error.filename}: {error.strerror}" if error.filename else error, "red"
        )
        sys.exit(1)
