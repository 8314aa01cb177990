"""The service: its API, command line, store and reconciler."""
