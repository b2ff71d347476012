"""Runs one example with a scripted model, in the environment that has the frameworks.

Standard input is a JSON object with the `framework`, the example's `code`, and the `calls` that
the model makes, one in each turn. The last output line has the tool results that the model read.
"""

import ast
import asyncio
import json
import sys


def create_openai_model(calls, outputs):
    from agents.testing import ScriptedModel, assistant_message, function_call

    class RecordingModel(ScriptedModel):
        async def get_response(self, *args, **kwargs):
            response = await super().get_response(*args, **kwargs)
            outputs[:] = [item["output"] for item in self.calls[-1].input if "output" in item]
            return response

    steps = [[function_call(*call, call_id=str(index))] for index, call in enumerate(calls)]
    return RecordingModel([*steps, [assistant_message("Done.")]])


def create_langchain_model(calls, outputs):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class ScriptedModel(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, messages, *_, **__):
            outputs[:] = [message.content for message in messages if message.type == "tool"]
            tool_calls = [
                {"name": name, "args": arguments, "id": str(len(outputs))}
                for name, arguments in calls[len(outputs) :][:1]
            ]
            message = AIMessage("Done.", tool_calls=tool_calls)
            return ChatResult(generations=[ChatGeneration(message=message)])

    return ScriptedModel()


def create_pydantic_ai_model(calls, outputs):
    from pydantic_ai import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def generate_response(messages, _):
        parts = [part for message in messages for part in message.parts]
        outputs[:] = [part.content for part in parts if part.part_kind == "tool-return"]
        tool_calls = [ToolCallPart(*call) for call in calls[len(outputs) :][:1]]
        return ModelResponse(tool_calls or [TextPart("Done.")])

    return FunctionModel(generate_response)


def create_adk_model(calls, outputs):
    from google.adk.models import BaseLlm, LlmResponse
    from google.genai.types import Content, Part

    class ScriptedModel(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            parts = [part for content in llm_request.contents for part in content.parts]
            outputs[:] = [
                part.function_response.response for part in parts if part.function_response
            ]
            tool_calls = [
                Part.from_function_call(name=name, args=arguments)
                for name, arguments in calls[len(outputs) :][:1]
            ]
            yield LlmResponse(
                content=Content(role="model", parts=tool_calls or [Part(text="Done.")])
            )

    return ScriptedModel(model="scripted")


MODEL_FACTORIES = {
    "OpenAI Agents SDK": create_openai_model,
    "LangChain": create_langchain_model,
    "Pydantic AI": create_pydantic_ai_model,
    "Google ADK": create_adk_model,
}


async def accept_elicitation(*_):
    from mcp.types import ElicitResult

    return ElicitResult(action="accept", content={})


async def accept_fastmcp_elicitation(*_):
    return {}


if __name__ == "__main__":
    request, outputs = json.load(sys.stdin), []
    variables = {
        "model": MODEL_FACTORIES[request["framework"]](request["calls"], outputs),
        "task": "Repeat a text.",
        "accept_elicitation": accept_elicitation,
        "accept_fastmcp_elicitation": accept_fastmcp_elicitation,
    }
    code = compile(request["code"], "<example>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    asyncio.run(eval(code, variables))
    print("\n" + json.dumps([json.dumps(output, default=str) for output in outputs]))
