"""Measures the gateway: the size of its results, its added latency, and concurrent calls.

python -m benchmarks.gateway TOOL_SET_DIRECTORY

The directory has a catalog.json whose cards list tools, and a queries.jsonl.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download
from mcp import Client, StdioServerParameters, types
from tokenizers import Tokenizer

from ardor.catalog.serialization import Json
from ardor.cli.terminal import print_table
from ardor.client.model_output import format_output
from ardor.evaluate.datasets import read_queries
from ardor.evaluate.metrics import compute_percentiles
from benchmarks.contenders import BENCHMARKS_DIRECTORY, ArdorContender, install_peer
from benchmarks.tools import FASTMCP_VERSION

TOKENIZER = "openai-community/gpt2"
ECHO_COMMAND = [sys.executable, "-P", str(BENCHMARKS_DIRECTORY / "echo_server.py")]
ECHO_IDENTIFIER = "urn:air:gateway.localhost:echo:mcp"
RESULT_COUNT = 5
CONCURRENT_CALL_COUNT = 100
ROUND_COUNT = 10
PAUSE_SECONDS = 1
"""Longer than the gateway relies on a tool listing or a registry's decision."""

type Call = Callable[[str], Awaitable[types.CallToolResult]]


def create_client(command: list[str], directory: Path) -> Client:
    env = {**os.environ, "ARDOR_OFFLINE": "1", "XDG_STATE_HOME": str(directory)}
    return Client(StdioServerParameters(command=command[0], args=command[1:], env=env))


def build_gateway_command(*args: object) -> list[str]:
    return [sys.executable, "-m", "ardor", "gateway", *map(str, args)]


async def measure_tokens(registry_url: str, queries: list[str], directory: Path) -> None:
    """Print the tokens in the output of `find_tools`, with and without the schemas."""
    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json")).compile()
    counts: dict[str, list[int]] = {"Besides schemas": [], "With schemas": []}

    def count_tokens(output: Json) -> int:
        return len(tokenizer.encode(format_output(output)).ids)

    command = build_gateway_command("--registry", registry_url)
    async with create_client(command, directory) as gateway:
        tools = (await gateway.list_tools()).model_dump(by_alias=True, exclude_none=True)
        for query in queries:
            result = await gateway.call_tool("find_tools", {"query": query, "limit": RESULT_COUNT})
            if len((output := result.structured_content)["results"]) == RESULT_COUNT:
                counts["With schemas"].append(count_tokens(output))
                for tool in output["results"]:
                    del tool["inputSchema"]
                counts["Besides schemas"].append(count_tokens(output))
    rows = [(name, len(values), median(values), max(values)) for name, values in counts.items()]
    print_table(("Tokens of five results", "Queries", "Median", "Maximum"), rows)
    print(f"The gateway's own tool definitions take {count_tokens(tools)} tokens.\n")


async def open_routes(stack: AsyncExitStack, directory: Path) -> dict[str, Call]:
    """Return a call to the echo tool for each route to it, after a first call has connected."""
    client_config = directory / "mcp.json"
    servers = {"echo": {"command": ECHO_COMMAND[0], "args": ECHO_COMMAND[1:]}}
    client_config.write_text(json.dumps({"mcpServers": servers}))
    python = install_peer("fastmcp-search", [f"fastmcp=={FASTMCP_VERSION}"])
    proxy = [str(python), "-P", str(BENCHMARKS_DIRECTORY / "fastmcp_proxy.py")]

    async def open_route(command: list[str], is_gateway: bool = False) -> Call:
        client = await stack.enter_async_context(create_client(command, directory))
        target = {"identifier": ECHO_IDENTIFIER, "name": "echo"}

        async def call_echo(text: str) -> types.CallToolResult:
            if is_gateway:
                return await client.call_tool("call_tool", target | {"arguments": {"text": text}})
            return await client.call_tool("echo", {"text": text})

        await time_call(call_echo, "connect")
        return call_echo

    return {
        "Direct": await open_route(ECHO_COMMAND),
        "Ardor": await open_route(build_gateway_command(client_config), is_gateway=True),
        "FastMCP proxy": await open_route([*proxy, "default", *ECHO_COMMAND]),
        "FastMCP proxy, shared client": await open_route([*proxy, "shared", *ECHO_COMMAND]),
    }


async def time_call(call: Call, text: str) -> float:
    """Return the duration of one call. Raises `RuntimeError` unless it returns `text`."""
    start_time = time.perf_counter()
    result = await call(text)
    seconds = time.perf_counter() - start_time
    if result.is_error or result.structured_content != {"result": text}:
        raise RuntimeError(f"unexpected result: {result.content}")
    return seconds


async def measure_latency(
    routes: dict[str, Call], title: str, calls_per_round: int, pause_seconds: float = 0
) -> None:
    """Print each route's latency. The routes alternate, so that noise affects all equally."""
    durations: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(ROUND_COUNT):
        for name, call in routes.items():
            for index in range(calls_per_round):
                await asyncio.sleep(pause_seconds)
                durations[name].append(await time_call(call, str(index)))
    percentiles = {name: compute_percentiles(seconds) for name, seconds in durations.items()}
    direct_ms = percentiles["Direct"]["p50"]
    rows = (
        (name, f"{ms['p50']:.2f}", f"{ms['p50'] - direct_ms:.2f}", f"{ms['p99']:.2f}")
        for name, ms in percentiles.items()
    )
    print_table((title, "Median ms", "Added ms", "p99 ms"), rows)
    print()


async def measure_concurrency(routes: dict[str, Call]) -> None:
    rows = []
    for name, call in routes.items():
        start_time = time.perf_counter()
        calls = (time_call(call, str(index)) for index in range(CONCURRENT_CALL_COUNT))
        results = await asyncio.gather(*calls, return_exceptions=True)
        failure_count = sum(isinstance(result, Exception) for result in results)
        rows.append((name, failure_count, f"{1000 * (time.perf_counter() - start_time):.0f}"))
    print_table((f"{CONCURRENT_CALL_COUNT} concurrent calls", "Failures", "Total ms"), rows)


async def run_benchmark(tool_set: Path, effort: float, directory: Path) -> None:
    queries = [query.text for query in read_queries(tool_set / "queries.jsonl")]
    settings = f"sources = {json.dumps([str(tool_set.resolve() / 'catalog.json')])}"
    contender = ArdorContender(directory)
    with contender.start_with_settings(directory, settings, pinned=False, policy=False) as registry:
        await measure_tokens(registry.url, queries, directory)
    async with AsyncExitStack() as stack:
        routes = await open_routes(stack, directory)
        await measure_latency(routes, "Consecutive calls", max(round(100 * effort), 1))
        await measure_latency(routes, "After a pause", max(round(2 * effort), 1), PAUSE_SECONDS)
        await measure_concurrency(routes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--effort", type=float, default=1, help="multiplier of call counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ardor-benchmark-") as directory:
        asyncio.run(run_benchmark(args.directory, args.effort, Path(directory)))


if __name__ == "__main__":
    main()
