"""What several instances need in order to share a store."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("deployments", sa.Column("terms", sa.Text))
    op.add_column("deployments", sa.Column("progress", sa.Text))
    op.add_column("deployments", sa.Column("revision", sa.BigInteger))
    revised = sa.text("revision IS NOT NULL")
    op.create_index(
        "ix_deployments_revision", "deployments", ["revision"], sqlite_where=revised, postgresql_where=revised
    )
    op.create_table(
        "instances",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("seen_at", sa.Double, nullable=False),
        sa.Column("profile", sa.Text, nullable=False),
    )
    op.create_table(
        "leases",
        sa.Column("device", sa.Text, primary_key=True),
        sa.Column("instance", sa.Text),
        sa.Column("lost_by", sa.Text),
        sa.Column("state", sa.Text),
    )
    op.create_table(
        "messages",
        sa.Column("recipient", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )
