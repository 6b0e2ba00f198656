"""Accounts, when a batch stopped, a scheduler's trouble, when an entry is ready, and code by digest."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("batches", sa.Column("inputs", sa.Integer))
    op.add_column("batches", sa.Column("stopped_at", sa.Double))
    op.add_column("workers", sa.Column("trouble", sa.Text))
    op.add_column("entries", sa.Column("max_unfinished", sa.Integer, nullable=False, server_default="0"))
    op.create_index("artifacts_by_digest", "artifacts", ["digest"])
    op.create_table(
        "accounts",
        sa.Column("batch", sa.Text, sa.ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("counts", "built")),
    )
