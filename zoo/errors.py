"""The one exception that `zoo` raises for bad input."""


class ZooError(ValueError):
    """Something the user can put right. The message is one line: the cause, then the remedy."""
