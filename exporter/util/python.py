"""Starts another process of this Python."""

import os
import sys

# The package's Python is started with `-I`, which keeps a user's `PYTHONPATH` and `PYTHONHOME` away. So is its child.
_PYTHON = (sys.executable, "-I") if sys.flags.isolated else (sys.executable,)
# Runs `accel-exporter`, however this process was started.
EXPORTER = *_PYTHON, "-m", "exporter"


def command(module: str, *arguments: str) -> list[str]:
    """It runs the module's `main` with this process's import path, so it imports nothing from the current folder."""
    program = f"import sys; sys.path[:] = sys.argv[{len(arguments) + 1}:]; from {module} import main; main()"
    return [*_PYTHON, "-c", program, *arguments, *map(os.path.abspath, sys.path)]
