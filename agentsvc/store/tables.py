"""The store's tables. A change here needs a migration in migrations/versions."""

from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

# Numbered in the order of commit. Times are seconds since 1970.
changes = Table(
    "changes",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("policy", Text),
    Column("version", Integer),
    sqlite_autoincrement=True,
)

# Policies as JSON, by SHA-256, so that renewing a long list does not store it again.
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
    Column("digest", Text),
    Column("deployment", Text, nullable=False),
)

# The devices that this store has written to. On any other, rules of agentsvc are somebody else's.
devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    Column("claimed_at", Double, nullable=False),
)

# Ids sort by time. `devices` is a JSON list of results.
deployments = Table(
    "deployments",
    metadata,
    Column("id", Text, primary_key=True),
    Column("policy", Text, nullable=False, index=True),
    Column("version", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("status", Text, nullable=False),
    Column("devices", LargeBinary, nullable=False),
)
