import asyncio
import socket

import pytest

from exporter.web import listener
from exporter.web.security import Security
from tests.support import needs
from tests.support.running import get, run


def is_closed(connection):
    connection.settimeout(0.001)
    try:
        return connection.recv(1) == b""
    except TimeoutError:
        return False
    except ConnectionError:
        return True


def test_surplus_half_sent_requests_are_cut_and_scrapes_go_on(daemon, own):
    exporter = daemon()
    idle = [
        own(socket.create_connection(("127.0.0.1", exporter.port)))
        for _ in range(listener.MAX_CONNECTIONS + 50)
    ]
    idle[-1].sendall(b"GET /metrics HTTP/1.1\r\nHo")
    assert exporter.scrape()("accel_exporter_build_info") == 1
    assert sum(map(is_closed, idle)) >= 50
    assert exporter.ps.num_fds() < listener.MAX_CONNECTIONS + 20


def test_an_oversized_request_is_cut(daemon):
    exporter = daemon()
    assert get(exporter.url, {f"X-{n}": "x" * 1000 for n in range(40)})[0] is None
    assert exporter.scrape()("accel_exporter_build_info") == 1


@pytest.mark.parametrize(
    ("first", "dribble"),
    [(b"", b""), (b"GET / HTTP/1.1\r\nX: ", b"x"), (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"")],
)
def test_a_silent_a_dribbling_and_an_idle_connection_are_cut(monkeypatch, first, dribble):
    monkeypatch.setattr(listener, "REQUEST_SECONDS", 0.2)
    monkeypatch.setattr(listener, "IDLE_SECONDS", 0.5)

    async def answer(request):
        return listener.web.Response()

    async def scenario():
        server = listener.Listener("127.0.0.1:0", Security(None), answer)
        accepting = asyncio.create_task(server.accept())
        reader, writer = await asyncio.open_connection("127.0.0.1", int(server.url.rpartition(":")[2]))
        writer.write(first)
        ended = asyncio.create_task(reader.read())
        for _ in range(400):
            if not ended.done():
                writer.write(dribble)
                await asyncio.sleep(0.05)
        accepting.cancel()
        return ended.done()

    assert asyncio.run(scenario())


def test_newcomers_displace_the_longest_idle_connections_and_not_each_other(daemon, own):
    exporter = daemon()

    def connect():
        return own(socket.create_connection(("127.0.0.1", exporter.port), timeout=30))

    def answered(connection):
        connection.sendall(b"HEAD /-/healthy HTTP/1.1\r\nHost: x\r\n\r\n")
        return b" 200 " in connection.recv(1000) and connection

    kept = [answered(connect()) for _ in range(listener.MAX_CONNECTIONS)]
    newcomers = [connect(), connect()]
    assert all(map(answered, reversed(newcomers)))
    assert [number for number, connection in enumerate(kept) if is_closed(connection)] == [0, 1]


def test_one_long_header_within_the_limit_is_served(daemon):
    assert get(daemon().url + "/-/healthy", {"Cookie": "x" * 30_000})[0] == 200


def test_the_ipv6_wildcard_serves_ipv4_too():
    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")

    async def scenario():
        server = listener.Listener("[::]:0", Security(None), None)
        port = int(server.url.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as connection:
            return connection.getpeername()[1] == port

    assert asyncio.run(scenario())


def test_an_address_that_is_not_up_gives_a_status_that_the_unit_restarts():
    # Binding sends nothing. The address is from the range for documentation.
    done = run("--web.listen-address", "192.0.2.1:9455")
    assert (done.returncode, done.stderr.endswith("is the network up?\n")) == (1, True)
    unit = (needs.PROJECT / "deploy/systemd/accel-exporter.service").read_text().splitlines()
    assert {"Restart=on-failure", "RestartPreventExitStatus=2", "StartLimitIntervalSec=0"} <= set(unit)
