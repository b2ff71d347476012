"""The serialized form of stored structs must not follow the names used in the code."""

import ast
import inspect
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec
import pytest

from ardor.catalog.findings import Finding
from ardor.client.lock_file import _LockDocument
from ardor.crawl.mcp_registry import _Mirror
from ardor.crawl.results import CacheMetadata, CrawledEntry, FetchEvent, ManifestRoute
from ardor.crawl.session import FetchRequest
from ardor.policy.reasons import AdmissionReason
from ardor.registry.copy_admission import InheritedRestrictions
from ardor.registry.replica.revocation_audiences import Audience
from ardor.settings import SourceSettings
from ardor.store.health import HealthRecord, ToolBaseline

STORED_TYPES = {
    "copy": CrawledEntry,
    "concern": AdmissionReason,
    "cached document": CacheMetadata,
    "crawl event": FetchEvent,
    "finding": Finding,
    "revocation audience": Audience,
    "manifest route": ManifestRoute,
    "inherited restrictions": InheritedRestrictions,
    "MCP registry mirror": _Mirror,
    "lock file": _LockDocument,
    "health record": HealthRecord,
    "tool baseline": ToolBaseline,
}
FORMAT_FILE = Path(__file__).with_name("stored_names.txt")
"""Every stored field, default and literal value. Lines may be added, and never changed."""


def describe_type(info, path):
    """Yield one line for each stored field name, default and literal value under `info`."""
    match info:
        case msgspec.inspect.StructType() | msgspec.inspect.DataclassType():
            for field in info.fields:
                yield from describe_field(field, f"{path}.{field.encode_name}")
        case msgspec.inspect.NamedTupleType():
            for index, field in enumerate(info.fields):
                yield from describe_field(field, f"{path}[{index}]")
        case msgspec.inspect.LiteralType():
            yield from (f"{path} accepts {value}" for value in info.values)
        case msgspec.inspect.EnumType():
            yield from (f"{path} accepts {member.value}" for member in info.cls)
        case msgspec.inspect.UnionType():
            yield from (line for member in info.types for line in describe_type(member, path))
        case msgspec.inspect.CollectionType():
            yield from describe_type(info.item_type, path)
        case msgspec.inspect.DictType():
            yield from describe_type(info.value_type, path)


def describe_field(field, path):
    has_default = field.default is not msgspec.NODEFAULT
    yield f"{path} = {msgspec.json.encode(field.default).decode()}" if has_default else path
    yield from describe_type(field.type, path)


def describe_stored_types():
    for name, stored_type in STORED_TYPES.items():
        yield from describe_type(msgspec.inspect.type_info(stored_type), name)


def find_structs(annotations):
    """Yield every struct that `annotations` refer to, at any depth."""
    for annotation in annotations:
        yield from find_structs(get_args(annotation))
        if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
            yield annotation
            yield from find_structs(get_type_hints(annotation).values())


def test_stored_names_defaults_and_values_are_unchanged():
    assert set(FORMAT_FILE.read_text().splitlines()) - set(describe_stored_types()) == set()


@pytest.mark.parametrize(
    "struct", dict.fromkeys(find_structs(STORED_TYPES.values())), ids=lambda cls: cls.__name__
)
def test_every_field_declares_its_stored_name(struct):
    [definition] = ast.parse(inspect.getsource(struct)).body
    implicit_names = [
        statement.target.id
        for statement in definition.body
        if isinstance(statement, ast.AnnAssign)
        and not any(keyword.arg == "name" for keyword in getattr(statement.value, "keywords", ()))
    ]
    assert implicit_names == []


def test_source_options_accept_the_released_keys():
    options = {
        "location": "acme.example",
        **dict.fromkeys(("vouch", "review", "publish"), True),
        "groups": ["finance"],
        "allow_hosts": ["cdn.example"],
        "credential_env": "ACME_TOKEN",
    }
    assert SourceSettings(**options).model_dump(mode="json", exclude_defaults=True) == options


def test_document_cache_keys_are_unchanged():
    url = "https://acme.example/card.json"
    assert FetchRequest(url, "artifact", 1).cache_key == f"artifact {url}"
    assert FetchRequest(url, "artifact", 1, anonymous=True).cache_key == f"anonymous artifact {url}"
