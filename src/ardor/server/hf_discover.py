"""Keeps search responses readable by hf-discover, the official ARD client.

Version 1.3.7 rejects a whole response if one entry has a form that ARD v1.0 added: an identifier
that is not a `urn:air` or has a slash, or `data` that is not an object.
"""

import re

from ardor.catalog.serialization import Json

USER_AGENT = "discover/0.1"

_IDENTIFIER_PATTERN = re.compile(r"urn:air:[A-Za-z0-9.-]+\.[A-Za-z]{2,63}(?::[^:/]+)+")


def omit_unparsable_entries(response: Json) -> Json:
    """Return the search `response` without the results and referrals that hf-discover rejects."""
    return response | {
        name: [*filter(_is_parsable, response[name])]
        for name in ("results", "referrals")
        if name in response
    }


def _is_parsable(entry: Json) -> bool:
    has_parsable_artifact = isinstance(entry.get("data", {}), dict)
    return has_parsable_artifact and bool(_IDENTIFIER_PATTERN.fullmatch(entry["identifier"]))
