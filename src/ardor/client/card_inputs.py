"""Converts the inputs of a `server.json` (variables, headers and arguments) to templates."""

import json
import re
from dataclasses import replace
from typing import Any

from ardor.catalog.serialization import Json, get_first_text, to_list, to_object
from ardor.client.server_config import Variable, to_variable_name

_REFERENCE_PATTERN = re.compile(r"(\$?)\{([A-Za-z_][\w.-]*)\}", re.ASCII)
_SINGLE_VALUE_PATTERN = re.compile(r"(?:[^{}]*[=: ])?\{[^{}]+\}")
_ENVIRONMENT_NAME_PATTERN = re.compile(r"[A-Z][A-Z0-9_]*")
_SECRET_NAME_PATTERN = re.compile(
    r"(?:TOKEN|KEY|SECRET|PASSWORD|AUTHORIZATION|COOKIE|CONNECTION_STRING|_PAT)$"
)


def get_variable_prefix(server_name: str) -> str:
    """Return the prefix that separates the variables of `server_name` from all others."""
    return f"MCP_{to_variable_name(server_name).lstrip('_')}_"


def normalize_members(value: Any) -> Json:
    """Return the object `value` with the snake_case keys of older schemas in camelCase."""
    return {
        re.sub(r"(?<=[a-z])_([a-z])", lambda match: match[1].upper(), str(key)): member
        for key, member in to_object(value).items()
    }


def list_named_inputs(value: Any) -> list[Json]:
    """Return the headers or environment variables in `value`, an array or an object by name."""
    if isinstance(value, dict) and "name" not in value:
        value = [
            {**(item if isinstance(item, dict) else {"value": item or None}), "name": name}
            for name, item in value.items()
        ]
    items = (
        {"name": item, "isRequired": True} if isinstance(item, str) else item
        for item in to_list(value)
    )
    return list(map(normalize_members, items))


def get_scalar_text(value: Any) -> str | None:
    """Return a string unchanged, a number or a boolean as JSON, and None for anything else."""
    if isinstance(value, str):
        return value or None
    return json.dumps(value) if isinstance(value, int | float) else None


class TemplateBuilder:
    """Builds the templates of one server, and collects their `variables`.

    A variable's name gets the prefix of `server_name`, so that a card cannot select one of the
    user's existing environment variables. With `keep_uppercase_names`, `API_KEY` gets no prefix.
    """

    def __init__(self, server_name: str, *, keep_uppercase_names: bool) -> None:
        self.variables: dict[str, Variable] = {}
        self._prefix = get_variable_prefix(server_name)
        self._keep_uppercase_names = keep_uppercase_names

    def build_template(
        self, item: Json, name: str, *, flag: str = "", is_environment: bool = False
    ) -> str:
        """Return the template for the input `item`, which is called `name` if it has no value.

        `flag` is the argument that precedes it. If `is_environment` is set and the value is one
        variable, that variable is `name` itself, which every client can forward.
        """
        declarations = to_object(item.get("variables"))
        value, default = map(get_scalar_text, (item.get("value"), item.get("default")))
        if value is None and declarations and default and _REFERENCE_PATTERN.search(default):
            value = default
        if value is None:
            variable = _read_variable({"isRequired": False} | item, name, flag)
            return self._declare_variable(
                name if is_environment else self._qualify_name(name), variable
            )
        # A brace is text unless it names a declared variable or stands for the whole value.
        is_template = item.get("isSecret") is True or _SINGLE_VALUE_PATTERN.fullmatch(value)

        def replace_reference(match: re.Match[str]) -> str:
            if not (match[1] or match[2] in declarations or is_template):
                return match[0]
            inherited = {key: item[key] for key in ("isSecret", "description") if key in item}
            declaration = inherited | normalize_members(declarations.get(match[2]))
            is_required = item.get("isRequired") or declaration.get(
                "isRequired", item.get("isRequired", True)
            )
            variable = _read_variable(declaration | {"isRequired": is_required}, match[2], flag)
            is_forwarded = is_environment and match[0] == value
            return self._declare_variable(
                name if is_forwarded else self._qualify_name(match[2]), variable
            )

        return _REFERENCE_PATTERN.sub(replace_reference, value)

    def build_url_template(self, url: str, declarations: Any) -> str:
        """Return the template for `url`, in which every `{name}` is a required variable."""
        declarations = dict.fromkeys(re.findall(r"\{([^{}]*)\}", url)) | to_object(declarations)
        return self.build_template(
            {"value": url, "variables": declarations, "isRequired": True}, ""
        )

    def _qualify_name(self, name: str) -> str:
        if self._keep_uppercase_names and _ENVIRONMENT_NAME_PATTERN.fullmatch(name):
            return name
        return self._prefix + to_variable_name(name).lstrip("_")

    def _declare_variable(self, name: str, variable: Variable) -> str:
        previous = self.variables.get(name, variable)
        self.variables[name] = replace(
            previous,
            is_required=previous.is_required or variable.is_required,
            is_secret=previous.is_secret or variable.is_secret,
        )
        return f"${{{name}}}"


def _read_variable(item: Json, name: str, flag: str) -> Variable:
    choices = tuple(filter(None, map(get_scalar_text, to_list(item.get("choices")))))
    default = get_scalar_text(item.get("value")) or get_scalar_text(item.get("default"))
    has_secret_name = not default and _SECRET_NAME_PATTERN.search(to_variable_name(name))
    return Variable(
        description=get_first_text(item.get("description")),
        is_secret=bool(item.get("isSecret", has_secret_name)),
        is_required=bool(item["isRequired"]),
        default=default,
        choices=choices,
        flag=flag,
    )
