"""The HTTP client of every command.

It speaks HTTP/1.1 itself, since importing `http.client` would double the time that `health` takes around every job,
and since that module has no deadline for a whole answer. It uses no proxy and follows no redirect, so that a password
goes only where it was sent.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping
from urllib.parse import SplitResult

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from typing import Any

LONGEST_LINE, MAX_HEADERS = 64 << 10, 200


class BadAnswer(OSError):
    """The server's bytes are not HTTP, end early, or pass a limit."""


class Closed(BadAnswer):
    """The server closed the connection before the answer was whole."""


class Response:
    """The names of `headers` are in lower case."""

    def __init__(self, status: int, reason: str, headers: dict[str, str], body: bytes) -> None:
        self.status, self.reason, self.headers, self.body = status, reason, headers, body


class Connection:
    """To one server, and kept between requests. `seconds` and `largest` limit each request as a whole.

    Every failure is an `OSError`; a passed deadline is a `TimeoutError`.
    """

    def __init__(
        self,
        url: SplitResult,
        headers: Mapping[str, str],
        *,
        seconds: float,
        largest: int,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._url, self._seconds, self._largest, self._tls = url, seconds, largest, tls
        self._headers = {"Host": url.netloc.rpartition("@")[2], "User-Agent": "accel-exporter", **headers}
        self._socket: socket.socket | None = None
        self._received = bytearray()
        self._deadline = 0.0

    def request(self, path: str, form: bytes | None = None) -> Response:
        """`path` follows the address's own. With a `form`, the request is a POST."""
        headers = dict(self._headers)
        if form is not None:
            headers |= {"Content-Type": "application/x-www-form-urlencoded", "Content-Length": str(len(form))}
        lines = [f"{'GET' if form is None else 'POST'} {self._url.path.rstrip('/')}{path} HTTP/1.1"]
        lines += (f"{name}: {value}" for name, value in headers.items())
        message = "\r\n".join((*lines, "", "")).encode(errors="replace") + (form or b"")
        self._deadline = time.monotonic() + self._seconds
        if self._socket:
            try:
                return self._exchange(message)
            except TimeoutError:
                raise
            except OSError:
                # A server may close a connection that has been idle. No request of ours changes anything.
                pass
        return self._exchange(message)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
        self._received.clear()

    def _exchange(self, message: bytes) -> Response:
        try:
            self._socket = self._socket or self._connect()
            self._socket.settimeout(self._time_left())
            self._socket.sendall(message)
            return self._read_response()
        except OSError as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"no answer in {self._seconds:g} s") from None
            raise

    def _time_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def _connect(self) -> socket.socket:
        host, secure = str(self._url.hostname), self._url.scheme == "https"
        addresses = _resolve(host, self._url.port or (443 if secure else 80), self._time_left())
        for number, (family, kind, _, _, address) in enumerate(addresses, 1):
            connection = socket.socket(family, kind)
            try:
                # An address that is silent leaves time for the others.
                connection.settimeout(self._time_left() / (len(addresses) - number + 1))
                connection.connect(address)
                break
            except OSError:
                connection.close()
                if number == len(addresses):
                    raise
        if not secure:
            return connection
        import ssl

        connection.settimeout(self._time_left())
        return (self._tls or ssl.create_default_context()).wrap_socket(connection, server_hostname=host)

    def _read_response(self) -> Response:
        version, _, rest = self._read_line().partition(" ")
        code, _, reason = rest.partition(" ")
        if not (version.startswith("HTTP/1.") and len(code) == 3 and code.isdecimal()):
            raise BadAnswer("the answer is not HTTP")
        headers = self._read_headers()
        reusable = version == "HTTP/1.1" and headers.get("connection", "").lower() != "close"
        if code in ("204", "304"):
            body = b""
        elif "chunked" in headers.get("transfer-encoding", "").lower():
            body = self._read_chunks()
        elif "content-length" in headers:
            body = self._read_exactly(_size(headers["content-length"], 10))
        else:
            while self._receive():
                self._check_size(len(self._received))
            body, reusable = bytes(self._received), False
        if not reusable:
            self.close()
        return Response(int(code), reason[:40], headers, body)

    def _read_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(MAX_HEADERS):
            name, _colon, value = self._read_line().partition(":")
            if not name:
                return headers
            headers[name.lower()] = value.strip()
        raise BadAnswer(f"the answer has more than {MAX_HEADERS} headers")

    def _read_chunks(self) -> bytes:
        body = bytearray()
        while size := _size(self._read_line().partition(";")[0], 16):
            self._check_size(len(body) + size)
            body += self._read_exactly(size)
            self._read_line()
        self._read_headers()
        return bytes(body)

    def _read_line(self) -> str:
        while (end := self._received.find(b"\n")) < 0:
            if len(self._received) > LONGEST_LINE:
                raise BadAnswer("the answer is not HTTP")
            self._receive_more()
        return self._read_exactly(end + 1).decode("latin-1").rstrip("\r\n")

    def _read_exactly(self, size: int) -> bytes:
        self._check_size(size)
        while len(self._received) < size:
            self._receive_more()
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    def _receive_more(self) -> None:
        if not self._receive():
            raise Closed("the server closed the connection")

    def _receive(self) -> bool:
        """Returns false at the end of the stream."""
        assert self._socket
        self._socket.settimeout(self._time_left())
        data = self._socket.recv(1 << 16)
        self._received += data
        return bool(data)

    def _check_size(self, size: int) -> None:
        if size > self._largest:
            raise BadAnswer(f"the answer is over the limit of {self._largest >> 20} MiB")


def _size(text: str, base: int) -> int:
    try:
        size = int(text, base)
    except ValueError:
        size = -1
    if size < 0:
        raise BadAnswer("the answer is not HTTP")
    return size


def _resolve(host: str, port: int, seconds: float) -> list[Any]:
    """The resolver has no timeout, so a name is looked up on a thread that can be left behind."""
    try:
        # As bytes, an address is spared the import of the IDNA codec.
        return socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except (socket.gaierror, UnicodeError):
        import threading
    results: list[Any] = []

    def look_up() -> None:
        try:
            results.append(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        except (OSError, UnicodeError) as error:
            results.append(error if isinstance(error, OSError) else OSError("it is not a host's name"))

    thread = threading.Thread(target=look_up, name="resolve", daemon=True)
    thread.start()
    thread.join(seconds)
    result = results[0] if results else TimeoutError()
    if isinstance(result, OSError):
        raise result
    return list(result)
