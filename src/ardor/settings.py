"""The tables of the settings file, and loading them.

A flag overrides the environment, which overrides the file, which overrides the default.
`docs/reference.md` describes the keys.
"""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    HttpUrl,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from ardor.catalog.identifier import is_domain
from ardor.config import (
    MIB,
    ConfigPath,
    Limits,
    Section,
    format_validation_error,
    parse_toml,
    read_text,
)
from ardor.data_directory import DEFAULT_DATA_DIRECTORY, DataLocation, locate_data_directory
from ardor.errors import InvalidArgument
from ardor.net.settings import FetchSettings

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
"""The maximum number of tokens of one passage that a local model encodes."""

DEFAULT_PORT = 8700

Role = Literal["reader", "publisher", "curator", "auditor", "admin"]
Url = Annotated[str, AfterValidator(lambda url: str(TypeAdapter(HttpUrl).validate_python(url)))]


class CrawlSettings(Section):
    # Schedule
    """The `[crawl]` table."""

    interval_seconds: PositiveFloat = 3600
    retry_seconds: PositiveFloat = 30
    max_delay_seconds: PositiveFloat = 86_400
    concurrency: PositiveInt = 64
    remember_days: PositiveFloat = 7

    # Per-host rate limits
    host_concurrency: PositiveInt = 4
    host_delay_seconds: NonNegativeFloat = 0
    max_host_delay_seconds: NonNegativeFloat = 10
    obey_robots: bool = True

    # One source's budget for catalogs and keys
    max_catalogs: PositiveInt = 1_000
    max_hosts: PositiveInt = 100
    max_keys: NonNegativeInt = 1_000
    catalogs_bytes: PositiveInt = 256 * MIB
    catalogs_seconds: PositiveFloat = 300
    probe_seconds: PositiveFloat = 10

    # One source's budget for artifacts and attestations
    max_artifacts: NonNegativeInt = 5_000
    artifacts_bytes: PositiveInt = 256 * MIB
    artifacts_seconds: PositiveFloat = 120
    artifacts_wait_seconds: NonNegativeFloat = 1


class SearchSettings(Section):
    """The `[search]` table."""

    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """A name on the Hugging Face Hub, a directory, or the model's name at `endpoint`."""
    model_folder: ConfigPath | None = None
    """A directory with the files of `model`, so that nothing is downloaded."""
    multilingual: bool = True
    """Use a second model for languages other than English, if `model` is the default."""
    multilingual_folder: ConfigPath | None = None
    """A directory with the files of the second model, so that it is not downloaded."""
    runtime: Literal["onnx", "sentence-transformers"] = "onnx"
    pooling: Literal["mean", "cls"] | None = None
    """Pooling for an ONNX model whose files specify none. The default is `mean`."""
    endpoint: str | None = Field(default=None, pattern=r"^https?://")
    """The base URL of an OpenAI-compatible embeddings API."""
    api_key_env: str | None = None
    batch_size: PositiveInt = 32
    """The maximum number of texts in one request to `endpoint`."""
    query_prefix: str = ""
    passage_prefix: str = ""
    keyword_only: bool = False
    cutoff: int = Field(default=10, ge=0, le=100)
    """The lowest score that counts as a match."""
    learning: bool = True
    """Whether successful calls change the ranking."""
    query_tokens: PositiveInt = 24
    """Approximate limit on the query tokens that a small model encodes. Keyword search uses all."""
    threads: PositiveInt | None = None
    """Threads for encoding entries. The default is one per core, up to four."""


def _validate_domain(text: str) -> str:
    if not is_domain(text):
        raise ValueError("write a bare domain name, such as acme.example")
    return text.lower()


Domain = Annotated[str, AfterValidator(_validate_domain)]


