"""Failures of the service itself. Each message is one line, fit to show a user."""


class ServiceError(Exception):
    pass


class NotFound(ServiceError):
    pass


class StoreError(ServiceError):
    """The store could not be read or written. Nothing was changed, unless a commit's answer was lost."""


class Outdated(StoreError):
    """Something that the change was checked against has changed meanwhile. It can be tried again."""


class Lost(StoreError):
    """Memory can no longer follow the store, so the instance must stop."""


class Forbidden(ServiceError):
    """The sender's role or limits do not allow it."""


class Conflict(ServiceError):
    """It cannot be done as things stand."""


class Stale(ServiceError):
    """The sender named a version that is not the current one."""
