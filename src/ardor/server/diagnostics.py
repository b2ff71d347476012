"""The checks of `ardor doctor`. They modify neither the database nor the data directory."""

import asyncio
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Literal, NamedTuple

from sqlalchemy import Connection, text

from ardor.auth.required_claims import validate_issuer
from ardor.client.api import AsyncClient
from ardor.config import MIB, read_text
from ardor.crawl.source import parse_source_location
from ardor.errors import ArdorError, InvalidArgument, NotFound
from ardor.extras import require_extra
from ardor.net.fetcher import Fetcher
from ardor.policy.rules import Policy
from ardor.search.embedding.model import load_model
from ardor.server.auth.authenticator import Exposure, check_admin_token_length
from ardor.settings import Settings, UpstreamSettings
from ardor.store import embeddings, sources
from ardor.store.audit import hash_chain
from ardor.store.schema import REVISIONS, find_corruption, get_revision, open_existing_database
from ardor.trust.verifier import Verifier

DiagnosticStatus = Literal["ok", "warning", "failed"]
_CheckResults = Iterator[tuple[DiagnosticStatus, str]]

_MIN_FREE_BYTES = 1024 * MIB
_MAX_OVERDUE_SECONDS = 300
_MAX_CLOCK_SKEW_SECONDS = 2


class Diagnostic(NamedTuple):
    check: str
    outcome: DiagnosticStatus
    detail: str


def run_diagnostics(settings: Settings) -> Iterator[Diagnostic]:
    """Run every check for `settings`, and yield the results. A failure stops only its own check."""
    checks: list[tuple[str, Callable[[Settings], _CheckResults]]] = [
        ("settings", _check_settings),
        ("oidc", _check_oidc),
        ("data folder", _check_data_directory),
        ("database", _check_database),
        ("policy", _check_policy),
        ("model", _check_model),
        ("telemetry", _check_telemetry),
        *(
            (f"upstream {upstream.url}", partial(_check_upstream, upstream))
            for upstream in settings.upstreams
        ),
    ]
    for name, check in checks:
        try:
            yield from (Diagnostic(name, *result) for result in check(settings))
        except (ArdorError, OSError) as error:
            yield Diagnostic(name, "failed", str(error))


def _check_settings(settings: Settings) -> _CheckResults:
    exposure = Exposure(settings)
    Fetcher(settings.fetch), Verifier(settings.trust)  # each loads its configured files
    if token := os.environ.get("ARDOR_ADMIN_TOKEN", "").strip():
        check_admin_token_length(token, exposure)
    reachability = "reachable beyond this machine" if exposure.is_exposed else "on loopback only"
    search_access = "is open" if exposure.is_search_open else "needs a token"
    yield (
        "ok",
        f"{reachability}; search {search_access}",
    )
    if exposure.is_exposed and not (settings.server.public_url or "").startswith("https:"):
        yield "warning", "tokens need TLS: put a proxy in front, and set server.public_url"
    if settings.database and not token:
        yield "warning", "replicas share an admin token only if ARDOR_ADMIN_TOKEN is set"
    variable_names = [source.credential_env for source in settings.sources]
    variable_names += [settings.oidc.client_secret_env] if settings.oidc else []
    for name in filter(None, variable_names):
        if not os.environ.get(name):
            yield (
                "failed",
                f"the environment variable {name}, named in the settings, is not set",
            )
    for source in settings.sources:
        try:
            parse_source_location(source.location)
        except InvalidArgument as error:
            yield "failed", str(error)


def _check_oidc(settings: Settings) -> _CheckResults:
    if oidc := settings.oidc:
        validate_issuer(oidc)
        yield "ok", f"{oidc.issuer}, required claims: {', '.join(oidc.required_claims) or 'none'}"


def _check_telemetry(settings: Settings) -> _CheckResults:
    if endpoint := settings.telemetry.otlp_endpoint:
        require_extra("telemetry", "telemetry.otlp_endpoint")
        yield "ok", f"traces go to {endpoint}"


def _check_data_directory(settings: Settings) -> _CheckResults:
    directory = settings.data.absolute()
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if not (existing_path.is_dir() and os.access(existing_path, os.W_OK | os.X_OK)):
        raise InvalidArgument(f"{existing_path} is not a directory that this user can write to")
    free_bytes = shutil.disk_usage(existing_path).free
    suffix = "" if existing_path == directory else " (will be created)"
    status: DiagnosticStatus = "warning" if free_bytes < _MIN_FREE_BYTES else "ok"
    yield status, f"{directory}{suffix}, {free_bytes / 1e9:,.1f} GB free"


