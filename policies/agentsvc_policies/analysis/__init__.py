"""Exact answers about rule lists: what is dead, what changes, and what can be left out."""
