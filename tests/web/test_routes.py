import gzip
import itertools
import threading
import time

import pytest
from isal import isal_zlib
from msgspec.structs import replace
from prometheus_client.openmetrics import parser as openmetrics

from exporter import metrics as m
from exporter.config.schema import Settings
from exporter.demo import tree
from exporter.outputs.prometheus import Exposition
from exporter.web.publisher import Form, Publisher
from tests.support import nvml
from tests.support.metrics import Metrics
from tests.support.running import eventually, get
from tests.support.trees import B, amd_card

PROMETHEUS_3 = "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5,text/plain;version=0.0.4;q=0.2,*/*;q=0.1"


def test_formats_and_compression_are_negotiated(root, gpus, daemon):
    gpus.add(**nvml.NVLINK)
    tree.Rngd(root, 0, B)
    exporter = daemon("--compat", "dcgm,furiosa", interval="1h")
    eventually(lambda: get(f"{exporter.url}/-/ready")[0] == 200)
    url = f"{exporter.url}/metrics"
    _, headers, text = get(url)
    assert (headers["Content-Type"], headers["Content-Encoding"]) == (
        "text/plain; version=0.0.4; charset=utf-8",
        None,
    )
    _, headers, packed = get(url, {"Accept-Encoding": "br, GZIP;q=0.5"})
    assert (headers["Content-Encoding"], gzip.decompress(packed)) == ("gzip", text)
    assert get(url, {"Accept-Encoding": "gzip;q=0"})[2] == text
    _, headers, body = get(url, {"Accept": PROMETHEUS_3})
    assert headers["Content-Type"].startswith("application/openmetrics-text; version=1.0.0")
    families = openmetrics.text_string_to_metric_families(body.decode())
    assert [sample[:3] for family in families for sample in family.samples] == [
        s[:3] for s in Metrics(text.decode()).samples
    ]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/-/reload", 405),
        ("PUT", "/metrics", 405),
        ("GET", "/../etc/passwd", 404),
        ("HEAD", "/", 200),
    ],
)
def test_only_reading_the_known_routes_is_served(daemon, method, path, status):
    assert get(daemon().url + path, method=method)[0] == status


@pytest.mark.parametrize(
    ("scrapes", "made_ahead"),
    [(range(2, 300, 15), 14), (sorted([*range(2, 300, 15), *range(9, 300, 15)]), 28)],
)
def test_only_the_polls_that_will_be_scraped_are_encoded(root, stepper, monkeypatch, scrapes, made_ahead):
    amd_card(root)
    poll, publisher, encoded = stepper(), Publisher(Settings()), []
    poll()
    began, encode = time.monotonic(), Exposition.encode
    monkeypatch.setattr(Exposition, "encode", lambda *arguments: encoded.append(second) or encode(*arguments))
    for second in range(300):
        monkeypatch.setattr(time, "monotonic", lambda now=began + second: now)
        if second % 5 == 0:
            publisher.publish(replace(poll.snapshot, interval=3600, node={m.POLLS.series(): second}))
        if second in scrapes:
            body = publisher.metrics(Form(openmetrics=False, gzipped=False))
            assert Metrics(body.decode())("accel_exporter_polls_total") == second - second % 5
    settled = [second for second in encoded if second >= 90]
    assert not set(settled) & set(scrapes)
    assert len(settled) == made_ahead


def test_own_counters_never_fall_when_a_scrape_meets_a_poll_that_is_being_encoded(root, stepper, monkeypatch):
    amd_card(root)
    poll, form, clock, served = stepper(), Form(openmetrics=False, gzipped=False), itertools.count(1), []
    publisher = Publisher(Settings(), lambda: {m.PROCESS_CPU.series(): next(clock)})
    poll()
    snapshot = replace(poll.snapshot, interval=3600)

    def scrape():
        served.append(Metrics(publisher.metrics(form).decode())("process_cpu_seconds_total"))

    scraper, pack = threading.Thread(target=scrape), isal_zlib.compress

    def pack_while_scraped(*arguments, **options):
        scraper.start()
        # A scraper that is made to wait goes on after this.
        scraper.join(0.3)
        return pack(*arguments, **options)

    # Scrapes a minute apart: the poll just before the third is packed ahead, and the one before that is not encoded.
    publisher.publish(snapshot)
    publisher.metrics(form._replace(gzipped=True))
    began = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: began + 60)
        publisher.metrics(form._replace(gzipped=True))
        publisher.publish(snapshot)
        patch.setattr(time, "monotonic", lambda: began + 118)
        patch.setattr(isal_zlib, "compress", pack_while_scraped)
        publisher.publish(snapshot)
        scraper.join()
        scrape()
    assert served[0] <= served[1]


def test_weights_in_accept_are_honoured(daemon):
    exporter = daemon()
    exporter.scrape()
    cases = {
        "application/openmetrics-text;version=1.0.0;q=0, text/plain": "text/plain",
        "application/openmetrics-text; q=0.000": "text/plain",
        "application/openmetrics-text;q=0.2,text/plain;version=0.0.4;q=0.9": "text/plain",
        "text/plain;version=1.0.0;q=0.1,application/openmetrics-text;q=0.5": "application/openmetrics-text",
        "application/vnd.google.protobuf;q=0.7,application/openmetrics-text;q=0.5": "application/openmetrics-text",
        "*/*;q=nonsense": "text/plain",
    }
    served = {
        accept: get(f"{exporter.url}/metrics", {"Accept": accept})[1].get_content_type() for accept in cases
    }
    assert served == cases
