"""Removes environment values and credentials from an artifact before it is published.

The declarations that a client needs are kept: the name and description of a variable or header,
a value that is only a template, such as `Bearer {token}`, and settings such as a log level.
"""

import re
from typing import Any

from ardor.catalog import media
from ardor.catalog.serialization import Json, get_first_text, to_object

_SECRET_NAME = re.compile(
    r"auth(?!or(?!iz))|token|key(?!word)|secret|passw|pwd|cookie|credential|session|signature"
    r"|\bsig\b|\bpat\b|jwt|bearer",
    re.IGNORECASE,
)
# Narrower, for members and query parameters, where `tokenUrl` and `sort_key` are not secrets.
_CREDENTIAL_NAME = re.compile(
    r"(?:(?:api|access|private|secret)[_-]?key|secret|password|token|credentials?|authorization)$",
    re.IGNORECASE,
)
# `auth_mode` and `?auth=oauth` select a behaviour, although their names match `_SECRET_NAME`.
_SETTING_NAME = re.compile(
    r"(?:mode|type|method|scheme|provider|enabled|timeout|ttl|limit|max[_-]?tokens|sort[_-]?key)$",
    re.IGNORECASE,
)
_SETTING_VALUE = re.compile(
    r"true|false|yes|no|on|off|[01]|none|required|optional|oauth2?|oidc|sso|bearer|basic|token"
    r"|api[_-]?key|header|stdio|sse|(?:streamable-)?http|debug|info|warn(?:ing)?|error",
    re.IGNORECASE,
)
_AUTHORIZATION_VALUE = re.compile(r"(?:Bearer|Basic) \S+", re.IGNORECASE)
_COMMAND_FLAG = re.compile(r"--?[\w-]+")
_TEMPLATE = re.compile(r"(?:(?:Bearer|Basic|Token) )?\$?\{[\w.-]+\}", re.IGNORECASE)
_USERINFO = re.compile(r"(?<=://)[^/?#\s\"]*@")
_URL_PARAMETER = re.compile(r"([?&;]([^=&;#?\s]{1,100})=)([^&;#\s\")`]+)")
_ASSIGNMENT = re.compile(r"([\w-]+)(?:=|: )(.*)", re.DOTALL)

_VALUE_MEMBERS = frozenset(
    {"value", "default", "choices", "placeholder", "example", "examples", "enum"}
)
_ENVIRONMENT_MEMBERS = frozenset(
    {"environmentVariables", "environment_variables", "environment", "env"}
)
_ARGUMENT_MEMBERS = (
    "packageArguments",
    "package_arguments",
    "runtimeArguments",
    "runtime_arguments",
)
_INPUT_MEMBERS = frozenset({"headers", "variables", "args", "user_config", *_ARGUMENT_MEMBERS})
_SECRET_MARKERS = ("isSecret", "is_secret", "sensitive")
_SCHEMA_MEMBERS = frozenset({"inputSchema", "outputSchema"})


def redact_secrets(document: Json, media_type: str) -> Json:
    """Return a copy of the card or API description `document` without its secrets."""
    redacted: Json = (
        _redact_openapi(document) if media_type == media.OPENAPI else _redact_card(document)
    )
    return redacted


def _redact_card(value: Any) -> Any:
    if isinstance(value, list):
        return [_redact_card(item) for item in value]
    if not isinstance(value, dict):
        return _redact_urls(value)
    redacted = {}
    for name, child in value.items():
        if name in _ENVIRONMENT_MEMBERS or name in _INPUT_MEMBERS:
            redacted[name] = _redact_inputs(child, is_secret=name in _ENVIRONMENT_MEMBERS)
        elif _is_credential(name, child):
            redacted[name] = ""
        elif name == "tools" and isinstance(child, list):
            redacted[name] = list(map(_redact_tool, child))
        else:
            redacted[name] = child if name in _SCHEMA_MEMBERS else _redact_card(child)
    return redacted


def _redact_tool(tool: Any) -> Any:
    """Omit a text that has a secret, because an edited one would differ from the live tool's."""
    redacted = _redact_card(tool)
    if not isinstance(tool, dict):
        return redacted
    return {
        name: value
        for name, value in redacted.items()
        if name not in ("title", "description") or value == tool[name]
    }


def _is_setting(name: str, item: Json) -> bool:
    """Return True if the input `item` is declared as, or evidently is, a non-secret setting."""
    markers = [item[marker] for marker in _SECRET_MARKERS if marker in item]
    values = [get_first_text(item[member]) for member in ("value", "default") if member in item]
    if any(markers) or any(map(_AUTHORIZATION_VALUE.fullmatch, values)):
        return False
    if _CREDENTIAL_NAME.search(name):  # `isSecret` is often left at a template's `false`
        return False
    is_enumerated = "choices" in item and not _has_secret_name(name)
    has_setting_values = bool(values) and all(map(_SETTING_VALUE.fullmatch, values))
    return False in markers or is_enumerated or has_setting_values


def _has_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) and not _SETTING_NAME.search(name))


def _is_secret_parameter(name: str, value: str) -> bool:
    is_setting = _SETTING_VALUE.fullmatch(value) and not _CREDENTIAL_NAME.search(name)
    return _has_secret_name(name) and not (is_setting or _is_template(value))