def _check_database(settings: Settings) -> _CheckResults:
    try:
        database = open_existing_database(settings)
    except NotFound:
        yield "ok", "no database exists yet; `ardor serve` creates it"
        return
    with closing(database), database.begin_read() as connection:
        revision = get_revision(connection)
        if violation := find_corruption(connection):
            raise InvalidArgument(f"{database.name} is damaged ({violation}); restore a backup")
        if not database.is_sqlite:
            yield from _check_postgres(connection)
        if revision != REVISIONS[-1]:
            yield "ok", f"{database.name} is reachable; `ardor serve` will migrate its schema"
            if revision and (violation := hash_chain.verify_chain(connection).fault):
                yield "failed", f"the audit chain is broken: {violation}"
            return
        yield "ok", f"{database.name}, schema {revision}"
        yield from _check_stored_data(connection)


def _check_postgres(connection: Connection) -> _CheckResults:
    start_time = time.time()
    database_time = float(connection.scalar(text("SELECT extract(epoch FROM clock_timestamp())")))
    if (
        skew := max(start_time - database_time, database_time - time.time())
    ) > _MAX_CLOCK_SKEW_SECONDS:
        yield (
            "warning",
            f"the database clock is off by {skew:.0f} s, which affects crawl leases",
        )
    for name in ("fsync", "synchronous_commit"):
        if connection.scalar(text(f"SHOW {name}")) == "off":
            yield "warning", f"{name} is off, so a crash can lose an acknowledged revocation"
    if connection.scalar(text("SHOW transaction_read_only")) == "on":
        yield "failed", "the database is read-only; use the URL of the primary server"


def _check_stored_data(connection: Connection) -> _CheckResults:
    chain = hash_chain.verify_chain(connection)
    if chain.fault:
        yield "failed", f"the audit chain is broken: {chain.fault}"
    else:
        yield "ok", f"the audit chain is intact; its head is {chain.head}"
    if damaged_count := embeddings.count_corrupt_embeddings(connection):
        yield "warning", f"damaged embeddings: {damaged_count:,}; the next start encodes them again"
    rows = sources.list_sources(connection)
    if failing_count := sum(bool(row.failures) for row in rows):
        yield (
            "warning",
            f"failing sources: {failing_count:,} of {len(rows):,}; see `ardor sources list`",
        )
    if (overdue := sources.get_overdue_seconds(connection)) > _MAX_OVERDUE_SECONDS:
        yield (
            "warning",
            f"a crawl is {overdue / 60:,.0f} minutes overdue; is a crawler running?",
        )


def _check_policy(settings: Settings) -> _CheckResults:
    if file := settings.governance.policy_file:
        yield "ok", f"{file}, rules: {len(Policy.parse(read_text(file)).rules)}"


def _check_model(settings: Settings) -> _CheckResults:
    with closing(load_model(settings.search, settings.fetch)) as model:
        if model.encoder is None:
            yield "ok", "none: search is by keywords alone"
            return
        # An endpoint that accepts one short text may still reject what indexing sends.
        long_entry = {"displayName": "Flights", "description": "Books a flight. " * 1000}
        texts = model.get_passage_texts(long_entry, ())
        texts += (
            f"book flight {number}" for number in range(len(texts), settings.search.batch_size)
        )
        start_time = time.perf_counter()
        model.encode_texts(texts)
        elapsed_ms = (time.perf_counter() - start_time) * 1000
        yield "ok", f"{settings.search.model} encoded {len(texts)} texts in {elapsed_ms:.0f} ms"
        try:
            model.fetch_multilingual(settings.data / "models", threading.Event())
        except ArdorError as error:
            yield "warning", str(error)
        if model.multilingual:
            yield "ok", "the multilingual model is loaded"


def _check_upstream(upstream: UpstreamSettings, settings: Settings) -> _CheckResults:
    token = os.environ.get(upstream.credential_env or "")
    if upstream.credential_env and not token:
        raise InvalidArgument(f"set {upstream.credential_env} to the upstream's credential")
    start_time, deadline = time.perf_counter(), settings.federation.deadline_seconds
    asyncio.run(_probe_upstream(upstream, token, settings))
    elapsed = time.perf_counter() - start_time
    if not upstream.forward:
        yield "ok", "reachable; it is only a referral, so it was sent no query"
    elif elapsed > deadline:
        yield (
            "warning",
            f"a search took {elapsed:.1f} s; federation.deadline_seconds is {deadline:g}",
        )
    else:
        yield "ok", f"responded to a search in {elapsed * 1000:.0f} ms"


async def _probe_upstream(
    upstream: UpstreamSettings, token: str | None, settings: Settings
) -> None:
    async with Fetcher(settings.fetch) as fetcher:
        if upstream.forward:
            client = AsyncClient(upstream.url, token, fetcher=fetcher, retries=0)
            await client.search("health check", federation="none", page_size=1)
        else:
            await fetcher.fetch_url(
                upstream.url, method="HEAD", max_bytes=MIB, user_supplied_url=upstream.url
            )
