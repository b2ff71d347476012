"""Native protocol clients (MCP, A2A and HTTP) for a resource that passed the gate.

- A client is built from the verified bytes. No card is fetched again.
- It connects to one origin, subject to the address check. A grant is sent only to that origin.
- Revocation and expiry are checked again before each request.
- Only the approved tools of an MCP server are listed and called.
- The outcome and duration of the `async with` block are reported to the audit log.
"""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, override
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.abc import AsyncResource

from ardor.catalog import media
from ardor.catalog.artifacts import Endpoint
from ardor.client.approval import ApprovalCallback, request_approval
from ardor.client.gate import AsyncGate, UsageStatus, record_outcome
from ardor.client.operation_transport import OperationTransport
from ardor.client.resource import (
    A2A_TRANSPORTS,
    MCP_TRANSPORTS,
    Command,
    GateRefusal,
    Resource,
    select_endpoint,
)
from ardor.client.responses import get_identifier_key
from ardor.client.server_card import build_server_config
from ardor.client.tool_gate import ToolGate
from ardor.errors import ArdorError, FetchRefused, InvalidArgument
from ardor.net.addresses import get_origin
from ardor.trust.verdict import Check

if TYPE_CHECKING:
    import a2a.client
    import mcp
    from mcp.shared.message import SessionMessage

HTTP_TIMEOUT = httpx2.Timeout(30, read=300)


@dataclass(frozen=True)
class Grant:
    """A credential for one resource at one origin, and the scopes that it carries."""

    identifier: str
    origin: str
    token: str = field(repr=False)
    scopes: Collection[str] = ()
    header: str = "Authorization"
    """In any header but `Authorization`, the token is sent without the `Bearer` prefix."""


@asynccontextmanager
async def open_mcp(
    gate: AsyncGate,
    resource: Resource,
    grant: Grant | None = None,
    *,
    launch: ApprovalCallback[Command] | None = None,
    env: Mapping[str, str] | None = None,
    allowed_arguments: Collection[str] = (),
    lock_file: Path | None = None,
    **options: Any,
) -> AsyncIterator[mcp.Client]:
    """Yield a connected `mcp.Client` for `resource`. `options` are passed to that class.

    A server that has only a package is started with `env`, if `launch` approves its command.
    `allowed_arguments` names the unsafe or optional arguments of its card to pass.
    `lock_file` holds the tool pins of a card that lists no tools. Raises `GateRefusal` if the
    resource is revoked, or a called tool, `grant` or the launch is refused.
    """
    import mcp

    from ardor.client.mcp_session import create_http_transport
    from ardor.client.tool_middleware import ToolGateMiddleware
    from ardor.client.tool_monitor import ToolMonitor
    from ardor.client.tool_pins import ToolPins

    async with (
        _ResourceSession(gate, resource, media.MCP).track_outcome() as session,
        ToolGate(gate, max_age_seconds=0) as tool_gate,
    ):
        server: Any
        if endpoint := select_endpoint(resource, MCP_TRANSPORTS):
            http_client = session.create_http_client(endpoint.url, grant)
            server = create_http_transport(endpoint.url, endpoint.transport, http_client)
        else:
            command, env = _build_launch_command(resource, env or {}, allowed_arguments)
            await session.request_launch(command, launch)
            server = session.open_stdio(
                mcp.StdioServerParameters(command=command.command, args=[*command.args], env=env)
            )
        monitor = ToolMonitor(ToolPins.from_report(resource, lock_file))
        middleware = options.pop("middleware", None) or ()
        options["middleware"] = [
            *middleware,
            ToolGateMiddleware(tool_gate, resource, monitor),
            monitor.enforce_pins,
            monitor.notification_filter,
        ]
        with session.cancel_on_abort():
            async with mcp.Client(server, **options) as client, monitor.watch_session(client):
                yield client


@asynccontextmanager
async def open_a2a(
    gate: AsyncGate, resource: Resource, grant: Grant | None = None, **options: Any
) -> AsyncIterator[a2a.client.Client]:
    """Yield the A2A SDK's client for `resource`. `options` are passed to its `ClientConfig`.

    Raises `GateRefusal` if the resource is revoked or `grant` is refused.
    """
    async with _ResourceSession(gate, resource, media.A2A).track_outcome() as session:
        endpoint = select_a2a_endpoint(resource)
        http_client = session.create_http_client(endpoint.url, grant)
        async with create_a2a_client(resource, endpoint, http_client, **options) as client:
            yield client


