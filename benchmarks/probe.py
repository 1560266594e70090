"""Measures a server process from outside, its children included."""

import gzip
import re
import socket
import statistics
import time

REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept-Encoding: gzip\r\n\r\n"


def family(ps):
    return [ps, *ps.children(recursive=True)]


def cpu_seconds(ps):
    # The id of a process's CPU clock, which has nanoseconds where /proc has ticks.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in family(ps))


def mebibytes(ps, kind="pss"):
    return sum(getattr(process.memory_full_info(), kind) for process in family(ps)) / 2**20


class Scraper:
    """A bare client, so that the time measured is the server's. It keeps the connection if the server does."""

    def __init__(self, port):
        self._port = port
        self._stream = None

    def scrape(self):
        """Leaves the time that it took in `seconds`."""
        began = time.perf_counter()
        if self._stream is None:
            with socket.create_connection(("127.0.0.1", self._port), timeout=60) as connection:
                self._stream = connection.makefile("rwb")
        stream = self._stream
        stream.write(REQUEST)
        stream.flush()
        head = b"".join(iter(lambda: stream.readline() or b"\r\n", b"\r\n")).lower()
        assert b" 200 " in head[:20], head
        if length := re.search(rb"content-length: (\d+)", head):
            body = stream.read(int(length[1]))
        elif b"chunked" in head:
            body = b""
            while size := int(stream.readline(), 16):
                body += stream.read(size + 2)[:-2]
            stream.readline()
        else:
            body = stream.read()
        if head.startswith(b"http/1.0"):
            self._stream = stream.close()
        self.seconds = time.perf_counter() - began
        return body

    def series(self):
        return sum(not line.startswith(b"#") for line in gzip.decompress(self.scrape()).splitlines())


def latencies(ports, rounds=10, each=100):
    """The median and the 99th percentile for each port, in ms. The servers take turns."""
    scrapers, taken = [Scraper(port) for port in ports], [[] for _ in ports]
    for _ in range(rounds):
        for scraper, times in zip(scrapers, taken, strict=True):
            scraper.scrape()
            for _ in range(each):
                scraper.scrape()
                times.append(1000 * scraper.seconds)
    return [(statistics.median(times), statistics.quantiles(times, n=100)[98]) for times in taken]


def paced_latencies(ports, period, cycles):
    """The median for each port, in ms, of one scrape in each period."""
    scrapers, taken, began = [Scraper(port) for port in ports], [[] for _ in ports], time.monotonic()
    for cycle in range(cycles):
        for place, (scraper, times) in enumerate(zip(scrapers, taken, strict=True)):
            time.sleep(max(began + (cycle + place / len(ports)) * period - time.monotonic(), 0))
            scraper.scrape()
            times.append(1000 * scraper.seconds)
    return [statistics.median(times) for times in taken]


def cpu_per_cycle(servers, period, cycles):
    """Milliseconds of CPU for each (process, port), scraped once a period, side by side."""
    scrapers = [Scraper(port) for _, port in servers]
    for scraper in scrapers:
        scraper.scrape()
    before, began = [cpu_seconds(ps) for ps, _ in servers], time.monotonic()
    for cycle in range(1, cycles + 1):
        # Whoever is first after the pause finds the caches cold.
        scrapers.reverse()
        for scraper in scrapers:
            scraper.scrape()
        time.sleep(max(began + cycle * period - time.monotonic(), 0))
    return [1000 * (cpu_seconds(ps) - start) / cycles for (ps, _), start in zip(servers, before, strict=True)]
