"""The one kind of error that is the user's to fix."""


class UserError(ValueError):
    """Bad input. The message names the place, the problem and, where there is one, the way out."""

    exit_status = 2


class NotYetError(UserError):
    """The input may be right, and the machine not ready for it. A service manager should try again."""

    exit_status = 1
