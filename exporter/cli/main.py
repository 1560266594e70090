"""The command's entry point. It takes over the signals before it imports anything that takes time."""

from exporter.cli import signals


def main() -> int:
    signals.take_over()
    from exporter.cli import commands

    return commands.run()
