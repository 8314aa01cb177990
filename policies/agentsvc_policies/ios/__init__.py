"""Cisco IOS access lists: reading them, compiling to them, and planning changes."""
