"""The successful calls that search learns from.

A row of `successes` only refers to a search record, which holds the caller and the query. A
target is an identifier, followed by a space and a name for one of its tools.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import batched
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, exists, func, literal, or_, select, true

from ardor.catalog.serialization import Json
from ardor.store.changelog import Change
from ardor.store.database import MAX_IN_LIST_SIZE, Database
from ardor.store.tables import outcomes, searches, successes, tokens

_IS_SEARCH_OF_SUCCESS = searches.c.id == successes.c.search_id


class SucceededOutcome(NamedTuple):
    """A `succeeded` outcome, and the record of its search."""

    reported_at: float
    outcome: Json
    search_id: str
    searched_at: float
    caller: str
    text: str
    search_record: Json


def list_succeeded_outcomes(
    connection: Connection, after: float, until: float, max_count: int
) -> list[SucceededOutcome]:
    """Return the oldest outcomes between the timestamps `after` and `until` that have a query."""
    search_columns = searches.c["id", "at", "caller", "text", "record"]
    query = (
        select(outcomes.c.at, outcomes.c.record, *search_columns)
        .join_from(outcomes, searches, searches.c.id == outcomes.c.search_id)
        .where(outcomes.c.at > after, outcomes.c.at <= until, outcomes.c.status == "succeeded")
        .where(searches.c.text.is_not(None), ~_build_revoked_condition())
        .order_by(outcomes.c.at)
    )
    return [SucceededOutcome(*row) for row in connection.execute(query.limit(max_count))]


def list_targets(connection: Connection) -> list[str]:
    return list(connection.scalars(select(successes.c.target).distinct()))


def load_successes(
    connection: Connection, targets: Collection[str]
) -> defaultdict[str, list[tuple[float, str, str, str]]]:
    """Return the time, search ID, caller and query of each success of `targets`."""
    query = select(successes.c.target, *searches.c["at", "id", "caller", "text"]).join_from(
        successes, searches, _IS_SEARCH_OF_SUCCESS
    )
    rows_by_target = defaultdict(list)
    for batch in batched(targets, MAX_IN_LIST_SIZE, strict=False):
        for target, *row in connection.execute(query.where(successes.c.target.in_(batch))):
            rows_by_target[target].append(tuple(row))
    return rows_by_target


def iter_query_texts(database: Database) -> Iterator[str]:
    query = select(searches.c.text).join_from(successes, searches, _IS_SEARCH_OF_SUCCESS)
    with database.begin_read() as connection:
        yield from connection.scalars(query.execution_options(yield_per=MAX_IN_LIST_SIZE))


def replace_successes(
    change: Change, targets: Collection[str], rows: Iterable[tuple[str, str, float]]
) -> None:
    """Replace the successes of `targets` with `rows` of a target, a search ID and its time."""
    for batch in batched(targets, MAX_IN_LIST_SIZE, strict=False):
        change.connection.execute(delete(successes).where(successes.c.target.in_(batch)))
    if values := [dict(zip(successes.c.keys(), row, strict=True)) for row in rows]:
        change.connection.execute(successes.insert(), values)
        change.append_log("usage", targets)


def has_successes(connection: Connection, condition: ColumnElement[bool]) -> bool:
    return bool(connection.scalar(select(exists(successes).where(condition))))


def delete_successes(change: Change, condition: ColumnElement[bool]) -> int:
    """Delete the successes that satisfy `condition`, and return their count."""
    statement = delete(successes).where(condition).returning(successes.c.target)
    if targets := change.connection.scalars(statement).all():
        change.append_log("usage", set(targets))
    return len(targets)


def build_expired_condition(before: float) -> ColumnElement[bool]:
    return successes.c.searched_at < before


def build_invalid_condition() -> ColumnElement[bool]:
    """Select the successes whose search record was deleted, or whose token was revoked."""
    is_valid = exists().where(_IS_SEARCH_OF_SUCCESS, ~_build_revoked_condition())
    return ~is_valid.correlate(successes)


def _build_revoked_condition() -> ColumnElement[bool]:
    """Select the searches that a revoked token may have made.

    Tokens with one name are one caller, so only later searches by a live namesake are exempt.
    """
    is_token_of_caller = literal("token:") + tokens.c.name == searches.c.caller
    has_token = exists().where(is_token_of_caller).correlate(searches)
    return has_token.where(tokens.c.revoked_at >= searches.c.at) | (
        has_token & ~has_token.where(tokens.c.revoked_at.is_(None))
    )


def build_reset_condition(identifier: str | None, caller: str | None) -> ColumnElement[bool]:
    """Select the successes of `identifier` and its tools, by `caller`. None selects all."""
    condition: ColumnElement[bool] = true()
    if identifier is not None:
        tool_prefix = func.substr(successes.c.target, 1, len(identifier) + 1)
        condition &= or_(successes.c.target == identifier, tool_prefix == f"{identifier} ")
    if caller is not None:
        condition &= exists().where(_IS_SEARCH_OF_SUCCESS, searches.c.caller == caller)
    return condition
