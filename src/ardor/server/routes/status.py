"""Routes that describe the registry itself: well-known manifests, health probes and metrics."""

import hashlib
import re
from collections import Counter
from urllib.parse import urlsplit

import msgspec
from fastapi import APIRouter, Request, Response

from ardor.catalog import media
from ardor.catalog.findings import NESTED_METADATA, NEWER_THAN_V09, Severity
from ardor.catalog.identifier import is_domain
from ardor.catalog.manifest import WELL_KNOWN_PATHS, read_document
from ardor.catalog.serialization import Json, get_object
from ardor.catalog.spec_checks import NOT_CANONICALIZABLE, NOT_V1_SCHEMA, check_specification
from ardor.catalog.versions import strip_resolved_version
from ardor.config import MIB
from ardor.policy.authorization import has_role, require_role
from ardor.registry.app import Registry
from ardor.server.middleware import CurrentCaller, run_in_thread
from ardor.server.responses import create_cacheable_response
from ardor.server.routes import schemas

MAX_PUBLISHED_ENTRIES = 1000
MAX_PUBLISHED_BYTES = MIB

_INSTANCE_ID_LENGTH = 8
_SCHEMA_VIOLATION_CODES = frozenset(
    {NESTED_METADATA.code, NOT_CANONICALIZABLE.code, NOT_V1_SCHEMA.code}
)
_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def create_public_router(registry: Registry) -> APIRouter:
    """Create the routes for the manifests and probes, which require no credential."""
    router = APIRouter(tags=["Discovery and health"])

    async def get_manifest(request: Request) -> Response:
        """Get the manifest that lists this registry and the entries marked for publishing."""
        entries = [_build_registry_entry(registry, request.scope["base_url"])]
        entries += await run_in_thread(request, list_published_entries, registry, request.url.path)
        host = {"displayName": registry.settings.server.name}
        body = {"specVersion": "1.0", "host": host, "entries": entries}
        return create_cacheable_response(request, body, is_public=True, media_type=media.CATALOG)

    for path in WELL_KNOWN_PATHS:
        operation_id = re.sub(r"\W", "_", f"manifest{path}_get")
        router.get(path, response_model=schemas.Manifest, operation_id=operation_id)(get_manifest)

    @router.get("/healthz", operation_id="health_healthz_get")
    async def check_health() -> schemas.ProbeStatus:
        """Check that the process is running."""
        return schemas.ProbeStatus(status="ok")

    @router.get("/readyz", operation_id="readiness_readyz_get")
    async def check_readiness() -> schemas.ProbeStatus:
        """Check that every source was tried and indexed, and that the database responds."""
        registry.require_ready()
        return schemas.ProbeStatus(status="ready")

    return router


def _build_registry_entry(registry: Registry, base_url: str) -> Json:
    settings, host = registry.settings.server, urlsplit(base_url).hostname or ""
    instance_id = hashlib.sha256(b"name" + registry.secret).hexdigest()[:_INSTANCE_ID_LENGTH]
    name = (
        f"{host}:registry:ardor" if is_domain(host) else f"ardor.localhost:registry:{instance_id}"
    )
    return {
        "identifier": settings.identifier or f"urn:air:{name}",
        "displayName": settings.name,
        "type": media.REGISTRY,
        "url": base_url,
        "description": "An ARD registry: search it for MCP servers, A2A agents, skills and APIs.",
        "representativeQueries": ["find a tool for a task", "which agents can I use"],
    }


def list_published_entries(registry: Registry, path: str) -> list[Json]:
    """Return the published entries that fit the size limit and are valid in the manifest `path`."""
    entries, remaining_bytes = [], MAX_PUBLISHED_BYTES
    for entry in map(
        _restore_published_entry,
        registry.browse_service.iter_published_entries(MAX_PUBLISHED_ENTRIES),
    ):
        remaining_bytes -= len(msgspec.json.encode(entry))
        if remaining_bytes < 0:
            break
        if _is_conforming(entry, path):
            entries.append(entry)
    # An entry without a version must be the only one with its identifier (§4.6).
    counts = Counter(entry["identifier"] for entry in entries)
    return [entry for entry in entries if "version" in entry or counts[entry["identifier"]] == 1]


def _is_conforming(entry: Json, path: str) -> bool:
    """Return True if `entry` is valid in ARD v1.0 and, for `ai-catalog.json`, also in v0.9."""
    manifest = read_document({"specVersion": "1.0", "entries": [entry]}, path)
    if path != WELL_KNOWN_PATHS[0] and any(
        finding.severity is not Severity.ADVICE or finding.code == NEWER_THAN_V09.code
        for finding in manifest.findings
    ):
        return False
    return not any(
        finding.severity is Severity.ERROR or finding.code in _SCHEMA_VIOLATION_CODES
        for finding in check_specification(manifest, path)
    )


def _restore_published_entry(entry: Json) -> Json:
    """Return `entry` and its inline catalog's members without what this registry added.

    A version from the artifact is removed too, because it would invalidate a signature.
    """
    entry = strip_resolved_version(entry)
    del entry["ardor"]
    members = get_object(entry, "data").get("entries")
    if media.canonicalize_type(entry["type"]) == media.CATALOG and isinstance(members, list):
        entry["data"]["entries"] = list(map(_restore_published_entry, members))
    return entry


def create_metrics_router(registry: Registry) -> APIRouter:
    """Create the route `/metrics`."""
    router = APIRouter(tags=["Discovery and health"])

    @router.get("/metrics", response_class=Response, operation_id="metrics_metrics_get")
    def get_metrics(caller: CurrentCaller, request: Request) -> Response:
        """Get the metrics. Needs `auditor` or `curator`, except on an open loopback server."""
        exposure = request.scope["authenticator"].exposure
        requires_role = exposure.is_exposed or not exposure.is_search_open
        if requires_role and not has_role(caller, "curator"):
            require_role(caller, "auditor")
        return Response(registry.metrics.render_text(), media_type=_PROMETHEUS_MEDIA_TYPE)

    return router
