"""FastMCP's proxy over stdio, in the environment that has FastMCP.

python fastmcp_proxy.py default|shared COMMAND [ARGUMENT...]

`shared` reuses one connected client for every request, which is its fastest configuration.
"""

import asyncio
import logging
import sys

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy


async def main() -> None:
    mode, command, *args = sys.argv[1:]
    logging.getLogger("fastmcp").setLevel(logging.WARNING)
    transport = StdioTransport(command, args)
    if mode == "default":
        return await create_proxy(transport).run_async(show_banner=False, log_level="WARNING")
    async with Client(transport) as client:
        await create_proxy(client).run_async(show_banner=False, log_level="WARNING")


if __name__ == "__main__":
    asyncio.run(main())
