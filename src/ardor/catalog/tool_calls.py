"""Messages of `POST /tools/check` and `POST /tools/outcomes`, which are Ardor extensions."""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from ardor.catalog.serialization import Json
from ardor.catalog.tools import to_storable_object
from ardor.catalog.wire import Outcome, WireModel

MAX_BATCH_SIZE = 32
"""Maximum number of checks or outcomes in one request."""
MAX_TOOL_NAME_LENGTH = 1024

ToolName = Annotated[
    str, Field(min_length=1, max_length=MAX_TOOL_NAME_LENGTH, pattern=r"^[^\x00-\x1f]*$")
]


class ToolCheck(WireModel):
    """A tool that the caller is about to call or to offer."""

    identifier: str
    version: str = ""
    digests: list[str] = Field(default=[], description="The digests of the entry's artifact.")
    keys: list[str] = Field(default=[], description="The keys that signed the entry.")
    name: ToolName
    annotations: Annotated[Json, AfterValidator(to_storable_object)] = Field(
        default={}, description="The tool's MCP annotations."
    )
    entry: str | None = Field(
        default=None, description="The entry as JSON text, if a decision has `needsEntry`."
    )


class ToolCheckRequest(WireModel):
    tools: list[ToolCheck] = Field(max_length=MAX_BATCH_SIZE)


class ToolDecision(WireModel):
    """The registry's decision on one `ToolCheck`."""

    model_config = ConfigDict(extra="ignore")

    served: bool = Field(description="Whether the registry serves the entry to this caller.")
    revoked: str | None = Field(description="The reason, if the entry or the tool is revoked.")
    denied: dict[str, str] = Field(description="The message of each tool rule that denies it.")
    confirm: dict[str, str] = Field(description="Likewise for tool rules with `confirm`.")
    needs_entry: bool = Field(
        default=False, description="True if tool rules were skipped for lack of the `entry`."
    )
    entry_confirm: list[str] = Field(description="The entry's current `ardor.confirm`.")


class ToolCheckResponse(WireModel):
    model_config = ConfigDict(extra="ignore")

    decisions: list[ToolDecision] = Field(description="One for each of `tools`, in order.")


class ToolOutcome(Outcome):
    """The outcome of one tool call."""

    search_id: str | None = Field(default=None, description="The search that offered the tool.")
    tool: str = Field(min_length=1, max_length=MAX_TOOL_NAME_LENGTH)
    arguments_digest: str = Field(
        pattern=r"^sha256:[0-9a-f]{64}$", description="Of the arguments in RFC 8785 form."
    )


class ToolOutcomeRequest(WireModel):
    outcomes: list[ToolOutcome] = Field(max_length=MAX_BATCH_SIZE)
