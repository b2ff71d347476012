"""Parses path keys: JSONPath queries (RFC 9535) in the ARD Filter Path Profile."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING

from ardor.errors import InvalidArgument, format_truncated

if TYPE_CHECKING:
    from jsonpath import JSONPathEnvironment

type PathKey = tuple[str | None, ...]
"""The selector of each segment: a member name, or None for a wildcard. The first is a name."""


@lru_cache(maxsize=256)
def parse_path_key(key: str) -> PathKey:
    """Return the selectors of `key`.

    Raises `InvalidArgument` if `key` is malformed, is outside the profile or names no term.
    """
    import jsonpath  # most commands never see a path key
    from jsonpath.segments import JSONPathChildSegment
    from jsonpath.selectors import NameSelector, WildcardSelector

    try:
        query = _get_environment().compile(key)
    except (jsonpath.JSONPathError, RecursionError) as error:
        cause = getattr(error, "message", "it is nested too deeply")
        raise InvalidArgument(
            f"the key {format_truncated(key)} is not a valid JSONPath query "
            f"({format_truncated(cause)}); write it like $.metadata.tier or $['acme:region'][*]"
        ) from None
    assert isinstance(query, jsonpath.JSONPath)  # strict mode has no compound queries
    selectors: list[str | None] = []
    for segment in query.segments:
        match segment:
            case JSONPathChildSegment(selectors=[NameSelector(name=name)]):
                selectors.append(name)
            case JSONPathChildSegment(selectors=[WildcardSelector()]):
                selectors.append(None)
            case _:
                raise InvalidArgument(
                    f"the key {format_truncated(key)} is outside the ARD Filter Path Profile; "
                    "give each segment one member name or [*], as in $.tags[*]"
                )
    if not selectors or selectors[0] is None:
        raise InvalidArgument(
            f"the key {format_truncated(key)} must start with a member name, as in $.tags[*]"
        )
    return tuple(selectors)


@cache
def _get_environment() -> JSONPathEnvironment:
    from jsonpath import JSONPathEnvironment

    return JSONPathEnvironment(strict=True)
