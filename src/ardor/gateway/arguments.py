"""Checks a call's arguments against the tool's input schema, which is untrusted."""

import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from itertools import count, islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from ardor.catalog.serialization import Json
from ardor.catalog.tools import Tool
from ardor.errors import InvalidArgument, format_truncated

_MAX_REPORTED_ERRORS = 3
_MAX_MESSAGE_LENGTH = 150
_NO_REMOTE_SCHEMAS: Registry = Registry()
"""Without a registry, `jsonschema` fetches the URL in a `$ref`."""
_MAX_KEYWORD_EVALUATIONS = 20_000
"""Bounds the time on the event loop, which nested `$ref`s can otherwise make exponential."""

_evaluation_counter = ContextVar[Iterator[int]]("evaluation_counter")


def validate_arguments(tool: Tool, arguments: Json) -> None:
    """Raise `InvalidArgument` if `arguments` violate the input schema of `tool`.

    Checking ends at an invalid keyword, `patternProperties`, an external `$ref` or
    `_MAX_KEYWORD_EVALUATIONS`. The rest is left to the server.
    """
    _evaluation_counter.set(count())
    messages = []
    try:
        schema = json.loads(json.dumps(tool.input_schema), object_hook=_remove_backtracking)
        dialect = validators.validator_for(tool.input_schema, Draft202012Validator)
        validator = _extend_dialect(dialect)(schema, registry=_NO_REMOTE_SCHEMAS)
        for error in islice(validator.iter_errors(arguments), _MAX_REPORTED_ERRORS):
            messages.append(f"{error.json_path}: {error.message[-_MAX_MESSAGE_LENGTH:]}")
    except Exception:  # An invalid schema raises many types, such as TypeError and RecursionError.
        pass
    if messages:
        raise InvalidArgument(
            f"the arguments do not match the inputSchema of {format_truncated(tool.name)}: "
            f"{'; '.join(messages)}; pass its identifier to find_tools for the schema"
        )


def _remove_backtracking(schema: Json) -> Json:
    """Alter the keywords through which `jsonschema` would pass a pattern to `re`."""
    if isinstance(schema.get("$schema"), str):  # it would select the unmodified validator class
        del schema["$schema"]
    if schema.pop("patternProperties", None):
        schema["patternProperties"] = None  # invalid, so checking ends here
    return schema


@lru_cache
def _extend_dialect(dialect: type[Validator]) -> Any:
    checks = {**dialect.VALIDATORS, "pattern": _check_pattern}
    limited_checks = {keyword: _limit_evaluations(check) for keyword, check in checks.items()}
    return validators.extend(dialect, limited_checks)  # type: ignore[no-untyped-call]


def _limit_evaluations(check: Callable[..., Any]) -> Callable[..., Any]:
    def run_check(*args: Any) -> Any:
        if next(_evaluation_counter.get()) > _MAX_KEYWORD_EVALUATIONS:
            raise TimeoutError
        return check(*args)

    return run_check


def _check_pattern(_: Validator, pattern: str, value: Any, __: Json) -> Iterator[ValidationError]:
    matcher = _compile_pattern(pattern) if isinstance(value, str) else None
    if matcher and not matcher.isinstance_python(value):
        yield ValidationError(f"{format_truncated(value, 40)} does not match {pattern!r}")


@lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> SchemaValidator | None:
    """Compile with a linear-time engine, because `re` could block the event loop for minutes."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:  # such as a lookahead
        return None
