"""Other systems' messages, each translated into an ordinary policy."""
