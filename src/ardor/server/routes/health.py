"""The admin API's routes for the health of entries' endpoints."""

from fastapi import APIRouter

from ardor.registry.app import Registry
from ardor.registry.services import requests, responses
from ardor.server.middleware import CurrentCaller


def add_health_routes(router: APIRouter, registry: Registry) -> None:
    @router.get("/health")
    def list_health(caller: CurrentCaller) -> list[responses.EndpointHealth]:
        """List the last probe of each endpoint, problems first. Needs `curator`."""
        return registry.health_service.list_health(caller)

    @router.post("/health/probe")
    def probe_endpoints(
        caller: CurrentCaller, request: requests.Probe
    ) -> list[responses.EndpointHealth]:
        """Probe endpoints now, and respond with the results. Needs `curator`."""
        service = registry.health_service
        return service.probe_entries(caller, request.identifiers, accept=request.accept)
