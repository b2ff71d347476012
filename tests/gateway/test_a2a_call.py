"""Calls to A2A agents."""

import asyncio
import json

import pytest
from a2a.helpers import new_raw_part, new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from a2a.types import TaskState

from ardor.catalog import media
from tests.support.gateway import (
    call_tool,
    find_tools,
    get_error,
    get_text,
    open_gateway,
    wait_until_true,
)
from tests.support.resources import run_travel_agent

pytestmark = pytest.mark.anyio


class TaskExecutor(AgentExecutor):
    """Runs a task whose course the message selects."""

    def __init__(self, calls):
        self._calls = calls

    async def execute(self, context, event_queue):
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)

        async def set_state(state, text):
            await updater.update_status(state, updater.new_agent_message([new_text_part(text)]))

        await set_state(TaskState.TASK_STATE_WORKING, "searching")
        match context.get_user_input():
            case "fail":
                await set_state(TaskState.TASK_STATE_FAILED, "sold out")
            case "ask":
                await set_state(TaskState.TASK_STATE_INPUT_REQUIRED, "Where to?")
            case "hang":
                await asyncio.Event().wait()
            case text:
                await updater.add_artifact([new_text_part(text)], "ticket")
                await updater.add_artifact(
                    [new_raw_part(b"\x89PNG", "image/png")], "ticket", append=True
                )
                await updater.complete()

    async def cancel(self, context, event_queue):
        self._calls.append("cancelled")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def test_agent_is_found_and_called_with_its_credential(registry, monkeypatch):
    monkeypatch.setenv("TRAVEL_TOKEN", "s3cr3t")
    with run_travel_agent() as agent:
        identifier = registry.publish_entry(agent.card, media.A2A)
        table = {"identifier": identifier, "origin": agent.origin, "credential_env": "TRAVEL_TOKEN"}
        async with open_gateway(
            registry.url, settings={"gateway": {"resources": [table]}}
        ) as gateway:
            assert "Book" in await find_tools(gateway, "book a flight")
            assert "required" in get_error(await call_tool(gateway, identifier, "Book"))
            result = await call_tool(gateway, identifier, "Book", {"message": "Tokyo"})
    assert get_text(result) == "Booked: Tokyo"
    assert [headers["authorization"] for headers in agent.requests] == ["Bearer s3cr3t"]


async def test_task_states_artifacts_progress_and_cancellation_pass_through(registry):
    messages = []

    async def record_progress(_, __, message):
        messages.append(message)

    async def send_message(message, **members):
        arguments = {"message": message, **members}
        return await call_tool(
            gateway, identifier, "Book", arguments, progress_callback=record_progress
        )

    with run_travel_agent(TaskExecutor, streaming=True) as agent:
        identifier = registry.publish_entry(agent.card, media.A2A)
        async with open_gateway(registry.url) as gateway:
            assert "sold out" in get_error(await send_message("fail"))
            question = await send_message("ask")
            assert get_text(question) == "Where to?"
            task = json.loads(question.content[-1].text)
            assert task.pop("state") == "TASK_STATE_INPUT_REQUIRED"
            text, image = (await send_message("Tokyo", **task)).content
            assert (text.text, image.data) == ("Tokyo", "iVBORw==")
            messages.clear()
            call = asyncio.create_task(send_message("hang"))
            await wait_until_true(lambda: messages == ["searching"])
            call.cancel()
            await wait_until_true(lambda: agent.calls == ["cancelled"])
