"""Sends one message to an A2A agent, and converts its reply. The SDK loads slowly."""

# The protobuf library has no type annotations.
# mypy: allow-untyped-calls

import json
from contextlib import suppress

import anyio
from a2a.client import Client
from a2a.helpers import get_message_text, new_text_message
from a2a.types import (
    CancelTaskRequest,
    Part,
    Role,
    SendMessageRequest,
    StreamResponse,
    TaskState,
    TaskStatus,
)
from google.protobuf.json_format import MessageToDict
from mcp import types
from mcp.shared.dispatcher import ProgressFnT

from ardor.catalog.serialization import Json, get_string
from ardor.catalog.tools import A2A_MESSAGE_ARGUMENT
from ardor.gateway.http_client import create_binary_content

_CANCEL_TIMEOUT_SECONDS = 2
_ERROR_STATES = (
    TaskState.TASK_STATE_FAILED,
    TaskState.TASK_STATE_CANCELED,
    TaskState.TASK_STATE_REJECTED,
    TaskState.TASK_STATE_AUTH_REQUIRED,
)


async def send_message(
    agent: Client, arguments: Json, report_progress: ProgressFnT
) -> types.CallToolResult:
    """Send the message in `arguments`, and wait for the reply. Cancellation cancels the task.

    The optional arguments `taskId` and `contextId` continue an earlier exchange.
    """
    message = new_text_message(arguments[A2A_MESSAGE_ARGUMENT], role=Role.ROLE_USER)
    message.task_id = get_string(arguments, "taskId")
    message.context_id = get_string(arguments, "contextId")
    reply, update_count = _AgentReply(), 0
    try:
        async for event in agent.send_message(SendMessageRequest(message=message)):
            reply.apply_event(event)
            if event.HasField("status_update"):
                update_count += 1
                text = get_message_text(event.status_update.status.message)
                await report_progress(update_count, None, text or None)
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(_CANCEL_TIMEOUT_SECONDS, shield=True), suppress(Exception):
            if reply.task_id:
                await agent.cancel_task(CancelTaskRequest(id=reply.task_id))
        raise
    return reply.to_result()


class _AgentReply:
    """The state of a task, or a direct message, built from a stream of events."""

    def __init__(self) -> None:
        self.task_id = self._context_id = ""
        self._status = TaskStatus()
        self._parts_by_artifact: dict[str, list[Part]] = {}

    def apply_event(self, event: StreamResponse) -> None:
        match event.WhichOneof("payload"):
            case "message":
                self._status.message.CopyFrom(event.message)
                self._context_id = event.message.context_id
            case "task":
                task = event.task
                self.task_id, self._context_id, self._status = task.id, task.context_id, task.status
                self._parts_by_artifact = {
                    item.artifact_id: [*item.parts] for item in task.artifacts
                }
            case "status_update":
                update = event.status_update
                self.task_id, self._context_id = update.task_id, update.context_id
                self._status = update.status
            case "artifact_update":
                artifact = event.artifact_update.artifact
                parts = self._parts_by_artifact.setdefault(artifact.artifact_id, [])
                parts[len(parts) if event.artifact_update.append else 0 :] = artifact.parts

    def to_result(self) -> types.CallToolResult:
        parts = [part for parts in self._parts_by_artifact.values() for part in parts]
        content = [_convert_part(part) for part in (*parts, *self._status.message.parts)]
        state = self._status.state
        if self.task_id and (state != TaskState.TASK_STATE_COMPLETED or not content):
            task = {
                "state": MessageToDict(self._status).get("state"),
                "taskId": self.task_id,
                "contextId": self._context_id,
            }
            content.append(types.TextContent(text=json.dumps(task)))
        return types.CallToolResult(content=content, is_error=state in _ERROR_STATES)


def _convert_part(part: Part) -> types.ContentBlock:
    match part.WhichOneof("content"):
        case "raw":
            return create_binary_content(part.raw, part.media_type, "urn:a2a:part")
        case "url":
            name, media_type = part.filename or part.url, part.media_type or None
            return types.ResourceLink(name=name, uri=part.url, mime_type=media_type)
        case "data":
            return types.TextContent(text=json.dumps(MessageToDict(part.data), ensure_ascii=False))
    return types.TextContent(text=part.text)
