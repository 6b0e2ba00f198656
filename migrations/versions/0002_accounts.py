"""A finished batch's account, when a local batch stopped, and what hinders a scheduler."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("batches", sa.Column("inputs", sa.Integer))
    op.add_column("batches", sa.Column("stopped_at", sa.Double))
    op.add_column("workers", sa.Column("trouble", sa.Text))
    op.create_table(
        "accounts",
        sa.Column("batch", sa.Text, sa.ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("counts", "built")),
    )
