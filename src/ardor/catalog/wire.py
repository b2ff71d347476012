"""Request and response models of the ARD API, named as in the specification."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt
from pydantic.alias_generators import to_camel

from ardor.catalog.serialization import Json

MAX_PAGE_SIZE = 100
SEARCH_ID_HEADER = "Ardor-Search-Id"
"""Identifies the audit record of a search, to which a client appends usage outcomes."""
PARTIAL_HEADER = "Ardor-Partial"
"""Lists the upstream registries whose results are missing from a response."""

Scalar = str | bool | int | float
Filter = dict[str, Scalar | list[Scalar]]
FederationMode = Literal["auto", "referrals", "none"]
Match = Literal["strong", "weak"]
Positive = Annotated[StrictInt, Field(ge=1)]


class WireModel(BaseModel):
    """Base class of API messages. Members are camelCase, and an unknown member is an error."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        allow_inf_nan=False,
        str_min_length=0,  # any string constraint makes Pydantic reject unpaired surrogates
    )


class Query(WireModel):
    text: str | None = None
    filter: Filter | None = None
    context: Any = Field(default=None, alias="@context")


class SearchQuery(Query):
    text: str


class SearchRequest(WireModel):
    query: SearchQuery
    federation: FederationMode = "auto"
    page_size: Positive = Field(default=10, description="A size over 100 is read as 100.")
    page_token: str | None = None


class ToolResult(WireModel):
    """One tool of an entry. An Ardor extension, returned by `POST /tools/search`."""

    model_config = ConfigDict(extra="ignore")  # a later registry may add members

    identifier: str = Field(description="The identifier of the entry that has the tool.")
    version: str | None = Field(default=None, description="The version of that entry.")
    name: str
    description: str = ""
    input_schema: Json
    annotations: Json | None = Field(default=None, description="MCP tool annotations, unverified.")
    confirm: list[str] | None = Field(default=None, description="Rules that need a confirmation.")
    score: int = Field(description="Relevance from 0 to 100.")
    match: Match = Field(description="`weak` if the tool probably does not serve the query.")


class ToolSearchResponse(WireModel):
    results: list[ToolResult]
    page_token: str | None = None


class FacetRequest(WireModel):
    field: str = Field(min_length=1)
    limit: Positive = 20
    min_count: Annotated[StrictInt, Field(ge=0)] = 1


class ResultType(WireModel):
    facets: list[FacetRequest]


class ExploreRequest(WireModel):
    query: Query | None = None
    result_type: ResultType


class Bucket(WireModel):
    value: str
    count: int


class Facet(WireModel):
    buckets: list[Bucket]
    other_count: int = 0


class ExploreResponse(WireModel):
    result_type: Literal["facets"] = "facets"
    facets: dict[str, Facet]


class ListResponse(WireModel):
    items: list[Json]
    total: int | None = None
    page_token: str | None = None


class ErrorBody(WireModel):
    error_code: str
    message: str


class Outcome(WireModel):
    """A client's use of a result. An Ardor extension, sent to `POST /searches/{id}/outcomes`."""

    identifier: str = Field(max_length=1024)
    version: str | None = Field(default=None, max_length=256)
    outcome: Literal["chosen", "refused", "succeeded", "failed"]
    detail: str = Field(default="", max_length=2000)
    latency_ms: float | None = Field(default=None, ge=0)
