"""Factories for the entries and indexes that search tests use."""

from ardor.catalog import media
from ardor.catalog.artifacts import summarize_artifact
from ardor.search.backends import IndexDocument, create_backend
from ardor.settings import SearchSettings

TOOLS = {
    "Skycast": "Weather forecasts, rain radar and storm warnings for any city.",
    "PostgresConsole": "Run SQL statements on a PostgreSQL database and inspect its tables.",
    "Fare Finder": "Search for airline tickets and book flights.",
    "Linguist": "Translate documents between forty languages.",
    "Slack Messenger": "Send messages to Slack channels and people.",
    "Cookbook": "Recipes by ingredient, diet and cooking time.",
    "Ledger": "Create invoices, record payments and refund customers.",
    "Kubernetes Operator": "Inspect pods, deployments and logs in a cluster.",
}


def create_tool_entry(name, description="", publisher="acme.example", slug=None, **fields):
    slug = slug or name.encode().hex()
    return {
        "identifier": f"urn:air:{publisher}:{slug}",
        "displayName": name,
        "type": media.MCP,
        "url": f"https://{publisher}/{slug}.json",
        "description": description,
        **fields,
    }


def create_tool_entries():
    return [create_tool_entry(name, description) for name, description in TOOLS.items()]


def create_index_document(model, key, entry):
    parts, _, tools = summarize_artifact(entry)
    texts, tools_by_key = model.get_passage_texts(entry, parts), dict(enumerate(tools, key * 1000))
    multilingual = model.multilingual.encode_cached(texts) if model.multilingual else ()
    return IndexDocument(
        key, entry, None, parts, model.encode_cached(texts), tools_by_key, multilingual
    )


def build_index(model, entries, **settings):
    index = create_backend(model, SearchSettings(**settings))
    index.update_entries(
        create_index_document(model, key, entry) for key, entry in enumerate(entries)
    )
    return index


def search_names(index, text, limit=10, within=None):
    hits = index.search_entries(text, index.keys if within is None else within, 0, limit)
    return [index.get_entry(hit.key)["displayName"] for hit in hits]


def create_server_entry(*descriptions, publisher="acme.example", **fields):
    tools = [
        {"name": f"do_job_{number}", "description": text}
        for number, text in enumerate(descriptions)
    ]
    return create_tool_entry("Workspace", "Team drive.", publisher, data={"tools": tools}, **fields)
