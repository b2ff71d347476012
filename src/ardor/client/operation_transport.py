"""An HTTP transport that passes each request to an API through a `ToolGate`, as its operation."""

import re
from dataclasses import dataclass
from functools import partial
from typing import override
from urllib.parse import unquote

import httpx2

from ardor.catalog.entry import compute_digest
from ardor.catalog.openapi import ANNOTATIONS_BY_METHOD
from ardor.catalog.tools import Tool
from ardor.client.resource import Resource
from ardor.client.tool_gate import ToolGate

_PATH_PARAMETER_PATTERN = re.compile(r"\{[^{}/]*\}")


@dataclass(frozen=True)
class OperationTransport(httpx2.AsyncBaseTransport):
    transport: httpx2.AsyncBaseTransport
    tool_gate: ToolGate
    resource: Resource
    base_path: str
    """The path of the API's server URL."""

    @override
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        # Not decoded, so that an encoded slash in a parameter stays within its segment.
        path = (
            request.url.raw_path.decode().partition("?")[0].removeprefix(self.base_path.rstrip("/"))
        )
        tool = find_operation(self.resource.artifact.tools, request.method, path)
        arguments = {"target": request.url.raw_path.decode()}
        if isinstance(request.stream, httpx2.ByteStream):  # any other body is read only once
            arguments["body"] = compute_digest(request.read())
        confirm = partial(self.tool_gate.confirm_with_report, self.resource)
        async with self.tool_gate.authorize_call(
            self.resource, tool, arguments, confirm=confirm
        ) as call:
            response = await self.transport.handle_async_request(request)
            call.is_error = response.is_error
            return response


def find_operation(tools: tuple[Tool, ...], method: str, path: str) -> Tool:
    """Return the operation of a request, preferring fewer parameters, then a longer fixed text.

    A request that the description lacks is named by its method alone: its path may hold arguments.
    """
    matches = [
        (tool.http.path.count("{"), -len(_PATH_PARAMETER_PATTERN.sub("", tool.http.path)), index)
        for index, tool in enumerate(tools)
        if tool.http and tool.http.method == method and _is_path_match(tool.http.path, path)
    ]
    if matches:
        return tools[min(matches)[-1]]
    return Tool(method, annotations=dict(ANNOTATIONS_BY_METHOD.get(method.lower(), {})))


def _is_path_match(template: str, path: str) -> bool:
    """Compare segments. Within one, only the text before and after its parameters counts."""
    template_segments, segments = _split_path(template), _split_path(path)
    return len(template_segments) == len(segments) and all(
        segment == literals[0]
        if len(literals) == 1
        else segment.startswith(literals[0]) and segment.endswith(literals[-1])
        for literals, segment in zip(
            map(_PATH_PARAMETER_PATTERN.split, template_segments), segments, strict=True
        )
    )


def _split_path(path: str) -> list[str]:
    return [unquote(segment) for segment in path.strip("/").split("/")]
