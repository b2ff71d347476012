"""`ardor serve` and `ardor worker`."""

import logging
import os
import socket
import threading
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ardor.cli.logs import configure_logging
from ardor.cli.options import ConfigOption, DatabaseOption, DataOption, OfflineOption

if TYPE_CHECKING:
    from ardor.registry.app import Registry
    from ardor.registry.concurrency import SharedCounters
    from ardor.settings import Settings

log = logging.getLogger("ardor")

KeywordOnlyOption = Annotated[bool, typer.Option("--keyword-only", help="Use no embedding model.")]

_PROGRESS_LOG_INTERVAL_SECONDS = 15
_READINESS_POLL_SECONDS = 0.05
_POLL_SECONDS = 0.1


def serve_registry(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SOURCE",
            help="A file, directory, URL, domain or mcp-registry. Each is stored as a source.",
        ),
    ] = None,
    config: ConfigOption = None,
    data: DataOption = None,
    database: DatabaseOption = None,
    host: Annotated[str | None, typer.Option(help="The address; loopback by default.")] = None,
    port: Annotated[int | None, typer.Option(help="8700 by default.")] = None,
    public_url: Annotated[str | None, typer.Option(help="Its URL behind a proxy.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Serve from N processes; one by default.")
    ] = None,
    no_crawl: Annotated[
        bool, typer.Option("--no-crawl", help="Leave crawling to `ardor worker`.")
    ] = False,
    keyword_only: KeywordOnlyOption = False,
    offline: OfflineOption = False,
) -> None:
    """Run a registry: the ARD API, MCP at /mcp, and the console at /."""
    from ardor.net.listener import bind_socket
    from ardor.registry.concurrency import SharedCounters
    from ardor.settings import load_settings

    server = {"host": host, "port": port, "public_url": public_url, "workers": workers}
    settings = load_settings(
        config,
        offline=offline,
        data=data,
        database=database,
        server=server | {"crawl": False if no_crawl else None},
        search={"keyword_only": keyword_only or None},
    )
    with bind_socket(settings.server.host, settings.server.port) as listener:
        settings_file = str(config.absolute()) if config else None
        run_process = partial(_run_server_process, settings, sources or [], settings_file, listener)
        shared_counters = SharedCounters(settings, settings.server.workers)
        if shared_counters.process_count == 1:
            return run_process(shared_counters, False)
        from ardor.server.process import Supervisor

        configure_logging(settings)
        Supervisor(run_process, shared_counters).run_processes()


def run_worker(
    config: ConfigOption = None,
    data: DataOption = None,
    database: DatabaseOption = None,
    keyword_only: KeywordOnlyOption = False,
    offline: OfflineOption = False,
) -> None:
    """Crawl and encode for a registry, without serving. Give it the replicas' settings."""
    from ardor.registry.app import Worker
    from ardor.server.process import handle_stop_signals
    from ardor.settings import load_settings

    search = {"keyword_only": keyword_only or None}
    settings = load_settings(config, offline=offline, data=data, database=database, search=search)
    configure_logging(settings)
    _log_model_loading(settings)
    stop_event, crawl_worker = threading.Event(), Worker(settings)
    handle_stop_signals(stop_event.set)
    with crawl_worker:
        log.info("Crawling for %s", crawl_worker.database.name)
        while not stop_event.is_set():
            time.sleep(_POLL_SECONDS)
    log.info("Stopped")


def _run_server_process(
    settings: Settings,
    sources: list[str],
    settings_file: str | None,
    listener: socket.socket,
    shared_counters: SharedCounters,
    is_replacement: bool,
) -> None:
    """Run one server process. Only the first logs progress, and a replacement adds no source."""
    configure_logging(settings)
    if is_reporter := shared_counters.process_index == 0 and not is_replacement:
        _log_model_loading(settings)
    from ardor.registry.app import Registry
    from ardor.server.process import run_server

    registry = Registry(settings, () if is_replacement else sources, settings_file, shared_counters)
    monitor_startup = _report_startup_progress if is_reporter else _wait_until_ready
    threading.Thread(target=monitor_startup, args=(registry,), daemon=True).start()
    run_server(registry, listener, load_first=is_replacement)
    if shared_counters.process_index == 0:
        log.info("Stopped")


