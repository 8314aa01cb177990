"""The store's tables. A change here needs a migration in migrations/versions."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

metadata = MetaData()

# Numbered in the order of commit, with no gaps. Times are seconds since 1970.
changes = Table(
    "changes",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("policy", Text),
    Column("version", Integer),
    Column("device", Text),
    Column("detail", Text),
    sqlite_autoincrement=True,
)

# Policies and shared networks as JSON, by SHA-256, so that renewing a long list does not store it again.
documents = Table(
    "documents",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

# A version with no digest is a withdrawal.
versions = Table(
    "versions",
    metadata,
    Column("policy", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("digest", Text, index=True),
    Column("deployment", Text, nullable=False),
    Column("networks", Text),
    Column("strict", Boolean, nullable=False, server_default=false()),
)

# The devices that this store has written to. On any other, rules of agentsvc are somebody else's.
devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    Column("claimed_at", Double, nullable=False),
)

# Ids sort by time. `devices` is a JSON list of results. The last three columns are for other instances.
_REVISED = text("revision IS NOT NULL")
deployments = Table(
    "deployments",
    metadata,
    Column("id", Text, primary_key=True),
    Column("policy", Text, nullable=False, index=True),
    Column("version", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("status", Text, nullable=False),
    Column("devices", LargeBinary, nullable=False),
    Column("reason", Text),
    Column("confirm_by", Double),  # null once it is confirmed
    Column("terms", Text),
    Column("progress", Text),
    Column("revision", BigInteger),  # grows with each commit that changes a result
    Index("ix_deployments_revision", "revision", sqlite_where=_REVISED, postgresql_where=_REVISED),
)

networks = Table(
    "networks",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Integer, nullable=False),
    Column("changed_by", Text, nullable=False),
    Column("changed_at", Double, nullable=False),
    Column("digest", Text, nullable=False),
)

# `digest` is the token's SHA-256, and `limits` an agent's, as JSON.
tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("limits", Text),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Column("withdrawer", Text),  # who asked for its policies to go, until they have
)

# Requests that came with an Idempotency-Key.
requests = Table(
    "requests",
    metadata,
    Column("actor", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("replies", Text, nullable=False),
)

# Devices to leave alone. One that was released has no `until`.
pauses = Table(
    "pauses",
    metadata,
    Column("device", Text, primary_key=True),
    Column("until", Double),
)

# The timings of a device's pushes and its probe readings, as JSON.
measurements = Table(
    "measurements",
    metadata,
    Column("device", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("body", Text, nullable=False),
)

# The processes that share the store. `seen_at` is by the database's clock, and `profile` is JSON.
instances = Table(
    "instances",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("profile", Text, nullable=False),
)

# Who drives each device, and what it last said of it, as JSON.
leases = Table(
    "leases",
    metadata,
    Column("device", Text, primary_key=True),
    Column("instance", Text),
    Column("lost_by", Text),  # the last one that fell silent while it had the lease
    Column("state", Text),
)

# From one instance to another, until it is read.
messages = Table(
    "messages",
    metadata,
    Column("recipient", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("body", Text, nullable=False),
)
