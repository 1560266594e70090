"""The command's entry point. It takes over the signals before it imports anything that takes time."""

from exporter.commands.shared import signals


def main() -> int:
    signals.take_over()
    from exporter.commands import dispatch

    return dispatch.run()
