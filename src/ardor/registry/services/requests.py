"""The request bodies of the admin API. Their class names are schema names in OpenAPI."""

from typing import Annotated

from pydantic import ConfigDict, Field, StringConstraints

from ardor.catalog.entry import Lifecycle, RevocationKind
from ardor.catalog.wire import Scalar, WireModel
from ardor.settings import Role, SourceSettings

_NO_CONTROL_CHARACTERS = r"^[^\x00-\x08\x0b-\x1f]*$"
PlainText = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=2000, pattern=_NO_CONTROL_CHARACTERS)
]
NonEmptyText = Annotated[PlainText, StringConstraints(min_length=1)]


class AddSource(SourceSettings):
    model_config = ConfigDict(str_min_length=0)  # rejects unpaired surrogates, as `WireModel` does


class Refresh(WireModel):
    locations: list[NonEmptyText] = Field(
        default=[], description="The sources to crawl; empty for all."
    )


class Decide(WireModel):
    identifier: NonEmptyText
    version: PlainText | None = Field(
        default=None, description="Required if several versions are held."
    )
    content: PlainText | None = Field(
        default=None,
        description="The digest of the reviewed content. Required for an approval. "
        "The request is rejected if the content has changed.",
    )
    overturns: int | None = Field(
        default=None,
        description="The `id` of the decision in force on this content, as the reviewer saw it. "
        "Omit it if there was none. The request is refused if another decision is in force.",
    )
    approve: bool
    reason: PlainText = ""


class Revoke(WireModel):
    kind: RevocationKind = "identifier"
    value: NonEmptyText
    version: PlainText = ""
    tool: NonEmptyText | None = Field(
        default=None, description="Revoke only the tool with this name, of the identifier `value`."
    )
    reason: NonEmptyText
    public: bool = False
    """Show the revocation to every reader, whatever it covers."""


class Override(WireModel):
    """An omitted member keeps its value. A null member restores the publisher's value."""

    identifier: NonEmptyText
    lifecycle: Lifecycle | None = None
    successor: NonEmptyText | None = None
    groups: list[NonEmptyText] | None = None
    publish: bool | None = None
    inventory: dict[str, Scalar | None] | None = None
    reason: PlainText = ""


class IssueToken(WireModel):
    name: NonEmptyText
    roles: list[Role] = Field(default=["reader"], min_length=1)
    groups: tuple[NonEmptyText, ...] = ()
    publishers: tuple[NonEmptyText, ...] = ()
    days: float = Field(default=90, gt=0, le=3660)


class ResetLearning(WireModel):
    identifier: NonEmptyText | None = Field(default=None, description="Null for every entry.")
    caller: NonEmptyText | None = Field(default=None, description="Null for every caller.")


class PolicyText(WireModel):
    policy: str


class Probe(WireModel):
    identifiers: list[NonEmptyText] = Field(default=[], description="Empty for every entry.")
    accept: bool = Field(
        default=False, description="Make the tools that each server lists now its baseline."
    )
