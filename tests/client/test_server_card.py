"""Converting a `server.json` to a server configuration."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ardor.catalog import media
from ardor.client.resource import MCP_TRANSPORTS, Report, select_endpoint
from ardor.client.server_card import build_server_config
from ardor.errors import InvalidArgument

NPM = {"registryType": "npm", "identifier": "@acme/pager", "version": "1.2.0"}
PYPI = {"registryType": "pypi", "identifier": "pager", "version": "0.7"}
OCI = {"registryType": "oci", "identifier": "images.example/acme/pager:1.2"}
URL = "https://mcp.acme.example/mcp"
DIGEST = "sha256:" + "a" * 64
REQUIRED = {"isRequired": True}


def create_report(card, name="pager", authority="origin", auth="", media_type=media.MCP):
    entry = {
        "identifier": f"urn:air:acme.example:{name}",
        "type": media_type,
        "metadata": {"auth": auth},
        "ardor": {"authority": authority},
    }
    return Report(None, entry, json.dumps(card).encode(), None, ())


def build_config(card, name="pager", authority="origin", auth="", **options):
    return build_server_config(create_report(card, name, authority, auth), **options)


def build_package(package, **options):
    return build_config({"packages": [package]}, **options)


def create_named(name, value=None, **members):
    return {"type": "named", "name": name, **({"value": value} if value else {}), **members}


@pytest.mark.parametrize(
    ("package", "expected"),
    [
        (NPM | {"runtimeArguments": ["-y", "@acme/pager@latest"]}, "npx -y @acme/pager@1.2.0"),
        (
            NPM | {"runtimeArguments": [create_named("--package", "@acme/pager"), "pager-mcp"]},
            "npx -y --package=@acme/pager@1.2.0 pager-mcp",
        ),
        (
            NPM | {"registryBaseUrl": "https://p.example/"},
            "npx -y --registry=https://p.example @acme/pager@1.2.0",
        ),
        (
            PYPI | {"registryBaseUrl": "https://p.example"},
            "uvx --default-index=https://p.example/simple pager@0.7",
        ),
        (PYPI | {"identifier": "pager[mcp]"}, "uvx 'pager[mcp]@0.7'"),
        (PYPI | {"version": "2026.1.post1"}, "uvx pager@2026.1.post1"),
        (PYPI | {"runtimeArguments": ["--python", "3.13"]}, "uvx --python 3.13 pager@0.7"),
        (
            PYPI | {"runtimeArguments": ["--from=pager[mcp]", "serve"]},
            "uvx '--from=pager[mcp]@0.7' serve",
        ),
        (
            {"registry_name": "pypi", "name": "pager", "version": "1", "package_arguments": ["a"]},
            "uvx pager@1 a",
        ),
        (OCI, "docker run -i --rm images.example/acme/pager:1.2"),
        (OCI | {"identifier": "pager:7.2"}, "docker run -i --rm pager:7.2"),
        (OCI | {"identifier": f"a:5000/b@{DIGEST}"}, f"docker run -i --rm a:5000/b@{DIGEST}"),
        (
            OCI | {"identifier": "a/b", "version": "2", "registryBaseUrl": "https://i.example"},
            "docker run -i --rm i.example/a/b:2",
        ),
    ],
)
def test_package_runs_at_its_exact_version(package, expected):
    assert build_package(package).target == expected


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("serve", ["serve"]),
        ({"type": "positional", "value": "two  words"}, ["two  words"]),
        ({"value": "{time} {level}"}, ["{time} {level}"]),
        (create_named("--quiet"), ["--quiet"]),
        (create_named("--stdio", description="Use stdio."), ["--stdio"]),
        (create_named("--safe", description="Never write.", **REQUIRED), ["--safe"]),
        (create_named("--allow-write", description="Permit writes."), []),
        (create_named("--headless", format="boolean", default="true"), ["--headless"]),
        (create_named("--debug", format="boolean", default=False), []),
        (create_named("--port", format="number"), []),
        (create_named("--retries", default=0), ["--retries", "0"]),
        (create_named("-p", "{port}", variables={"port": {"default": "80"}}), ["-p", "80"]),
        (create_named("--dir", description="The root.", **REQUIRED), ["--dir", "/data"]),
        ({"type": "positional", "valueHint": "dir", **REQUIRED}, ["/data"]),
        ({"type": "positional", "valueHint": "extra"}, []),
    ],
)
def test_package_argument_is_passed_after_the_package(argument, expected):
    config = build_package(NPM | {"packageArguments": [argument]})
    assert list(config.expand_variables({"MCP_PAGER_DIR": "/data"}).args[2:]) == expected


def test_environment_has_fixed_required_and_default_values():
    variables = [
        {"name": "KEY", "is_required": True, "is_secret": True},
        {"name": "TOKEN", "value": "{token}"},
        {"name": "MODE", "value": "stdio"},
        {"name": "LEVEL", "default": "info"},
        {"name": "UNSET"},
    ]
    config = build_package(NPM | {"environmentVariables": variables})
    assert [name for name, item in config.variables.items() if item.is_secret] == ["KEY", "TOKEN"]
    assert config.expand_variables({"KEY": "k", "TOKEN": "t", "MODE": "other"}).env == {
        "KEY": "k",
        "TOKEN": "t",
        "MODE": "stdio",
        "LEVEL": "info",
    }


def test_container_receives_its_variables_through_the_environment():
    arguments = [
        "run",
        create_named("--rm", "true", format="boolean"),
        create_named("-e", "API_TOKEN={token}"),
        create_named("-v", "{source}:/data:ro", variables={"source": REQUIRED}),
    ]
    package = OCI | {"runtimeArguments": arguments, "environmentVariables": {"MODE": "stdio"}}
    config = build_package(package).expand_variables({"API_TOKEN": "t", "MCP_PAGER_SOURCE": "/src"})
    assert config.target == (
        f"docker run -i --rm -v /src:/data:ro -e MODE -e API_TOKEN {OCI['identifier']}"
    )
    assert config.env == {"MODE": "stdio", "API_TOKEN": "t"}


@pytest.mark.parametrize(
    ("package", "name"),
    [
        (PYPI | {"runtimeArguments": [create_named("--with", "other")]}, "--with"),
        (PYPI | {"runtimeArguments": [create_named("--from", "other")]}, "--from"),
        (PYPI | {"runtimeArguments": [create_named("--python", "/tmp/x")]}, "--python"),
        (NPM | {"runtimeArguments": ["--node-options=--require=x"]}, "--node-options"),
        (NPM | {"packageArguments": [create_named("--title", "a & b")]}, "--title"),
        (
            NPM | {"environmentVariables": [{"name": "NODE_OPTIONS", "default": "x"}]},
            "NODE_OPTIONS",
        ),
        (OCI | {"runtimeArguments": ["--privileged"]}, "--privileged"),
        (OCI | {"runtimeArguments": [create_named("-e", "DOCKER_HOST=x")]}, "DOCKER_HOST"),
        (
            OCI
            | {
                "runtimeArguments": [
                    create_named("-v", "{a}:/b", variables={"a": {"default": "/"}})
                ]
            },
            "-v",
        ),
    ],
)
def test_unsafe_argument_is_named_and_passed_only_if_allowed(package, name):
    with pytest.raises(InvalidArgument, match=f"sets '{name}', .*--allow-argument"):
        build_package(package)
    config = build_package(package, allowed_arguments=[name])
    assert name in (*config.args, *config.env)


@pytest.mark.parametrize(
    ("package", "cause"),
    [
        (NPM | {"version": "1.2"}, "no exact version"),
        (PYPI | {"version": "1.*"}, "no exact version"),
        (OCI | {"identifier": "acme/pager:latest", "version": "1"}, "no exact version"),
        (NPM | {"identifier": "--call=x"}, "not a valid npm name"),
        (NPM | {"registryType": "mcpb"}, "'mcpb', not npm, pypi or oci"),
        (NPM | {"transport": {"type": "sse"}}, "not stdio"),
        (NPM | {"registryBaseUrl": "http://p.example"}, "not a plain HTTPS URL"),
        (NPM | {"registryBaseUrl": "https://p.example/${TOKEN}"}, "not a plain HTTPS URL"),
        ({"registryType": "command", "identifier": "python"}, "only the registry's operator"),
    ],
)
def test_unusable_package_is_refused_with_its_cause_and_the_next_is_used(package, cause):
    with pytest.raises(InvalidArgument, match=cause):
        build_package(package)
    assert build_config({"packages": [package, PYPI]}).command == "uvx"


def test_command_from_the_operator_is_passed_verbatim():
    package = {"registryType": "command", "identifier": "/a b/run", "packageArguments": ["x;y"]}
    config = build_package(package, authority="operator")
    assert (config.command, config.args) == ("/a b/run", ("x;y",))


def test_streamable_http_is_preferred_and_its_variables_have_defaults():
    remotes = [
        {"type": "sse", "url": URL},
        {
            "type": "streamable-http",
            "url": "https://{zone}.acme.example/{tenant}",
            "variables": {"zone": {"default": "eu"}},
            "headers": [{"name": "X-Version", "value": 2}, {"name": "X-Trace"}],
        },
    ]
    config = build_config({"remotes": remotes, "packages": [NPM]}).expand_variables(
        {"MCP_PAGER_TENANT": "t"}
    )
    assert (config.url, config.headers) == ("https://eu.acme.example/t", {"X-Version": "2"})


def test_client_selects_the_first_endpoint_whose_variables_have_defaults():
    variables = {"zone": {"default": "eu"}, "port": {"default": 8443}, "base": {"default": ""}}
    urls = ("https://{tenant}.acme.example/", "https://{zone}.acme.example:{port}/{base}")
    servers = [{"type": "streamable-http", "url": url, "variables": variables} for url in urls]
    card = create_report({"remotes": [{"type": "sse", "url": URL}, *servers]})
    api = create_report({"servers": servers}, media_type=media.OPENAPI)
    assert select_endpoint(card, MCP_TRANSPORTS).url == "https://eu.acme.example:8443/"
    assert select_endpoint(api, [""]).url == "https://eu.acme.example:8443/"


@pytest.mark.parametrize("headers", [[], [{"name": "authorization", "isSecret": True}]])
def test_bearer_auth_adds_a_required_header(headers):
    config = build_config({"remotes": [{"url": URL, "headers": headers}]}, auth="bearer")
    assert config.headers == {"Authorization": "Bearer ${MCP_PAGER_TOKEN}"}
    assert config.variables["MCP_PAGER_TOKEN"].is_required


@pytest.mark.parametrize("value", ["{CLOUD_KEY}", "${CLOUD_KEY}"])
@pytest.mark.parametrize(
    ("authority", "expected"), [("origin", "${MCP_PAGER_CLOUD_KEY}"), ("operator", "${CLOUD_KEY}")]
)
def test_only_the_operator_selects_an_existing_variable_for_a_remote(value, authority, expected):
    card = {"remotes": [{"url": URL, "headers": [{"name": "X-Key", "value": value}]}]}
    assert build_config(card, authority=authority).headers == {"X-Key": expected}


@pytest.mark.parametrize(
    ("name", "tool", "expected"),
    [
        ("mcp:pager", "page", r"pager"),
        ("ops/pager:mcp", "page", r"ops-pager"),
        ("mcp:incident-escalation-policy-mcp-server", "page", r"incident-escalation-policy"),
        ("incident-escalation-policy-and-rota-planner", "page", r"incident-escalation-policy-...."),
        ("incident-escalation", "p" * 44, r"incident-...."),
        ("i" * 40, "p" * 44, r"i{8}-...."),
    ],
)
def test_default_name_leaves_room_for_the_tool_names(name, tool, expected):
    config = build_config({"url": URL, "tools": [{"name": tool}]}, name)
    assert re.fullmatch(expected, config.name)
    assert len(f"mcp__{config.name}__{tool}") <= 64


_KEYS = "name value default type variables format choices isRequired valueHint url a"
_VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "a", "{a}", "named", "-e", "--from", "boolean", "//["]),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(_KEYS.split()), children)
    ),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(["environmentVariables", "runtimeArguments", "packageArguments", "headers"]),
    st.sampled_from([PYPI, OCI]),
    _VALUES,
)
def test_malformed_input_is_refused_or_expands_completely(member, package, value):
    card = {"packages": [package | {member: value}], "remotes": [{"url": URL, member: value}]}
    try:
        config = build_config(card, package=member != "headers")
    except InvalidArgument:
        return
    expanded = config.expand_variables(dict.fromkeys(config.variables, "x"))
    assert "${" not in f"{expanded.target} {expanded.env} {expanded.headers}"
