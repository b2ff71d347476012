"""The MCP stdio transport on the event loop. The SDK's own costs three thread switches per call."""

import asyncio
import os
import stat
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from mcp.server.stdio import stdio_server


@asynccontextmanager
async def open_stdio_transport() -> AsyncIterator[Any]:
    """Yield the SDK's streams. They use threads only if stdin and stdout are not POSIX pipes."""
    pipes = cast(Any, await _StandardPipes.open_pipes() if _has_separate_pipes() else None)
    async with stdio_server(pipes, pipes) as streams:
        yield streams


def _has_separate_pipes() -> bool:
    if sys.platform == "win32":
        return False
    files = [os.fstat(descriptor) for descriptor in range(3)]
    is_pipe = all(stat.S_ISFIFO(file.st_mode) or stat.S_ISSOCK(file.st_mode) for file in files[:2])
    return is_pipe and len({(file.st_dev, file.st_ino) for file in files}) == len(files)


class _StandardPipes:
    """Stdin and stdout, with the methods of `anyio.AsyncFile` that the SDK calls."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open_pipes(cls) -> _StandardPipes:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=sys.maxsize)
        stdin, stdout = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # Stray output must not corrupt the protocol.
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), stdin)
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), stdout
        )
        transport.set_write_buffer_limits(0)  # `flush` then waits for every byte.
        return cls(reader, asyncio.StreamWriter(transport, protocol, None, loop))

    def __aiter__(self) -> AsyncIterator[str]:
        return (line.decode(errors="replace") async for line in self._reader)

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        await self._writer.drain()
