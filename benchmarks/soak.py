"""The fault test, made long."""

import asyncio
import multiprocessing
import os
import random
import time
from collections import Counter
from contextlib import closing

from benchmarks import probe
from tests.support import nvml
from tests.support.faults import Rig, Witness

POLLS, SCRAPERS = int(os.environ.get("SOAK_POLLS", 100_000)), 200
INTERVAL = float(os.environ.get("SOAK_INTERVAL", 0.0125))


def _crowd(port, answered, failed):
    async def scraper():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while True:
            await asyncio.sleep(random.uniform(0, 2))
            writer.write(probe.REQUEST)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            (answered if b" 200 " in head[:20] else failed).value += 1

    async def all_of_them():
        await asyncio.gather(*(scraper() for _ in range(SCRAPERS)))

    asyncio.run(all_of_them())


def soak(bench):
    """Polls under the fault schedule, with 200 more scrapers connected."""
    rig = bench.enter_context(closing(Rig(bench.folder(), nvml.build(bench.folder()), INTERVAL, seed=2)))
    spawn = multiprocessing.get_context("forkserver")
    answered, failed = spawn.Value("q"), spawn.Value("q")
    crowd = spawn.Process(target=_crowd, args=(rig.port, answered, failed), daemon=True)
    crowd.start()
    bench.callback(crowd.kill)
    witness, reported, gaps, private = Witness(rig), 0, Counter(), []
    print("     polls  faults  main PSS MiB  private MiB  threads  descriptors  children")
    for faults, fault in enumerate(rig.schedule(), 1):
        missed = witness.without_healthy
        with fault():
            witness.watch(0.8, pause=0.2)
        witness.watch(0.4, pause=0.2)
        gaps[fault.__name__.removeprefix("_fault_")] += witness.without_healthy - missed
        if witness.polls >= reported + POLLS / 10:
            reported += POLLS / 10
            time.sleep(0.5)
            ps = rig.ps
            # PSS also moves with how many other processes share the libraries.
            memory = ps.memory_full_info()
            private.append(memory.uss / 2**20)
            figures = f"{memory.pss / 2**20:>14.1f}{memory.uss / 2**20:>13.1f}"
            figures += f"{ps.num_threads():>9}{ps.num_fds():>13}{len(ps.children()):>10}"
            print(f"  {witness.polls:>8.0f}{faults:>8}{figures}", flush=True)
        if reported >= POLLS:
            break
    assert crowd.is_alive()
    print(f"  private memory after the first fifth: {min(private[1:]):.1f} to {max(private[1:]):.1f} MiB")
    print(f"  checked scrapes: {witness.scrapes}, of which {witness.with_child} had readings from the child")
    print(f"  without the healthy card's readings: {witness.without_healthy}, during {dict(+gaps)}")
    print(f"  other scrapes: {answered.value} answered, {failed.value} failed")
