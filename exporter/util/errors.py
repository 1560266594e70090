"""Errors that are the user's to fix, and how any error is put into words."""

from exporter.util.text import as_label


class UserError(ValueError):
    """Bad input. The message names the place, the problem and, where there is one, the way out."""

    exit_status = 2


class NotYetError(UserError):
    """The input may be right, and the machine not ready for it. A service manager should try again."""

    exit_status = 1


def describe(error: BaseException) -> str:
    """The cause of an error, as one line of text."""
    if isinstance(error, OSError) and error.strerror:
        return as_label(str(error.strerror))
    try:
        return as_label(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return type(error).__name__
