"""The example requests of the API reference, as shell commands for one registry."""

import re
import tomllib
from importlib.resources import files
from typing import NamedTuple

_EXAMPLES = tomllib.loads(files(__package__).joinpath("api_examples.toml").read_text("utf-8"))
_REQUEST_PATTERN = re.compile(r'curl "/([^"]*)"')
_AUTHENTICATED_PATH_PREFIXES = ("admin/", "metrics", "v0.1/")
"""Without a token, the MCP registry API lists only the published servers."""
_PUBLIC_PATH_PREFIXES = (".well-known/", "healthz", "readyz")


class ApiExample(NamedTuple):
    script: str
    precondition: str


def build_example(method: str, path: str, base_url: str, *, is_search_open: bool) -> ApiExample:
    """Return the example for a route. Only a GET route has a default, because it is harmless."""
    default_script = f'curl "{path}"' if method == "GET" else ""
    example = _EXAMPLES.get(f"{method} {path}", {"script": default_script})
    escaped_base_url = re.sub(r'[$`"\\]', r"\\\g<0>", base_url)

    def expand_request(match: re.Match[str]) -> str:
        command = f'curl -sS "{escaped_base_url}{match[1]}"'
        is_open = is_search_open and not match[1].startswith(_AUTHENTICATED_PATH_PREFIXES)
        if is_open or match[1].startswith(_PUBLIC_PATH_PREFIXES):
            return command
        return f'{command} -H "Authorization: Bearer $ARDOR_TOKEN"'

    script = _REQUEST_PATTERN.sub(expand_request, example["script"].strip())
    return ApiExample(script, example.get("requires", ""))
