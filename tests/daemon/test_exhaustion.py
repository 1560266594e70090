"""The daemon when the machine refuses it something, or its own code fails."""

import os

from exporter.demo import tree
from tests.support import needs
from tests.support.running import eventually, get
from tests.support.trees import A, B, C, amd_card, block

REFUSING = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>
int pthread_create(void *thread, void *attributes, void *start, void *argument) {
    int (*real)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "pthread_create");
    return access(getenv("NO_THREADS"), F_OK) ? real(thread, attributes, start, argument) : EAGAIN;
}
"""


def test_polling_resumes_after_threads_could_not_be_started(root, tmp_path, daemon):
    (tmp_path / "refusing.c").write_text(REFUSING)
    library = needs.compile_c(tmp_path / "refusing.c", tmp_path / "refusing.so", "-shared", "-fPIC")
    # These two hold up the poll thread and the one worker that may be there.
    stuck, card = [amd_card(root), amd_card(root, B, 1)], amd_card(root, C, 2)
    limit = tmp_path / "limit"
    exporter = daemon(
        "--poll.timeout=200ms", env=os.environ | {"LD_PRELOAD": str(library), "NO_THREADS": str(limit)}
    )
    exporter.after_polls(2)
    limit.touch()
    releases = [block(one / "gpu_busy_percent") for one in stuck]
    eventually(lambda: "thread" in exporter.log())
    limit.unlink()
    tree.write(card, {"gpu_busy_percent": 77})
    exporter.until(lambda metrics: metrics("accel_utilization_ratio", device=C) == 0.77)
    for release in releases:
        release()
    exporter.until(lambda metrics: metrics.state(A) == metrics.state(B) == "ok")


def test_a_route_that_raises_is_logged_without_the_request(root, tmp_path, daemon):
    amd_card(root)
    fault = "import json\ndef dumps(*_, **__): raise RuntimeError('broken on purpose')\njson.dumps = dumps"
    tree.write(tmp_path, {"site/sitecustomize.py": fault})
    exporter = daemon(env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    exporter.after_polls(1)
    assert get(f"{exporter.url}/api/v1/health", {"X-Token": "hunter2"})[0] == 500
    log = eventually(lambda: "RuntimeError" in exporter.log() and exporter.log())
    assert "traceback=" in log
    assert "hunter2" not in log