def select_a2a_endpoint(resource: Resource) -> Endpoint:
    """Return the preferred interface of an agent. Raises `InvalidArgument` if none is supported."""
    if endpoint := select_endpoint(resource, A2A_TRANSPORTS):
        return endpoint
    raise InvalidArgument(f"{resource.identifier} has no JSON-RPC or HTTP+JSON interface")


def create_a2a_client(
    resource: Resource, endpoint: Endpoint, http_client: httpx2.AsyncClient, **options: Any
) -> a2a.client.Client:
    """Return the SDK's client for the interfaces of `resource` at the origin of `endpoint`."""
    from a2a.client import ClientConfig, ClientFactory
    from a2a.client.card_resolver import parse_agent_card

    config = ClientConfig(
        httpx_client=http_client, supported_protocol_bindings=[endpoint.transport], **options
    )
    try:
        card = parse_agent_card(resource.document())
        # The SDK picks the newest protocol version, which may be at another origin.
        interfaces = [
            interface
            for interface in card.supported_interfaces
            if _is_same_origin(interface.url, endpoint.url)
        ]
        del card.supported_interfaces[:]
        card.supported_interfaces.extend(interfaces)
        return ClientFactory(config).create(card)
    except Exception as error:  # The errors of protobuf and of the SDK share no base class.
        raise InvalidArgument(f"{resource.identifier} has an unusable card: {error}") from None


def select_api_endpoint(resource: Resource) -> Endpoint:
    """Return the first server of an API. Raises `InvalidArgument` if none has a complete URL."""
    if endpoint := select_endpoint(resource, [""]):
        return endpoint
    raise InvalidArgument(f"{resource.identifier} names no server whose variables have defaults")


@asynccontextmanager
async def open_http(
    gate: AsyncGate, resource: Resource, grant: Grant | None = None
) -> AsyncIterator[httpx2.AsyncClient]:
    """Yield an HTTP client whose base URL is the first server in an OpenAPI `resource`.

    Raises `GateRefusal` if the resource is revoked, or an operation or `grant` is refused.
    """
    async with (
        _ResourceSession(gate, resource, media.OPENAPI).track_outcome() as session,
        ToolGate(gate, max_age_seconds=0) as tool_gate,
    ):
        url = select_api_endpoint(resource).url
        transport = OperationTransport(session, tool_gate, resource, urlsplit(url).path)
        async with session.create_http_client(url, grant, url, transport) as client:
            yield client


