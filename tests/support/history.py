"""A Prometheus that holds the past: exporters are run on a moved clock, and their scrapes are backfilled."""

import json
import re
import subprocess
from collections import defaultdict

from tests.support import needs
from tests.support.running import Process, eventually, free_port, get


class History:
    def __init__(self):
        self._series = defaultdict(list)

    def scrape(self, text, time, families="device_info", **labels):
        more = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
        for name, own, value in re.findall(
            rf"(?m)^(accel_(?:workload|alloc|busy|energy|unbilled|{families})\w*)\{{(.*)\}} (\S+)$", text
        ):
            self._series[f"{name}{{{more},{own}}}"].append(f"{value} {time:.3f}")

    def add(self, series, value, time):
        self._series[series] = sorted({*self._series[series], f"{value} {time:.3f}"})

    def lines(self):
        for series, samples in sorted(self._series.items()):
            yield from (f"{series} {sample}\n" for sample in samples)


class Backfilled(Process):
    def __init__(self, folder, lines, *flags):
        with open(folder / "history", "w") as file:
            file.writelines(lines)
            file.write("# EOF\n")
        command = (
            "tsdb",
            "create-blocks-from",
            "openmetrics",
            "--max-block-duration=1000h",
            folder / "history",
            folder / "tsdb",
        )
        subprocess.run([needs.program("promtool"), *command], check=True, capture_output=True)
        (folder / "history").unlink()
        (folder / "prometheus.yml").write_text("{}")
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        flags += (
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/tsdb",
            f"--web.listen-address={address}",
        )
        super().__init__(
            [needs.program("prometheus"), "--storage.tsdb.retention.time=1y", *flags],
            folder / "prometheus.log",
        )
        eventually(lambda: "ready to receive" in self.log())

    def queries(self):
        """How many it has answered."""
        counts = re.findall(
            rb'(?m)^prometheus_http_requests_total\{.*handler="/api/v1/query.* (\d+)$',
            get(f"{self.url}/metrics")[2],
        )
        return sum(map(int, counts))