class IssuerSettings(Section):
    """One `[[trust.attestation_issuers]]` table: an issuer whose attestations are trusted."""

    issuer: str = Field(min_length=1)
    """The `iss` of its tokens."""
    keys_file: ConfigPath | None = None
    keys_url: str | None = Field(default=None, pattern="^https://")
    types: tuple[str, ...] = ()
    """The attestation types that it may issue. If empty, any type is accepted."""

    @model_validator(mode="after")
    def _validate_key_source(self) -> Self:
        if self.keys_file and self.keys_url:
            raise ValueError("set keys_file or keys_url, not both")
        if not (self.keys_file or self.keys_url or self.issuer.startswith("did:web:")):
            raise ValueError("set keys_file or keys_url, unless the issuer is a did:web")
        return self


class TrustSettings(Section):
    """The `[trust]` table."""

    pins: dict[Domain, ConfigPath] = Field(default_factory=dict)
    """Maps a publisher to a file of the only keys that may sign for it."""
    spiffe_bundles: dict[Domain, ConfigPath] = Field(default_factory=dict)
    """Maps a SPIFFE trust domain to its bundle file."""
    attestation_issuers: tuple[IssuerSettings, ...] = ()
    clock_skew_seconds: float = Field(default=300, ge=0, le=86_400)
    """How far ahead a signer's clock may be. This tolerance does not apply to expiry."""

    @model_validator(mode="after")
    def _validate_unique_issuers(self) -> Self:
        names = [table.issuer for table in self.attestation_issuers]
        if duplicate := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"attestation_issuers lists {duplicate} twice; merge the two tables")
        return self


def _validate_publisher(text: str) -> str:
    if not is_domain(text):
        raise ValueError("expected a domain, such as acme.example")
    return text.lower()


class SourceSettings(Section):
    """One `[[sources]]` table, or one call of `ardor sources add`."""

    location: str = Field(min_length=1, max_length=2000)
    vouch: bool = False
    review: bool = False
    publish: bool = False
    groups: tuple[str, ...] = ()
    allow_hosts: tuple[str, ...] = ()
    credential_env: str | None = None
    publisher: Annotated[str, AfterValidator(_validate_publisher)] | None = None
    """For a directory, the publisher in the identifiers of its skills."""


class UpstreamSettings(Section):
    """One `[[upstreams]]` table."""

    url: Url
    name: str | None = None
    identifier: str | None = None
    forward: bool = False
    credential_env: str | None = None
    credential_groups: tuple[str, ...] = ()
    """The groups whose searches use the credential, or "*" for every caller."""


class FederationSettings(Section):
    """The `[federation]` table."""

    deadline_seconds: PositiveFloat = 2
    scoring_seconds: PositiveFloat = 10
    results: int = Field(default=50, ge=1, le=1000)
    max_hops: PositiveInt = 3
    breaker_failures: PositiveInt = 3
    breaker_seconds: PositiveFloat = 30


class ServerSettings(Section):
    """The `[server]` table."""

    host: str = "127.0.0.1"
    port: int = Field(default=DEFAULT_PORT, ge=1, le=65535)
    public_url: Url | None = None
    public: bool = False
    name: str = "Ardor"
    identifier: str | None = None
    allowed_hosts: tuple[str, ...] = ()
    trusted_proxies: tuple[str, ...] = ("127.0.0.1", "::1")
    requests_per_minute: NonNegativeInt | None = None
    max_in_flight: PositiveInt = 256
    caller_cpu_share: float = Field(default=0.1, gt=0, le=1)
    workers: PositiveInt = 1
    crawl: bool = True
    stale_seconds: PositiveFloat = 30
    lease_seconds: PositiveFloat = 10


def _validate_required_claims(claims: dict[str, Any]) -> dict[str, Any]:
    """Reject a requirement that is empty, or that no JSON claim can equal."""
    for name, expected in claims.items():
        values = expected if isinstance(expected, list) else [expected]
        if isinstance(expected, dict) and expected:
            _validate_required_claims(expected)
        elif not values or not all(
            isinstance(value, str | int) and value != "" for value in values
        ):
            raise ValueError(
                f"claim {name!r} must be a non-empty string, an integer, a boolean, "
                "a non-empty list of those, or a non-empty table of nested claims"
            )
    return claims


