"""The one HTTP client, through the commands that use it."""

import socket
import threading
import time
from contextlib import suppress

import pytest

from tests.support.running import refusal, run

HEAD = b"HTTP/1.1 200 OK\r\nAccel-Health: healthy\r\n"


@pytest.fixture
def sending():
    """Starts a server that sends these pieces to each client, with a pause after each."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer(client, pieces, pause):
            with client, suppress(OSError):
                client.recv(1 << 16)
                for piece in pieces:
                    client.sendall(piece)
                    time.sleep(pause)

        def accept(*arguments):
            with suppress(OSError):
                while True:
                    threading.Thread(
                        target=answer, args=(server.accept()[0], *arguments), daemon=True
                    ).start()

        def start(*pieces, pause=0):
            threading.Thread(target=accept, args=(pieces, pause), daemon=True).start()
            return f"127.0.0.1:{server.getsockname()[1]}"

        yield start
        server.shutdown(socket.SHUT_RDWR)


def test_a_chunked_answer_is_read_whole(sending):
    url = sending(HEAD + b"Transfer-Encoding: chunked\r\n\r\n", b"4\r\nheal\r\n", b"3\r\nthy\r\n0\r\n\r\n")
    done = run("health", "--url", url)
    assert (done.returncode, done.stdout) == (0, "healthy\n")


def test_an_answer_that_is_cut_short_is_not_believed(sending):
    done = run("health", "--url", sending(HEAD + b"Content-Length: 100\r\n\r\nhealthy"))
    assert (done.returncode, done.stdout[:8]) == (2, "unknown:")


def test_the_timeout_covers_an_answer_that_comes_a_byte_at_a_time(sending):
    url = sending(HEAD + b"Content-Length: 9999\r\n\r\n", *[b" "] * 9999, pause=0.05)
    assert "no answer in 1 s" in refusal("report", "--prometheus", url, "--timeout=1s")


@pytest.mark.parametrize("command", ["report", "coverage", "calibrate"])
def test_a_command_that_reads_no_device_has_none_of_the_daemons_flags(command):
    assert "--poll.interval" not in run(command, "--help").stdout
    assert "unrecognized arguments: --poll.interval" in refusal(command, "--poll.interval=1s", "x")
