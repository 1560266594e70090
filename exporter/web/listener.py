"""Accepts connections, and cuts off those that are slow, oversized or surplus."""

from __future__ import annotations

import asyncio
import errno
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog
from aiohttp import web

from exporter.model.outcome import frames
from exporter.util.address import split_address
from exporter.util.errors import NotYetError, UserError, describe
from exporter.web.security import Security

MAX_CONNECTIONS = 256
# From a connection's start, or a later request's first byte, to the answer.
REQUEST_SECONDS = 10
# From an answer to the next request. It also bounds a client that does not read.
IDLE_SECONDS = 120
LARGEST_REQUEST = 32 << 10

Handler = Callable[[web.BaseRequest], Awaitable[web.Response]]


class _Connection(asyncio.Protocol):
    """Stands between the socket and aiohttp, to keep time and count bytes."""

    def __init__(self, listener: Listener, inner: web.RequestHandler) -> None:
        self.trusted = False
        self.opening: asyncio.Task[None] | None = None
        self._listener = listener
        self._inner = inner
        self._transport: asyncio.Transport | None = None
        self._received = 0
        self._loop = asyncio.get_running_loop()
        self.active_at = self._loop.time()
        self.deadline = self.active_at + REQUEST_SECONDS

    def answered(self, *, trusted: bool) -> None:
        self._received, self.active_at = 0, self._loop.time()
        self.deadline = self.active_at + IDLE_SECONDS
        self.trusted = trusted

    def cut(self) -> None:
        self._listener.forget(self._inner)
        if self._transport:
            self._transport.abort()
        elif self.opening:
            self.opening.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._inner.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if not self._received:
            self.active_at = self._loop.time()
            self.deadline = min(self.deadline, self.active_at + REQUEST_SECONDS)
        self._received += len(data)
        if self._received > LARGEST_REQUEST:
            self.cut()
        else:
            self._inner.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.forget(self._inner)
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


class Listener:
    def __init__(self, address: str, security: Security, handler: Handler) -> None:
        self._security = security
        self._handler = handler
        self._socket = _bind(address)
        limits = dict.fromkeys(("max_line_size", "max_field_size", "max_headers"), LARGEST_REQUEST)
        self._server = web.Server(
            self._handle,
            access_log=None,
            handler_cancellation=True,
            lingering_time=0,
            **limits,  # type: ignore[arg-type]
        )
        # Clients must not take the descriptors that reading the devices needs.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(MAX_CONNECTIONS, descriptors // 2) if descriptors > 0 else MAX_CONNECTIONS
        self._connections: dict[web.RequestHandler, _Connection] = {}
        self._logged: set[str] = set()
        self._sweep: asyncio.TimerHandle | None = None
        host, port = self._socket.getsockname()[:2]
        host = "localhost" if host in ("::", "0.0.0.0") else f"[{host}]" if ":" in host else host
        self.url = f"{'https' if security.tls() else 'http'}://{host}:{port}"

    async def accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(self._socket)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            if len(self._connections) >= self._most:
                self._make_room()
            inner = self._server()
            connection = self._connections[inner] = _Connection(self, inner)
            connection.opening = loop.create_task(self._open(client, connection))
            self._sweep = self._sweep or loop.call_later(REQUEST_SECONDS, self._cut_overdue)
            # Accepting does not yield while clients wait, and the others must be served meanwhile.
            await asyncio.sleep(0)

    def forget(self, inner: web.RequestHandler) -> None:
        self._connections.pop(inner, None)

    def close(self) -> None:
        for connection in list(self._connections.values()):
            connection.cut()

    def _make_room(self) -> None:
        """Cuts the longest idle connection. Refusing the newcomer would let idle sockets lock Prometheus out."""
        everyone = list(self._connections.values())
        unanswered = [connection for connection in everyone if not connection.trusted]
        # A flood of connections that get no answer displaces only itself, once it has half of the places.
        candidates = unanswered if 2 * len(unanswered) >= len(everyone) else everyone
        min(candidates, key=lambda connection: connection.active_at).cut()

    async def _open(self, client: socket.socket, connection: _Connection) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: connection, client, ssl=self._security.tls())
        except (OSError, asyncio.CancelledError):
            connection.opening = None
            connection.cut()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        if waiting := self._connections.get(request.protocol):
            # The request is whole, and the time that its answer takes is not the client's doing.
            waiting.deadline = waiting.active_at + IDLE_SECONDS
        try:
            response = await self._handler(request)
        except Exception as error:
            self._log_failure(error)
            response = web.Response(status=500, text="The exporter failed to answer; its log says where\n")
        if connection := self._connections.get(request.protocol):
            connection.answered(trusted=response.status == 200)
        return response

    def _log_failure(self, error: BaseException) -> None:
        """Once for each place. The error's own text is left out, since it may quote the request."""
        traceback = frames(error)
        if traceback not in self._logged:
            self._logged.add(traceback)
            structlog.get_logger().error("a request failed", error=type(error).__name__, traceback=traceback)

    def _cut_overdue(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        for connection in list(self._connections.values()):
            if connection.deadline <= now:
                connection.cut()
        # No deadline is ever set nearer than REQUEST_SECONDS, so none is missed.
        soonest = min((connection.deadline for connection in self._connections.values()), default=None)
        self._sweep = (
            None if soonest is None else loop.call_at(min(soonest, now + REQUEST_SECONDS), self._cut_overdue)
        )


def _bind(address: str) -> socket.socket:
    host, port = split_address(address)
    both = host in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        listening = socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=both)
    except (OSError, TypeError) as error:
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        problem = "the port is in use" if in_use else describe(error).partition(" (while")[0]
        # At boot, the address or its name may not be there yet.
        if isinstance(error, socket.gaierror) or getattr(error, "errno", None) == errno.EADDRNOTAVAIL:
            raise NotYetError(f"cannot listen on {address}: {problem}; is the network up?") from None
        raise UserError(
            f"cannot listen on {address}: {problem}; choose another --web.listen-address"
        ) from None
    listening.setblocking(False)
    # Accepted sockets inherit this.
    with suppress(OSError):
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
