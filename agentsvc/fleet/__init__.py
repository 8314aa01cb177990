"""Several instances on one PostgreSQL store."""
