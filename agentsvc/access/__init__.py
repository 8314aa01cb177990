"""Who may do what: tokens, roles, and the limits on agents."""
