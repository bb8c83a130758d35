"""Every error that featuredb raises. Each also derives from the built-in that fits."""

LISTED_CHOICES = 20  # the most names that a message offers in place of an unknown one


class Error(Exception):
    """The base of all featuredb errors."""


class InvalidInputError(Error, ValueError):
    """An argument cannot be used. The store is as it was."""


class OutOfRangeError(Error, IndexError, ValueError):
    """An id lies outside its table or graph."""


class NotFoundError(Error, KeyError):
    """The store has no table, graph, plan or tag of that name, or no such edge or original id."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would print the message's repr


class StorageError(Error, OSError):
    """The file system refused or failed, or a folder is not a usable store."""


class CorruptionError(StorageError):
    """A file does not hold what was written. `path` names it, and `page` the 4 KiB page, where known."""

    def __init__(self, message: str, path: str | None = None, page: int | None = None) -> None:
        super().__init__(message)
        self.path = path
        self.page = page


class LockedError(StorageError):
    """Another writer holds the store."""


class DivergedError(Error, ValueError):
    """A push or a pull would replace commits that its own version does not descend from. Nothing was replaced."""


class StalePlanError(Error, ValueError):
    """The plan's rows have changed, which `refresh_plan` mends; or what it was sampled from has, which it cannot."""
