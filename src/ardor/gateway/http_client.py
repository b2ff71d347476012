"""The HTTP client for calls to APIs and agents, and the conversion of a body to MCP content."""

import base64
from collections.abc import AsyncIterator
from typing import override

import httpx2
from mcp import types

from ardor.client.errors import BadReply
from ardor.client.mcp_session import raise_if_unauthenticated
from ardor.net.fetcher import Fetcher


def create_http_client(fetcher: Fetcher, max_bytes: int) -> httpx2.AsyncClient:
    """Return a client that checks addresses, follows no redirect and reads up to `max_bytes`."""

    async def limit_response(response: httpx2.Response) -> None:
        if response.headers.get("content-encoding", "identity") != "identity":
            raise BadReply("the response is compressed, despite `Accept-Encoding: identity`")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _LimitedStream(response.stream, max_bytes)

    return httpx2.AsyncClient(
        transport=fetcher.create_transport(),
        headers={"Accept-Encoding": "identity"},
        event_hooks={"response": [raise_if_unauthenticated, limit_response]},
        trust_env=False,
        timeout=None,
    )


def create_binary_content(content: bytes, media_type: str, uri: str) -> types.ContentBlock:
    """Return `content` as an image, as audio, or else as an embedded resource named `uri`."""
    data = base64.b64encode(content).decode()
    if media_type.startswith("image/"):
        return types.ImageContent(data=data, mime_type=media_type)
    if media_type.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=media_type)
    resource = types.BlobResourceContents(uri=uri, blob=data, mime_type=media_type or None)
    return types.EmbeddedResource(resource=resource)


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, max_bytes: int) -> None:
        self._stream, self._max_bytes = stream, max_bytes

    @override
    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async for chunk in self._stream:
            if (byte_count := byte_count + len(chunk)) > self._max_bytes:
                raise BadReply(f"the response exceeds limits.artifact_bytes ({self._max_bytes:,})")
            yield chunk

    @override
    async def aclose(self) -> None:
        await self._stream.aclose()
