"""The progress of background jobs. Write it in a `Change`, whose lock orders the replicas."""

from typing import Any

from sqlalchemy import Connection, select

from ardor.store.changelog import Change
from ardor.store.database import upsert_rows
from ardor.store.tables import jobs


def read_job_state(connection: Connection, name: str) -> Any:
    """Return the JSON value that the job `name` last wrote, or None."""
    return connection.scalar(select(jobs.c.state).filter_by(name=name))


def write_job_state(change: Change, name: str, state: Any) -> None:
    upsert_rows(change.connection, jobs, [{"name": name, "state": state}])
