"""`bench-firewall`: four published studies of what a firewall's rules cost its traffic."""