class OidcSettings(Section):
    """The `[oidc]` table."""

    issuer: str
    audience: str | Annotated[list[str], Field(min_length=1)]
    scopes: tuple[Annotated[str, Field(pattern=r"^[!#-\[\]-~]+$")], ...] = ()
    """The OAuth scopes that an MCP client requests at sign-in."""
    required_claims: Annotated[dict[str, Any], AfterValidator(_validate_required_claims)] = Field(
        default_factory=dict
    )
    jwks_url: Url | None = None
    groups_claim: str | list[str] = "groups"
    """The claims that hold a caller's groups. A dotted path selects a nested claim."""
    roles: dict[str, tuple[Role, ...]] = Field(default_factory=dict)
    publishers: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    client_id: str | None = None
    client_secret_env: str | None = None


class GovernanceSettings(Section):
    """The `[governance]` table."""

    policy_file: ConfigPath | None = None
    review_submissions: bool = True
    hide_unreachable_days: PositiveFloat = 7


class AuditSettings(Section):
    """The `[audit]` table."""

    searches: bool = True
    query_text: bool = True
    retention_days: PositiveFloat = 90
    max_bytes: int | None = Field(default=None, ge=MIB)


class HealthSettings(Section):
    """The `[health]` table."""

    enabled: bool = False
    interval_seconds: PositiveFloat = 300
    concurrency: PositiveInt = 16


WebhookEvent = Literal[
    "entry.held", "entry.drifted", "entry.down", "source.failing", "revocation.created"
]


class WebhookSettings(Section):
    """One `[[webhooks]]` table."""

    url: Url = Field(repr=False)
    secret_env: str = Field(min_length=1)
    events: tuple[WebhookEvent, ...] = get_args(WebhookEvent)


class TelemetrySettings(Section):
    """The `[telemetry]` table."""

    log_format: Literal["auto", "text", "json"] = "auto"
    otlp_endpoint: Url | None = None


def _validate_origin(url: str) -> str:
    if not re.fullmatch(r"https?://[^/?#@\s]+/?", url):
        raise ValueError("write an origin without a path, such as https://api.acme.example")
    return url


def _validate_command_line(command: str) -> str:
    if not shlex.split(command):
        raise ValueError("write a command line")
    return command


Origin = Annotated[str, AfterValidator(_validate_origin)]


class GatewayResourceSettings(Section):
    """One `[[gateway.resources]]` table: what one entry may use at one origin or command."""

    identifier: str = Field(pattern=r"^\w+:\S+$")
    origin: Origin | None = None
    command: Annotated[str, AfterValidator(_validate_command_line)] | None = None
    """The exact command line that the entry may start."""
    credential_env: str | None = None
    header: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_-]+$")
    variables: dict[str, str] = Field(default_factory=dict)
    """Maps a variable of the card to the environment variable that holds its value."""

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if bool(self.origin) == bool(self.command):
            raise ValueError("set either origin or command")
        if self.command and self.credential_env:
            raise ValueError("a command takes its credentials from `variables`, not credential_env")
        return self


class GatewaySettings(Section):
    """The `[gateway]` table."""

    host: str = "127.0.0.1"
    public_url: Url | None = None
    lock_file: ConfigPath = Path("ardor.lock")
    call_seconds: PositiveFloat = 60
    """The time that a tool has to send its result or its next progress notification."""
    idle_seconds: PositiveFloat = 300
    resources: tuple[GatewayResourceSettings, ...] = ()
    catalog_credentials: dict[Origin, str] = Field(default_factory=dict)
    """Maps an origin to the variable with the token for its manifests and artifacts."""


