"""Starts another process of this Python."""

import os
import sys


def command(module: str, *arguments: str) -> list[str]:
    """It runs the module's `main` with this process's import path, so it imports nothing from the current folder.

    The package's Python is started with `-I`, which keeps a user's `PYTHONPATH` and `PYTHONHOME` away. So is its child.
    """
    program = f"import sys; sys.path[:] = sys.argv[{len(arguments) + 1}:]; from {module} import main; main()"
    isolated = ["-I"] if sys.flags.isolated else []
    return [sys.executable, *isolated, "-c", program, *arguments, *map(os.path.abspath, sys.path)]