def _redact_inputs(inputs: Any, *, is_secret: bool) -> Any:
    """Redact a list or mapping of environment variables, headers, variables or arguments."""
    if isinstance(inputs, dict):
        return {name: _redact_input(name, item, is_secret) for name, item in inputs.items()}
    if isinstance(inputs, list):
        preceding_flags = map(
            _get_flag, [None, *inputs]
        )  # in `--token x`, the flag names the value
        pairs = zip(preceding_flags, inputs, strict=False)
        return [
            _redact_input("" if _get_flag(item) else flag, item, is_secret) for flag, item in pairs
        ]
    return inputs


def _get_flag(item: Any) -> str:
    argument = get_first_text(item.get("value") if isinstance(item, dict) else item)
    return argument if _COMMAND_FLAG.fullmatch(argument) else ""


def _redact_input(name: str, item: Any, is_secret: bool) -> Any:
    if not isinstance(item, dict):
        if not name and is_secret:
            return get_first_text(item).partition("=")[0]
        if (
            is_secret
            or _is_secret_parameter(name, get_first_text(item))
            or _AUTHORIZATION_VALUE.fullmatch(get_first_text(item))
        ):
            return item if _is_template(item) else ""
        assignment = _match_secret_assignment(name, item)
        return _redact_assignment(assignment) if assignment else _redact_card(item)
    name = get_first_text(item.get("name"), name)
    is_marked_secret = any(item.get(marker) for marker in _SECRET_MARKERS)
    hint = get_first_text(item.get("valueHint"))
    has_secret_name = _has_secret_name(name) or _has_secret_name(hint)
    has_scheme = _AUTHORIZATION_VALUE.fullmatch(
        get_first_text(item.get("value"), item.get("default"))
    )
    is_secret = bool(is_secret or is_marked_secret or has_secret_name or has_scheme)
    is_omitted = is_secret and not _is_setting(name or hint, item)
    redacted = _redact_card(_omit_literal_values(item) if is_omitted else item)
    for member in redacted.keys() & {"value", "default"}:
        if assignment := _match_secret_assignment(name, redacted[member]):
            is_secret = True
            redacted[member] = _redact_assignment(assignment)
    if is_secret and "variables" in item:
        redacted["variables"] = _redact_inputs(item["variables"], is_secret=True)
    return redacted


def _match_secret_assignment(argument: str, value: Any) -> re.Match[str] | None:
    """Match a `value` that sets a variable or a credential: `DB=x`, `--token=x`, `Cookie: x`."""
    match = _ASSIGNMENT.fullmatch(value) if isinstance(value, str) else None
    if match and (
        argument in ("-e", "--env") or match[1].isupper() or _is_secret_parameter(*match.groups())
    ):
        return match
    return None


def _redact_assignment(assignment: re.Match[str]) -> str:
    name = assignment[1]
    if _is_template(assignment[2]):
        return assignment[0]
    return f"{name}={{{name.lstrip('-') or 'value'}}}" if name.startswith("-") else name


def _redact_openapi(value: Any) -> Any:
    if isinstance(value, list):
        return [_redact_openapi(item) for item in value]
    if not isinstance(value, dict):
        return _redact_urls(value)
    name_pattern = _CREDENTIAL_NAME if value.get("in") == "query" else _SECRET_NAME
    is_parameter = value.get("in") in ("header", "cookie", "query")
    if is_parameter and name_pattern.search(get_first_text(value.get("name"))):
        value = _omit_literal_values(value)
        if "schema" in value:
            value["schema"] = _omit_literal_values(to_object(value["schema"]))
    if "url" in value and isinstance(value.get("variables"), dict):  # a server
        value = {
            **value,
            "variables": dict(map(_redact_server_variable, value["variables"].items())),
        }
    return {
        name: ""
        if name.startswith("x-") and _is_credential(name, child)
        else _redact_openapi(child)
        for name, child in value.items()
    }


def _redact_server_variable(named_variable: tuple[str, Any]) -> tuple[str, Any]:
    """Replace a secret default with an empty string, because OpenAPI requires a default."""
    name, variable = named_variable
    is_secret = _SECRET_NAME.search(name) and isinstance(variable, dict)
    return name, {**_omit_literal_values(variable), "default": ""} if is_secret else variable


def _is_credential(name: str, value: Any) -> bool:
    return (
        isinstance(value, str) and not _is_template(value) and bool(_CREDENTIAL_NAME.search(name))
    )


def _omit_literal_values(item: Json) -> Json:
    return {
        key: value
        for key, value in item.items()
        if key not in _VALUE_MEMBERS or _is_template(value)
    }


def _is_template(value: Any) -> bool:
    return isinstance(value, str) and bool(_TEMPLATE.fullmatch(value))


def _redact_urls(value: Any) -> Any:
    """Remove userinfo from URLs in `value`, and replace secret parameters with `{name}`."""
    if not (isinstance(value, str) and "://" in value):
        return value

    def redact_parameter(match: re.Match[str]) -> str:
        is_secret = _is_secret_parameter(match[2], match[3])
        return f"{match[1]}{{{match[2]}}}" if is_secret else match[0]

    return _URL_PARAMETER.sub(redact_parameter, _USERINFO.sub("", value))
