"""The project file: the inputs of a build, and the entry fields that artifacts do not provide."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    HttpUrl,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from ardor.catalog.identifier import is_domain
from ardor.catalog.naming import IdentifierForm
from ardor.catalog.serialization import parse_time
from ardor.config import ConfigPath, Section, format_validation_error, parse_toml, read_text
from ardor.errors import InvalidArgument

PROJECT_FILE = Path("ardor-catalog.toml")
MCP_TOKEN_VARIABLE = "ARDOR_MCP_TOKEN"

# The spec's bounds on `representativeQueries`.
MIN_QUERIES = 2
MAX_QUERIES = 5

_MAX_SIGNATURE_DAYS = 3650

NEW_PROJECT_IDENTIFIER_FORM: IdentifierForm = "name:kind"

_PROJECT_TEMPLATE = """\
# What `ardor build` publishes. Paths are relative to this file.
publisher = {publisher}
identifier_form = {identifier_form}  # changing it changes generated identifiers
base_url = {base_url}  # where the output directory is served
out = {out}
exclude = {exclude}  # glob patterns to skip in directories and skills
inputs = {inputs}  # directories, MCP client configurations and CSV files to build in full
# sign = true  # fail rather than publish without signatures

# Applied to every entry. A resource can override each value.
[defaults]
# owner = "payments-team"
# region = "eu"
# data_classification = "internal"
# cost = "free"
# auth = "oauth2"
# scopes = ["invoices:read"]
# status = "stable"  # or testing, deprecated, retired
"""
_RESOURCE_TEMPLATE = """
[[resources]]
path = {path}
name = {name}  # the end of the identifier; do not change it after publishing
# queries = ["a task in a user's own words", "and another, up to five"]
"""


def _parse_timestamp(value: object) -> datetime:
    if timestamp := parse_time(value):
        return timestamp
    raise ValueError("expected a date such as 2026-03-04 or 2026-03-04T10:00:00Z")


def _validate_domain(text: str) -> str:
    if not is_domain(text):
        raise ValueError("expected an ASCII domain that you own, such as acme.example")
    return text.lower()


def _validate_url(text: str) -> str:
    return str(TypeAdapter(HttpUrl).validate_python(text))


def _validate_base_url(text: str) -> str:
    parts = urlsplit(_validate_url(text))
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise ValueError("expected a URL without a query, a fragment or a credential")
    return parts.geturl().rstrip("/")


Url = Annotated[str, AfterValidator(_validate_url)]


class _ProjectSection(Section):
    """A TOML table that accepts keys in either case style: `display_name` or `displayName`."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, loc_by_alias=False)


class InventoryConfig(_ProjectSection):
    """The fields that are written to an entry's `metadata`."""

    owner: str | None = None
    region: str | None = None
    data_classification: str | None = None
    cost: str | FiniteFloat | None = None
    auth: str | None = None
    scopes: tuple[str, ...] | str | None = None
    status: Literal["testing", "stable", "deprecated", "retired"] | None = None
    successor: str | None = None
    metadata: dict[str, str | bool | int | FiniteFloat] = Field(default_factory=dict)

    def to_metadata(self) -> dict[str, Any]:
        fields = set(InventoryConfig.model_fields) - {"metadata"}
        values = self.model_dump(include=fields, by_alias=True, exclude_none=True)
        if isinstance(self.scopes, tuple):
            values["scopes"] = " ".join(self.scopes)
        return self.metadata | values


class AttestationConfig(_ProjectSection):
    """A reference to an attestation, copied into the entry's trust manifest."""

    type: str
    uri: Url
    media_type: str
    digest: str | None = Field(default=None, pattern=r"^sha256:[0-9a-f]{64}$")