class Settings(Section):
    """The whole settings file."""

    data: ConfigPath = DEFAULT_DATA_DIRECTORY
    database: SecretStr | None = None
    sources: tuple[SourceSettings, ...] = ()
    upstreams: tuple[UpstreamSettings, ...] = ()
    server: ServerSettings = Field(default_factory=ServerSettings)
    oidc: OidcSettings | None = None
    search: SearchSettings = Field(default_factory=SearchSettings)
    fetch: FetchSettings = Field(default_factory=FetchSettings)
    crawl: CrawlSettings = Field(default_factory=CrawlSettings)
    trust: TrustSettings = Field(default_factory=TrustSettings)
    federation: FederationSettings = Field(default_factory=FederationSettings)
    governance: GovernanceSettings = Field(default_factory=GovernanceSettings)
    audit: AuditSettings = Field(default_factory=AuditSettings)
    health: HealthSettings = Field(default_factory=HealthSettings)
    webhooks: tuple[WebhookSettings, ...] = ()
    telemetry: TelemetrySettings = Field(default_factory=TelemetrySettings)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    limits: Limits = Field(default_factory=Limits)
    _data_aliases: tuple[Path, ...] = PrivateAttr(default=())

    @property
    def data_location(self) -> DataLocation:
        return DataLocation(self.data, self._data_aliases)

    @field_validator("sources", mode="before")
    @classmethod
    def _expand_bare_locations(cls, sources: Any) -> Any:
        if not isinstance(sources, list | tuple):
            return sources
        return [{"location": item} if isinstance(item, str) else item for item in sources]


def load_settings(
    config: Path | None = None, *, offline: bool = False, locate_data: bool = True, **flags: Any
) -> Settings:
    """Load settings from the file `config`, the environment and `flags`.

    `flags` has the structure of the file, and its None values are ignored. A command that does not
    use the data directory passes `locate_data=False`. Raises `InvalidArgument` for an invalid
    setting.
    """
    values = _read_settings_file(config) if config else {}
    configured_data = values.pop("data", None)
    flag_values = _merge_tables(flags, {"fetch": {"offline": offline or None}})
    values = _merge_tables(_merge_tables(values, _read_environment()), flag_values)
    aliases: tuple[Path, ...] = ()
    if locate_data and "data" not in values:
        values["data"], aliases = locate_data_directory(config, configured_data)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise InvalidArgument(f"invalid setting: {format_validation_error(error)}") from None
    settings._data_aliases = aliases
    return settings


def _read_settings_file(config: Path) -> dict[str, Any]:
    values = parse_toml(read_text(config), config)
    try:
        settings = Settings.model_validate(values, context={"directory": config.absolute().parent})
    except ValidationError as error:
        raise InvalidArgument(f"{config}: {format_validation_error(error)}") from None
    if settings.database:
        _reject_relative_sqlite_path(config, settings.database.get_secret_value())
    unresolved = {"data": Path(values["data"]).expanduser()} if "data" in values else {}
    values = settings.model_dump(exclude_unset=True) | unresolved
    for source in values.get("sources", ()):
        if (local_path := config.parent / source["location"]).exists():
            source["location"] = str(local_path.absolute())
    return values


def _reject_relative_sqlite_path(config: Path, url: str) -> None:
    """Raise `InvalidArgument` if `url` would open a different file in each working directory."""
    path = url.removeprefix("sqlite:///")
    if path != url and not Path(path).is_absolute():
        raise InvalidArgument(
            f"{config}: database {url!r} depends on the working directory; "
            "write sqlite:/// followed by the file's absolute path"
        )


def _read_environment() -> dict[str, Any]:
    """Read variables such as `ARDOR_DATABASE` and `ARDOR_SERVER__PUBLIC_URL`."""
    prefixes = tuple(f"ARDOR_{name.upper()}" for name in Settings.model_fields)
    if not any(name.upper().startswith(prefixes) for name in os.environ):
        return {}  # avoids a slow import in most commands
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    class Environment(BaseSettings, Settings):  # type: ignore[misc]
        pass

    try:
        return EnvSettingsSource(
            Environment, env_prefix="ARDOR_", env_nested_delimiter="__", env_ignore_empty=True
        )()
    except SettingsError as error:
        raise InvalidArgument(f'{error}: a list in the environment is JSON, like ["a"]') from None


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict):
            merged[key] = _merge_tables(base.get(key) or {}, value)
        elif value is not None:
            merged[key] = value
    return merged
