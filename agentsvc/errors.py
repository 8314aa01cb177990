"""Failures of the service itself. Each message is one line, fit to show a user."""


class ServiceError(Exception):
    pass


class NotFound(ServiceError):
    pass


class StoreError(ServiceError):
    """The store could not be read or written. Nothing was changed."""
