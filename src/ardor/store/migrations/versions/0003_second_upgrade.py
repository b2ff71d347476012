"""Upgrade the schema and the data of revision 0002.

Each step is a function that `upgrade` calls. A step imports no application code.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _add_monitoring_tables()
    _add_usage_schema()
    _add_actor_names()


def _add_monitoring_tables() -> None:
    op.create_table(
        "jobs",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("state", sa.Text, nullable=False),
    )
    op.create_table(
        "health",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("record", sa.Text, nullable=False),
        sa.Column("baseline", sa.Text, nullable=False),
        sa.Column("checked_at", sa.Double, nullable=False),
    )
    op.create_table(
        "alerts",
        sa.Column("topic", sa.Text, primary_key=True),
        sa.Column("subject", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
    )
    op.create_table(
        "deliveries",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("webhook", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("next_at", sa.Double, nullable=False),
    )
    op.create_index("ix_deliveries_webhook_next_at", "deliveries", ["webhook", "next_at"])


def _add_actor_names() -> None:
    for table in ("decisions", "revocations"):
        op.add_column(table, sa.Column("actor_name", sa.Text))


def _add_usage_schema() -> None:
    op.add_column("searches", sa.Column("is_unmet", sa.Boolean))
    op.execute("UPDATE searches SET is_unmet = true WHERE returned = 0")
    for name in ("status", "identifier", "tool"):
        op.add_column("outcomes", sa.Column(name, sa.Text))
    # Inside a JSON string, the quotation marks of this pattern would be escaped.
    outcomes = sa.table("outcomes", sa.column("record", sa.Text), sa.column("status", sa.Text))
    is_success = outcomes.c.record.contains('"outcome":"succeeded"')
    op.execute(outcomes.update().where(is_success).values(status="succeeded"))
    op.create_table(
        "successes",
        sa.Column("target", sa.Text, primary_key=True),
        sa.Column("search_id", sa.Text, primary_key=True),
        sa.Column("searched_at", sa.Double, nullable=False, index=True),
    )