class ResourceConfig(InventoryConfig):
    """One `[[resources]]` table: an input, and overrides for its entry."""

    path: ConfigPath | None = None
    mcp: Url | None = None
    credential_env: str | None = None
    endpoint: Url | None = None
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9._-]+([:/][A-Za-z0-9._-]+)*$")
    display_name: str | None = None
    description: str | None = None
    version: str | None = None
    updated_at: Annotated[datetime, BeforeValidator(_parse_timestamp)] | None = None
    tags: tuple[str, ...] | None = None
    capabilities: tuple[str, ...] | None = None
    queries: tuple[str, ...] | None = Field(
        default=None, min_length=MIN_QUERIES, max_length=MAX_QUERIES
    )
    attestations: tuple[AttestationConfig, ...] = ()

    @model_validator(mode="after")
    def _validate_input(self) -> Self:
        if not (self.path or self.mcp):
            raise ValueError("set `path` to a file or a skill directory, or `mcp` to a server URL")
        if self.endpoint and self.path:
            raise ValueError("`endpoint` cannot be combined with `path`; put the URL in the card")
        return self


class Project(_ProjectSection):
    """The top-level table of the project file."""

    publisher: Annotated[str, AfterValidator(_validate_domain)] | None = None
    identifier_form: IdentifierForm = "kind:name"
    base_url: Annotated[str, AfterValidator(_validate_base_url)] | None = None
    out: ConfigPath | None = None
    display_name: str | None = None
    inputs: tuple[ConfigPath, ...] = ()
    exclude: tuple[str, ...] = ()
    keep_versions: NonNegativeInt = 20
    sign: bool = False
    signature_days: PositiveInt = Field(default=365, le=_MAX_SIGNATURE_DAYS)
    defaults: InventoryConfig = Field(default_factory=InventoryConfig)
    resources: tuple[ResourceConfig, ...] = ()


class Destination(NamedTuple):
    """Who publishes a catalog, where it is served, and where it is written."""

    publisher: str
    base_url: str
    output_directory: Path


def resolve_destination(project: Project) -> Destination:
    """Apply the default base URL. Raises `InvalidArgument` if `publisher` or `out` is unset."""
    if not (project.publisher and project.out):
        missing_flag = "--out DIR" if project.publisher else "--publisher DOMAIN"
        raise InvalidArgument(f"pass {missing_flag}, or create {PROJECT_FILE} with `ardor init`")
    base_url = project.base_url or f"https://{project.publisher}"
    return Destination(project.publisher, base_url, project.out)


def load_project(file: Path | None, **flags: Any) -> Project:
    """Read `file`, if given, and override its values with the non-empty `flags`.

    Raises `InvalidArgument` if the file or a flag is invalid.
    """
    overrides = _validate_project(
        {name: value for name, value in flags.items() if value}, "invalid option"
    )
    if not file:
        return overrides
    project = _validate_project(parse_toml(read_text(file), file), str(file), file.parent)
    return project.model_copy(
        update={key: getattr(overrides, key) for key in overrides.model_fields_set}
    )


def _validate_project(values: dict[str, Any], source: str, directory: Path = Path()) -> Project:
    try:
        return Project.model_validate(values, context={"directory": directory})
    except ValidationError as error:
        raise InvalidArgument(f"{source}: {format_validation_error(error)}") from None


def format_project_file(
    publisher: str,
    base_url: str,
    output_directory: str,
    exclude: list[str],
    names_by_path: dict[str, str],
    inputs: list[str],
    urls: list[str],
) -> str:
    """Return the text of a new project file, with one resource for each path and URL."""
    header = _PROJECT_TEMPLATE.format(
        publisher=_quote_toml_string(publisher),
        identifier_form=_quote_toml_string(NEW_PROJECT_IDENTIFIER_FORM),
        base_url=_quote_toml_string(base_url),
        exclude=_format_toml_array(exclude),
        inputs=_format_toml_array(inputs),
        out=_quote_toml_string(output_directory),
    )
    tables = (
        _RESOURCE_TEMPLATE.format(path=_quote_toml_string(path), name=_quote_toml_string(name))
        for path, name in names_by_path.items()
    )
    url_tables = (f"\n[[resources]]\nmcp = {_quote_toml_string(url)}\n" for url in urls)
    return "".join([header, *tables, *url_tables])


def _format_toml_array(texts: list[str]) -> str:
    return f"[{', '.join(map(_quote_toml_string, texts))}]"


def _quote_toml_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
