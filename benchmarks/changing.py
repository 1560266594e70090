"""Keeps changing the sensors of a tree's AMD cards, in place, as a working card's change."""

import itertools
import os
import sys
import time
from pathlib import Path

# Where `temperature_edge` lies in `gpu_metrics` of version 1.3.
EDGE = 4
cards = list(Path(sys.argv[1]).glob("sys/bus/pci/devices/*"))
sensors = [
    path
    for card in cards
    for kind in ("temp?_input", "power1_average", "freq1_input")
    for path in card.glob(f"hwmon/*/{kind}")
]
numbers = {os.open(path, os.O_WRONLY): int(path.read_text()) for path in sensors}
tables = [os.open(card / "gpu_metrics", os.O_WRONLY) for card in cards]
for step in itertools.cycle(range(7)):
    for fd, number in numbers.items():
        os.pwrite(fd, b"%d\n" % (number + step), 0)
    for fd in tables:
        os.pwrite(fd, bytes([50 + step]), EDGE)
    time.sleep(0.2)
