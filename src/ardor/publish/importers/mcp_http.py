"""Builds a project's resource from the running server that its `mcp` setting names."""

import asyncio
import os
from dataclasses import replace

from ardor.catalog import media
from ardor.catalog.serialization import get_first_text
from ardor.errors import InvalidArgument
from ardor.net.fetcher import Fetcher
from ardor.publish.importers.urls import read_url
from ardor.publish.inputs import BuildInput, create_document_input, get_public_url
from ardor.publish.project import ResourceConfig
from ardor.settings import Settings


def read_live_server(
    resource: ResourceConfig, card: BuildInput | None, publisher: str, settings: Settings
) -> BuildInput:
    """Add the tools of the server at `resource.mcp` to `card`, or return what that URL serves.

    Raises `InvalidArgument` if `card` is not an MCP card or the URL cannot be read.
    """
    if card and card.artifact.type != media.MCP:
        raise InvalidArgument(f"{card.source} is not an MCP card, so `mcp` cannot add tools to it")
    token = os.environ.get(resource.credential_env or "", "").strip()
    if resource.credential_env and not token:
        raise InvalidArgument(f"set {resource.credential_env} to the server's token")
    published = resource.model_copy(
        update={"endpoint": resource.endpoint or get_public_url(resource.mcp)}
    )

    async def read_input() -> BuildInput:
        async with Fetcher(settings.fetch) as fetcher:
            return await read_url(published, token, publisher, fetcher, settings.limits)

    item = asyncio.run(read_input())
    if card:
        if item.artifact.type != media.MCP:
            raise InvalidArgument(f"{item.source} is not an MCP server")
        document = card.artifact.document | {"tools": item.artifact.document.get("tools", [])}
        extended_card = create_document_input(resource, document, media.MCP)
        return replace(extended_card, was_redacted=card.was_redacted)
    version = item.artifact.version or get_first_text(item.artifact.document.get("version"))
    return replace(item, artifact=replace(item.artifact, version=version))
