from ardor.catalog.tool_calls import ToolOutcome
from ardor.policy.authorization import ADMIN, Caller
from ardor.registry.services.requests import Revoke
from ardor.store.audit.queries import TrailQuery

CURATOR = Caller("token:carla", frozenset({"curator"}))
CALLERS = [
    CURATOR,
    CURATOR._replace(id="token:carla2"),
    CURATOR._replace(id="oidc:00u8f3", name="Émile Admin"),
    ADMIN,
]
TEXTS = ["Données", 'leaked "admin" tokens', "Überweisung 100%", "Straße C:\\temp"]
INDEXES_BY_FILTER = {
    ("contains", "données"): [0],
    ("contains", "DONNE\u0301ES"): [0],
    ("contains", '"admin" tokens'): [1],
    ("contains", "überweisung"): [2],
    ("contains", "%"): [2],
    ("contains", "STRASSE c:\\temp"): [3],
    ("contains", "u00e9"): [],
    ("caller", "Carla"): [1, 0],
    ("caller", "token:carla"): [0],
    ("caller", "émile"): [2],
    ("caller", "admin"): [3],
    ("caller", "nobody"): [],
}


def list_records(registry, **members):
    return registry.audit_service.list_records(ADMIN, TrailQuery(**members))


def test_filters_match_decoded_text_in_any_case(registry):
    for index, (caller, text) in enumerate(zip(CALLERS, TEXTS, strict=True)):
        request = Revoke(value=f"urn:air:acme.example:tool{index}", reason=text)
        registry.revocation_service.add_revocation(caller, request)
        registry.run_search(text, caller=caller)
    for (name, value), indexes in INDEXES_BY_FILTER.items():
        expected = [TEXTS[index] for index in indexes]
        searches = list_records(registry, **{name: value})
        assert sorted(record.text for record in searches) == sorted(expected), (name, value)
        events = list_records(registry, kind="act", **{name: value})
        assert [record.detail["reason"] for record in events] == expected, (name, value)
    [first] = list_records(registry, kind="act", caller="carla", limit=1)
    [second] = list_records(registry, kind="act", caller="carla", before=first.id)
    assert (first.caller, second.caller) == ("token:carla2", "token:carla")


def test_tool_filter_selects_the_searches_that_led_to_a_call(registry):
    for name in ("page", "page_all"):
        outcome = ToolOutcome(
            search_id=registry.run_search(f"before {name}", caller=CURATOR).search_id,
            identifier="urn:air:acme.example:pager",
            tool=name,
            arguments_digest=f"sha256:{'0' * 64}",
            outcome="failed",
            detail='"tool":"page"',
        )
        registry.audit_service.append_tool_outcomes(CURATOR, [outcome])
    assert [record.text for record in list_records(registry, tool="page")] == ["before page"]