def _log_model_loading(settings: Settings) -> None:
    if not (settings.search.keyword_only or settings.search.endpoint):
        log.info("Loading %s (a first run downloads it)", settings.search.model)


def _wait_until_ready(registry: Registry) -> None:
    """Poll `is_ready`, which also publishes this process's readiness to the others."""
    while not (registry.is_ready() or registry.stopping.wait(_READINESS_POLL_SECONDS)):
        pass


def _report_startup_progress(registry: Registry) -> None:
    """Show indexing progress until `registry` is ready, then log its URL."""
    started_at = logged_at = time.monotonic()
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
    console = Console(stderr=True, soft_wrap=True)
    has_progress_bar = console.is_terminal and registry.settings.telemetry.log_format != "json"
    with Progress(
        *columns, console=console, transient=True, disable=not has_progress_bar
    ) as progress:
        task = progress.add_task("", total=None)
        while not registry.is_ready():
            description, completed, total = _get_startup_stage(registry)
            progress.update(task, description=description, completed=completed, total=total)
            if (
                not has_progress_bar
                and time.monotonic() - logged_at > _PROGRESS_LOG_INTERVAL_SECONDS
            ):
                log.info("%s", description)
                logged_at = time.monotonic()
            if registry.stopping.wait(_POLL_SECONDS):
                return
    _log_ready(registry, time.monotonic() - started_at)


def _get_startup_stage(registry: Registry) -> tuple[str, int, int | None]:
    """Return the current startup stage's description, completed count and total, if known."""
    embedding_cache, inspector = registry.embedding_cache, registry.inspector
    if embedding_cache.pending_count:
        completed, total = (
            embedding_cache.encoded_count,
            embedding_cache.encoded_count + embedding_cache.pending_count,
        )
        return f"Encoding texts, once only: {completed:,} of {total:,}", completed, total
    if not inspector.is_loaded:
        return "Loading the index", 0, None
    source_states = list(inspector.sources.values())
    crawled_count = sum(state.stored_crawl >= state.requested_crawl for state in source_states)
    action = "Reading" if registry.settings.server.crawl else "Waiting for `ardor worker` to read"
    return (
        f"{action} sources: {crawled_count:,} of {len(source_states):,}",
        crawled_count,
        len(source_states) if crawled_count else None,
    )


def _log_ready(registry: Registry, elapsed_seconds: float) -> None:
    from ardor.data_directory import ADMIN_TOKEN_FILE

    settings, inspector = registry.settings, registry.inspector
    server = settings.server
    host = f"[{server.host}]" if ":" in server.host else server.host
    entry_count, source_count = inspector.count_entries_by_state()["served"], len(inspector.sources)
    data_directory = str(settings.data.absolute())
    log.info(
        "Serving %s from %s at %s (indexed in %.1f s); the data directory is %s",
        f"{entry_count:,} {'entry' if entry_count == 1 else 'entries'}",
        f"{source_count:,} {'source' if source_count == 1 else 'sources'}",
        server.public_url or f"http://{host}:{server.port}/",
        elapsed_seconds,
        data_directory,
        extra={"fields": {"entries": entry_count, "sources": source_count, "data": data_directory}},
    )
    if not os.environ.get("ARDOR_ADMIN_TOKEN", "").strip():
        log.info("The admin token is in %s", settings.data / ADMIN_TOKEN_FILE)
    if not source_count:
        log.info("Add a file, URL or domain with `ardor sources add`")
    if inspector.excluded_identifier_count:
        log.warning(
            "%d more are held or excluded: see `ardor review list`",
            inspector.excluded_identifier_count,
        )