class _ResourceSession(httpx2.AsyncBaseTransport):
    """One use of a resource, and the transport through which all of its requests pass."""

    def __init__(self, gate: AsyncGate, resource: Resource, expected_type: str) -> None:
        if not isinstance(resource, Resource):
            raise TypeError("`resource` must be a Resource that the gate's check() returned")
        if resource.artifact.type != expected_type:
            raise InvalidArgument(f"{resource.identifier} is {resource.type}, not {expected_type}")
        self._gate, self._resource = gate, resource
        self._transport = gate.client.fetcher.create_transport(
            user_supplied_url=gate.client.user_supplied_url
        )
        self._origin = ""
        self._auth_headers: dict[str, str] = {}
        self._abort_error: ArdorError | None = None
        self._cancel_scope: anyio.CancelScope | None = None

    @asynccontextmanager
    async def track_outcome(self) -> AsyncIterator[_ResourceSession]:
        """Recheck the resource, then record the outcome and duration of the block."""
        start_time = time.perf_counter()
        error: BaseException | None = None
        try:
            await self._gate.recheck_revocations(self._resource)
            yield self
        except ExceptionGroup as group:  # The MCP SDK's task groups wrap every exception.
            error = self._abort_error or _unwrap_exception_group(group)
            raise error from error.__cause__
        except BaseException as raised:
            error = raised
            raise
        finally:
            await self._record_outcome(
                error or self._abort_error, (time.perf_counter() - start_time) * 1000
            )

    @contextmanager
    def cancel_on_abort(self) -> Iterator[None]:
        """Cancel the block if a send is refused. Over SSE, the MCP SDK would otherwise hang."""
        with anyio.CancelScope() as self._cancel_scope:
            yield
        if self._cancel_scope.cancel_called and self._abort_error:
            raise self._abort_error

    def create_http_client(
        self,
        url: str,
        grant: Grant | None,
        base_url: str = "",
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> httpx2.AsyncClient:
        self._origin = get_origin(url)
        if grant:
            self._validate_grant(grant)
            is_bearer = grant.header.lower() == "authorization"
            self._auth_headers = {
                grant.header: f"Bearer {grant.token}" if is_bearer else grant.token
            }
        return httpx2.AsyncClient(
            transport=transport or self, base_url=base_url, timeout=HTTP_TIMEOUT, trust_env=False
        )

    async def request_launch(
        self, command: Command, approve: ApprovalCallback[Command] | None
    ) -> None:
        if not await request_approval(approve, command):
            raise self._create_refusal(
                "launch", f"it would run `{command}`, and `launch` did not approve it"
            )
        # It may have been revoked during the prompt.
        await self._gate.recheck_revocations(self._resource)

    @asynccontextmanager
    async def open_stdio(self, parameters: mcp.StdioServerParameters) -> AsyncIterator[Any]:
        """Start the server, and yield its streams as an MCP transport that rechecks requests."""
        from mcp.client.stdio import stdio_client

        async with stdio_client(parameters) as (read_stream, write_stream):
            yield read_stream, _CheckedWriteStream(write_stream, self._recheck_stdio_request)

    async def _recheck_stdio_request(self) -> None:
        try:
            await self._gate.recheck_revocations(self._resource)
        except ArdorError as error:
            self._abort_error = error
            if self._cancel_scope:
                self._cancel_scope.cancel()
            raise

    @override
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            if (origin := get_origin(request.url)) != self._origin:
                raise self._create_refusal(
                    "endpoint", f"{origin} is not its origin, {self._origin}"
                )
            # Ending an MCP session is always allowed.
            if not (request.method == "DELETE" and "mcp-session-id" in request.headers):
                await self._gate.recheck_revocations(self._resource)
            request.headers.update(self._auth_headers)
            return await self._transport.handle_async_request(request)
        except ArdorError as error:
            self._abort_error = error
            if self._cancel_scope and request.method == "POST":
                self._cancel_scope.cancel()
            raise

    def _validate_grant(self, grant: Grant) -> None:
        scopes = grant.scopes.split() if isinstance(grant.scopes, str) else grant.scopes
        if get_identifier_key(grant.identifier) != self._resource.identifier:
            raise self._create_refusal("grant", f"it is for {grant.identifier}")
        if get_origin(grant.origin) != self._origin:
            raise self._create_refusal("grant", f"it is for {grant.origin}, not {self._origin}")
        if extra_scopes := sorted(set(scopes) - self._resource.scopes):
            raise self._create_refusal(
                "grant", f"it has scopes that were not approved: {' '.join(extra_scopes)}"
            )
        if not (grant.token.isascii() and grant.token.isprintable() and grant.token.strip()):
            raise InvalidArgument("the grant's token is empty, or not one line of ASCII")

    def _create_refusal(self, name: str, detail: str) -> GateRefusal:
        return GateRefusal(self._resource.identifier, [Check(name, "failed", detail)])

    async def _record_outcome(self, error: BaseException | None, latency_ms: float) -> None:
        """Report only the class of an exception, because its message may contain call data."""
        outcome: UsageStatus = "failed" if error else "succeeded"
        detail = type(error).__name__ if error else ""
        if isinstance(error, GateRefusal):
            outcome, detail = "refused", str(error)
        result = self._resource.result
        await record_outcome(self._gate.client, result, outcome, detail, latency_ms)


@dataclass
class _CheckedWriteStream(AsyncResource):
    """An MCP write stream that awaits `check` before it sends a request."""

    stream: Any
    check: Callable[[], Awaitable[None]]

    async def send(self, item: SessionMessage) -> None:
        from mcp.types import JSONRPCRequest

        if isinstance(item.message, JSONRPCRequest):
            await self.check()
        await self.stream.send(item)

    @override
    async def aclose(self) -> None:
        await self.stream.aclose()


def _build_launch_command(
    resource: Resource, env: Mapping[str, str], allowed_arguments: Collection[str]
) -> tuple[Command, dict[str, str]]:
    """Return the command and the environment of the package of `resource`.

    `env` supplies the card's variables. Only those in the command are required.
    """
    try:
        config = build_server_config(resource, package=True, allowed_arguments=allowed_arguments)
    except InvalidArgument as error:
        raise InvalidArgument(f"{resource.identifier} has no complete URL, and {error}") from None
    unset_names = {name for name, item in config.variables.items() if item.default is None}
    unset_names -= {*env, *config.find_variables(config.command, *config.args)}
    config = config.omit_variables(unset_names).expand_variables(env)
    return Command(config.command, config.args), {**config.env, **env}


def _is_same_origin(url: str, other_url: str) -> bool:
    try:
        return get_origin(url) == get_origin(other_url)
    except FetchRefused:
        return False


def _unwrap_exception_group(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
