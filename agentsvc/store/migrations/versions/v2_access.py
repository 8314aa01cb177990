"""Tokens, shared networks, confirmations, idempotency keys, pauses, and more in each row of the log."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("changes", sa.Column("device", sa.Text))
    op.add_column("changes", sa.Column("detail", sa.Text))
    op.add_column("versions", sa.Column("networks", sa.Text))
    op.add_column("versions", sa.Column("strict", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_index("ix_versions_digest", "versions", ["digest"])
    op.add_column("deployments", sa.Column("reason", sa.Text))
    op.add_column("deployments", sa.Column("confirm_by", sa.Double))
    op.create_table(
        "networks",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("changed_by", sa.Text, nullable=False),
        sa.Column("changed_at", sa.Double, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("limits", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
        sa.Column("withdrawer", sa.Text),
    )
    op.create_table(
        "requests",
        sa.Column("actor", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False, index=True),
        sa.Column("replies", sa.Text, nullable=False),
    )
    op.create_table("pauses", sa.Column("device", sa.Text, primary_key=True), sa.Column("until", sa.Double))
