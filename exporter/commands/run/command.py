"""`run`: starts the command and ends as it does. The devices are watched by another process, whose failure harms nothing."""

from __future__ import annotations

import argparse
import os
import resource
import select
import signal
import socket
from contextlib import suppress

from exporter.commands.shared import flags, output, signals
from exporter.util.errors import UserError

# How long the command's start waits for the first reading, and the exit for the summary.
READY_SECONDS, SUMMARY_SECONDS = 3, 15
PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
CANNOT_RUN, NOT_FOUND = 126, 127


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "accel-exporter run [FLAGS] -- COMMAND..."
    parser.add_argument(
        "--format", choices=("text", "json", "html"), type=str.lower, help="default: by the end of --output"
    )
    parser.add_argument("--output", metavar="FILE", help="also write the whole report to this file")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    flags.add_settings(parser, "poll.interval")


def run(arguments: argparse.Namespace) -> int:
    arguments.command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not arguments.command or not arguments.command[0]:
        raise UserError("give a command, as in: accel-exporter run -- python train.py")
    ours, theirs = socket.socketpair()
    watcher = _start_watcher(arguments, ours, theirs)
    theirs.close()
    _read(ours, READY_SECONDS)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := os.fork()) == 0:
        _become(arguments.command, mask)
    _tell(ours, pid)
    status = os.waitstatus_to_exitcode(_wait(pid))
    _tell(ours, 128 - status if status < 0 else status)
    if watcher and not _summary_came(ours):
        output.tell("accel-exporter: the devices could not be watched to the end, so there is no summary")
        with suppress(OSError):
            os.killpg(watcher, signal.SIGKILL)
    if status < 0:
        # A shell stops a loop only if the command died of Ctrl-C itself.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status


def _start_watcher(arguments: argparse.Namespace, ours: socket.socket, theirs: socket.socket) -> int | None:
    try:
        if pid := os.fork():
            return pid
    except OSError:
        return None
    try:
        # Out of the terminal's reach, and with no part in the command's pipes. Slurm signals every process of a job.
        os.setsid()
        ours.close()
        for number in PASSED_ON:
            signal.signal(number, signal.SIG_IGN)
        os.dup2(null := os.open(os.devnull, os.O_RDWR), 0)
        errors = os.dup(2)
        os.dup2(null, 2)
        from exporter.commands.run.watcher import watch

        watch(arguments, theirs, errors)
    finally:
        signals.exit_now(0)
    return None


def _become(command: list[str], mask: set[int]) -> None:
    status = CANNOT_RUN
    try:
        signals.give_back()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execvpe(command[0], command, _environment())
    except OSError as error:
        output.tell(f"accel-exporter: cannot run {command[0]}: {error.strerror}")
        status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
    finally:
        os._exit(status)


def _environment() -> dict[bytes, bytes]:
    """As this process was given it, before Python set a locale."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        return {
            name: value
            for name, found, value in (entry.partition(b"=") for entry in file.read().split(b"\0"))
            if name and found
        }
    return dict(os.environb)


def _wait(pid: int) -> int:
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return status
        sent = signal.sigwaitinfo({*PASSED_ON, signal.SIGCHLD})
        # What the terminal sends has reached the command too, except the hangup that only a session's leader gets.
        from_terminal = sent.si_code > 0 and not (
            sent.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
        )
        if sent.si_signo != signal.SIGCHLD and not from_terminal:
            with suppress(OSError):
                os.kill(pid, sent.si_signo)


def _tell(channel: socket.socket, number: int) -> None:
    with suppress(OSError):
        channel.sendall(b"%9d" % number, socket.MSG_NOSIGNAL)


def _read(channel: socket.socket, seconds: float) -> bytes:
    with suppress(OSError):
        if select.select([channel], [], [], seconds)[0]:
            return channel.recv(1)
    return b""


def _summary_came(channel: socket.socket) -> bool:
    """The watcher sends `r` when it is ready, and `d` when it is done."""
    said = _read(channel, SUMMARY_SECONDS)
    return (_read(channel, SUMMARY_SECONDS) if said == b"r" else said) == b"d"
