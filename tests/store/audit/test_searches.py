from ardor.store.audit import queries, searches
from ardor.store.audit.queries import ActivityPeriod, QueryCount, TrailQuery


def create_search_row(search_id, timestamp, text, result_count):
    columns = {"caller": "someone", "latency_ms": 2.0 * (1 + result_count), "record": {"nul": "\0"}}
    columns["is_unmet"] = not result_count
    return {"id": search_id, "at": timestamp, "text": text, "returned": result_count, **columns}


def test_search_records_can_be_queried_aggregated_and_deleted(database):
    records = [create_search_row("s1", 100, "100% Tax", 0), create_search_row("s2", 105, "tax", 1)]
    records += [
        create_search_row("s3", 125, "100% Tax", 0),
        create_search_row("s4", 129.5, None, 0),
    ]
    outcomes = [{"search_id": "s2", "at": 106, "record": {"outcome": "succeeded"}}]
    for _ in range(2):  # as after a commit in doubt
        searches.save_searches(database, records, outcomes)

    def list_ids(**query):
        with database.begin_read() as connection:
            return [record.id for record in queries.list_searches(connection, TrailQuery(**query))]

    assert list_ids() == ["s4", "s3", "s2", "s1"]
    assert list_ids(id="s2") == ["s2"]
    assert list_ids(contains="% t") == ["s3", "s1"]
    assert list_ids(before="s3", empty=True) == ["s1"]
    with database.begin_read() as connection:
        assert len(queries.list_outcomes(connection, ["s2"])) == 1
        assert queries.list_unmet_queries(connection, 0, 5) == [QueryCount("100% Tax", 2)]
        assert queries.aggregate_activity(connection, 100, 10) == [
            ActivityPeriod(100, search_count=2, unmet_count=1, mean_latency_ms=3, max_latency_ms=4),
            ActivityPeriod(120, search_count=2, unmet_count=2, mean_latency_ms=2, max_latency_ms=2),
        ]
    searches.delete_expired_searches(database, 120)
    assert list_ids() == ["s4", "s3"]


def test_top_tools_count_calls_but_not_refusals(database):
    calls = [("a", "read", "succeeded"), ("a", "read", "failed"), ("a", "write", "refused")]
    calls += [("b", "read", "succeeded"), (None, None, "succeeded")]
    rows = [
        {
            "search_id": "s1",
            "at": at,
            "record": {},
            "identifier": key,
            "tool": tool,
            "status": status,
        }
        for at, (key, tool, status) in enumerate(calls)
    ]
    searches.save_searches(database, [], rows)
    with database.begin_read() as connection:
        assert queries.list_top_tools(connection, 0, 5) == [
            ("a", "read", 2, 1),
            ("b", "read", 1, 1),
        ]
        assert queries.list_top_tools(connection, 1, 5, "a") == [("a", "read", 1, 0)]
