"""An MCP host whose only server is `ardor gateway`. It uses nothing but the official SDK."""

from typing import Any

from mcp import Client, types

from ardor.cli.terminal import print_line  # Escapes control characters in publishers' text.


class Host:
    """Makes the calls that a model would make, given the gateway's three tools."""

    def __init__(self, gateway: Client) -> None:
        self._gateway = gateway

    async def run_task(self, task: str, arguments: dict[str, Any]) -> None:
        tool = (await self._find_tools(task))["results"][0]
        print_line(f"  found       {tool['name']} of {tool['identifier']}")
        await self.call_tool(tool["identifier"], tool["name"], arguments)

    async def call_tool(self, identifier: str, name: str, arguments: dict[str, Any]) -> None:
        request = {"identifier": identifier, "name": name, "arguments": arguments}
        _print_result("call_tool", await self._gateway.call_tool("call_tool", request))

    async def read_skill(self, task: str) -> None:
        identifier = (await self._find_tools(task))["resources"][0]["identifier"]
        print_line(f"  found       {identifier}")
        result = await self._gateway.call_tool("read_skill", {"identifier": identifier})
        _print_result("read_skill", result)

    async def _find_tools(self, task: str) -> dict[str, Any]:
        print_line(f"  find_tools  {task!r}")
        return (await self._gateway.call_tool("find_tools", {"query": task})).structured_content


def _print_result(label: str, result: types.CallToolResult) -> None:
    last_line = result.content[0].text.strip().splitlines()[-1]
    print_line(f"  {label:11} {last_line}", "red" if result.is_error else "")
