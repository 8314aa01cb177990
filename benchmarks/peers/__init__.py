"""Times agentsvc beside other tools, in the lab. Not shipped; `scripts/peers` runs it."""
