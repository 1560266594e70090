"""Runs `stacks` on each of a job's nodes, through `srun --overlap` or `kubectl exec`, and merges the groups."""

from __future__ import annotations

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from exporter.stacks import groups
from exporter.stacks.model import Stacks
from exporter.util import python

SECONDS, PODS_AT_ONCE = 90, 16
PROGRAM = "accel-exporter"


def by_srun(job: str, nodes: Sequence[str], *, native: bool) -> Stacks:
    """`nodes` are those that answer, since srun waits for a dead one. This program must be at the same path on each."""
    place = (
        (f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}") if nodes else ()
    )
    step = (
        f"--jobid={job}",
        "--overlap",
        "--ntasks-per-node=1",
        "--cpu-bind=none",
        "--label",
        "--input=none",
        "--chdir=/",
    )
    said, trouble = _run("srun", *step, *place, *python.EXPORTER, *_stacks("--job", job, native=native))
    by_task: defaultdict[str, list[str]] = defaultdict(list)
    for task, line in re.findall(r"(?m)^ *(\d+): ?(.*)$", said):
        by_task[task].append(line)
    parts = [_decoded("\n".join(lines), f"task {task} of srun", trouble) for task, lines in by_task.items()]
    if len(parts) < max(len(nodes), 1):
        parts.append(_lacking(f"{max(len(nodes), 1) - len(parts):,} of its nodes", trouble))
    return groups.merged(parts)


def by_kubectl(namespace: str, pods: Sequence[str], *, native: bool) -> Stacks:
    """The pod's own image must have this program."""

    def of_pod(pod: str) -> Stacks:
        said, trouble = _run(
            "kubectl",
            "exec",
            f"--namespace={namespace}",
            f"pod/{pod}",
            "--",
            PROGRAM,
            *_stacks(native=native),
        )
        return _decoded(said, f"pod {pod}", trouble)

    with ThreadPoolExecutor(PODS_AT_ONCE) as pool:
        return groups.merged(
            pool.map(of_pod, pods) if pods else [_lacking("any pod", "no node that answers has one")]
        )


def _stacks(*flags: str, native: bool) -> list[str]:
    return ["stacks", "--format=json", *flags, *["--native"] * native]


def _run(*command: str) -> tuple[str, str]:
    """Its output, and the first line of what it complained of. Inside a job, Slurm's variables would shape the step."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name == "SLURM_CONF" or not name.startswith(("SLURM_", "SRUN_"))
    }
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS, env=variables
        )
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(errors="replace"), f"{command[0]} did not end within {SECONDS} s"
    except OSError as error:
        return "", f"{command[0]}: {error.strerror}"
    return done.stdout.decode(errors="replace"), "".join(
        done.stderr.decode(errors="replace").strip().splitlines()[:1]
    )


def _decoded(text: str, source: str, trouble: str) -> Stacks:
    try:
        return msgspec.json.decode(text, type=Stacks)
    except (msgspec.DecodeError, RecursionError):
        return _lacking(source, trouble)


def _lacking(source: str, trouble: str) -> Stacks:
    return Stacks(
        groups=[],
        notes=[f"There are no stacks from {source}: {trouble or 'the answer is not that of stacks':.300}"],
    )
