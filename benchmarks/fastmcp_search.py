"""Runs queries through FastMCP's BM25 tool search, in the environment that has FastMCP.

It reads `{"tools", "queries", "depth"}` on stdin, and writes the indexes in `tools` of each query's
results, as a JSON array of arrays.
"""

import asyncio
import json
import sys

from fastmcp import Client, FastMCP
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool


async def main() -> None:
    request = json.load(sys.stdin)
    server = FastMCP("tools", transforms=[BM25SearchTransform(max_results=request["depth"])])
    indexes_by_name: dict[str, int] = {}
    for index, tool in enumerate(request["tools"]):
        name = tool["name"]
        while name in indexes_by_name:  # names are unique in a server, and `_` is not indexed
            name += "_"
        indexes_by_name[name] = index
        description, schema = tool["description"], tool["inputSchema"]
        server.add_tool(Tool(name=name, description=description, parameters=schema))
    rankings = []
    async with Client(server) as client:
        for query in request["queries"]:
            reply = await client.call_tool("search_tools", {"query": query})
            results = json.loads(reply.content[0].text) if reply.content else []
            rankings.append([indexes_by_name[tool["name"]] for tool in results])
    json.dump(rankings, sys.stdout)


if __name__ == "__main__":
    asyncio.run(main())
