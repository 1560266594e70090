"""The one kind of error that is the user's to fix."""


class UserError(ValueError):
    """Bad input. The message names the place, the problem and, where there is one, the way out."""
