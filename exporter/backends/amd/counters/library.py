"""rocprofiler-sdk's device counting service. The declarations hold for ROCm 6.4 and 7.

The library must be called from one thread at a time. It keeps its hold on the GPUs until the process ends.
"""

from __future__ import annotations

import ctypes as c
import errno
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from exporter.model.device import DeviceError, State

# ROCm 7's, then 6.4's.
NAMES = ("librocprofiler-sdk.so.1", "librocprofiler-sdk.so.0")
RUNTIME = "libhsa-runtime64.so.1"
OUT_OF_RESOURCES, EXCEEDS_HW_LIMIT = 29, 38
AGENT_VERSION, COUNTER_VERSION, GPU_TYPE = 1, 1, 2
# rocprofiler_counter_record_t: its id and value, and three fields that are not used.
RECORD = struct.Struct("=Qd24x")
# The library only warns when it cannot have a GPU to itself, and then counts wrongly (counters/ioctl.cpp).
NOT_LOCKED = re.compile(rb"[^\n]*PMC Counters may be inaccurate")
# The partitions of a GPU share one lock. The driver answers EALREADY to its holder, and EBUSY to anyone else
# (`profile_lock_device` in kfd_chardev.c).
ALREADY_OURS = os.strerror(errno.EALREADY).encode()
# Each of the library's ids is a struct of one such number, and is passed as that number is.
Handle = c.c_uint64


class AgentInfo(c.Structure):
    """The start of rocprofiler_agent_v0_t."""

    _fields_ = (
        ("size", c.c_uint64),
        ("id", Handle),
        ("type", c.c_uint32),
        ("cpu_cores_count", c.c_uint32),
        ("simd_count", c.c_uint32),
        ("_caches_and_waves", c.c_uint32 * 11),
        ("cu_count", c.c_uint32),
        ("_arrays", c.c_uint32 * 6),
        ("gfx_target_version", c.c_uint32),
        ("_vendor_and_device", c.c_uint32),
        ("location_id", c.c_uint32),
        ("domain", c.c_uint32),
    )


class CounterInfo(c.Structure):
    """rocprofiler_counter_info_v0_t."""

    _fields_ = (
        ("id", Handle),
        ("name", c.c_char_p),
        ("description", c.c_char_p),
        ("block", c.c_char_p),
        ("expression", c.c_char_p),
        ("is_constant", c.c_uint8, 1),
        ("is_derived", c.c_uint8, 1),
    )


_Initialize = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)
_Configure = c.CFUNCTYPE(c.c_void_p, c.c_uint32, c.c_char_p, c.c_uint32, c.c_void_p)
_TakeAgents = c.CFUNCTYPE(c.c_int, c.c_int, c.POINTER(c.POINTER(AgentInfo)), c.c_size_t, c.c_void_p)
_TakeCounters = c.CFUNCTYPE(c.c_int, Handle, c.POINTER(Handle), c.c_size_t, c.c_void_p)
_ChooseSet = c.CFUNCTYPE(None, Handle, Handle, c.CFUNCTYPE(c.c_int, Handle, Handle), c.c_void_p)


class Tool(c.Structure):
    """rocprofiler_tool_configure_result_t."""

    _fields_ = (
        ("size", c.c_size_t),
        ("initialize", _Initialize),
        ("finalize", c.c_void_p),
        ("tool_data", c.c_void_p),
    )


class Agent(NamedTuple):
    """A GPU, or one partition of it."""

    id: int
    target: int
    domain: int
    location: int
    compute_units: int
    simds: int


class Counter(NamedTuple):
    """One that the hardware counts has a `block`. One that is derived from others has an `expression`."""

    id: int
    block: str = ""
    expression: str = ""


class Library(Protocol):
    agents: list[Agent]

    def counters(self, agent: Agent) -> dict[str, Counter]: ...

    def make_set(self, agent: Agent, counters: Sequence[int]) -> int | None:
        """`None` if the counters do not fit into their blocks' slots together."""

    def drop_set(self, counter_set: int) -> None: ...

    def start(self, agent: Agent, counter_set: int) -> None: ...

    def finish(self, agent: Agent) -> dict[int, list[float]]:
        """Stops counting. Gives what each instance of each counter has counted since the start."""


class Rocprofiler:
    def __init__(self, folder: str) -> None:
        self.agents: list[Agent] = []
        self._contexts: dict[int, int] = {}
        self._chosen: dict[int, int] = {}
        self._counter_of: dict[int, int] = {}
        self._records = c.create_string_buffer(RECORD.size * 1024)
        self._error: DeviceError | None = None
        # Without this, ROCm from 7.2.1 takes and drops the lock at every turn, where a refusal would go unseen.
        os.environ["ROCPROFILER_DEVICE_LOCK_AT_START"] = "1"
        name = next((name for name in NAMES if os.path.exists(f"{folder}/{name}")), NAMES[0])
        self._library, runtime = _load(f"{folder}/{name}"), _load(f"{folder}/{RUNTIME}")
        self._library.rocprofiler_get_status_string.restype = c.c_char_p
        renamed = hasattr(self._library, "rocprofiler_create_counter_config")
        self._set_name = "counter_config" if renamed else "profile_config"
        # The library keeps these pointers, so they must live as long as it does.
        self._tool = Tool(c.sizeof(Tool), _Initialize(self._initialize))
        self._configure = _Configure(lambda *_: c.addressof(self._tool))
        self._choose = _ChooseSet(lambda context, agent, choose, _: choose(context, self._chosen[agent]))
        with _error_output() as printed:
            self._call("force_configure", self._configure)
            status = runtime.hsa_init()
            warned = any(ALREADY_OURS not in line for line in NOT_LOCKED.findall(printed()))
        if status:
            fix = "Let the exporter open /dev/kfd and /dev/dri/renderD* for reading and writing."
            raise DeviceError(State.ERROR, f"ROCm's runtime did not start: status {status:#x}", fix)
        if self._error:
            raise self._error
        if warned:
            raise DeviceError(
                State.ERROR,
                "the driver did not give this process the counters: another profiler has them, or CAP_PERFMON is missing",
                "Counting starts again when the other profiler ends.",
            )

    def counters(self, agent: Agent) -> dict[str, Counter]:
        ids: list[int] = []
        take = _TakeCounters(lambda _, given, count, __: ids.extend(given[:count]) or 0)  # type: ignore[func-returns-value]
        self._call("iterate_agent_supported_counters", Handle(agent.id), take, None)
        found = {}
        for number in ids:
            info = CounterInfo()
            self._call("query_counter_info", Handle(number), COUNTER_VERSION, c.byref(info))
            name, block, expression = (
                (text or b"").decode(errors="replace") for text in (info.name, info.block, info.expression)
            )
            found[name] = Counter(number) if info.is_constant else Counter(number, block, expression)
        return found

    def make_set(self, agent: Agent, counters: Sequence[int]) -> int | None:
        made, count = Handle(), len(counters)
        arguments = Handle(agent.id), (Handle * count)(*counters), c.c_size_t(count), c.byref(made)
        return (
            None
            if self._call(f"create_{self._set_name}", *arguments, allowed=EXCEEDS_HW_LIMIT)
            else made.value
        )

    def drop_set(self, counter_set: int) -> None:
        self._call(f"destroy_{self._set_name}", Handle(counter_set))

    def start(self, agent: Agent, counter_set: int) -> None:
        self._chosen[agent.id] = counter_set
        self._call("start_context", Handle(self._contexts[agent.id]))

    def finish(self, agent: Agent) -> dict[int, list[float]]:
        context, count = Handle(self._contexts[agent.id]), c.c_size_t(len(self._records) // RECORD.size)
        try:
            arguments = context, Handle(), 0, self._records, c.byref(count)
            too_many = self._call("sample_device_counting_service", *arguments, allowed=OUT_OF_RESOURCES)
        finally:
            self._call("stop_context", context)
        if too_many:
            # The count is now what is needed. This sample is lost, and the next will fit.
            self._records = c.create_string_buffer(RECORD.size * count.value)
            return {}
        values: dict[int, list[float]] = {}
        for instance, value in RECORD.iter_unpack(memoryview(self._records)[: RECORD.size * count.value]):
            if instance not in self._counter_of:
                counter = Handle()
                self._call("query_record_counter_id", Handle(instance), c.byref(counter))
                self._counter_of[instance] = counter.value
            values.setdefault(self._counter_of[instance], []).append(value)
        return values

    def _initialize(self, *_: object) -> int:
        """Only during this call does the library let services be set up. An exception would not pass through it."""
        try:
            self._call(
                "query_available_agents",
                AGENT_VERSION,
                _TakeAgents(self._take_agents),
                c.c_size_t(c.sizeof(AgentInfo)),
                None,
            )
            for agent in self.agents:
                context = Handle()
                self._call("create_context", c.byref(context))
                self._call(
                    "configure_device_counting_service",
                    context,
                    Handle(),
                    Handle(agent.id),
                    self._choose,
                    None,
                )
                self._contexts[agent.id] = context.value
        except DeviceError as error:
            self._error = error
        return 0

    def _take_agents(self, _: int, given: Any, count: int, __: object) -> int:
        for info in (pointer.contents for pointer in given[:count]):
            if info.type == GPU_TYPE:
                place = info.domain, info.location_id
                self.agents.append(
                    Agent(info.id, info.gfx_target_version, *place, info.cu_count, info.simd_count)
                )
        return 0

    def _call(self, name: str, *arguments: object, allowed: int = 0) -> int:
        function = getattr(self._library, f"rocprofiler_{name}", None)
        if function is None:
            raise DeviceError(State.ERROR, f"rocprofiler-sdk has no {name}", "Install ROCm 6.4 or later.")
        status: int = function(*arguments)
        if status not in (0, allowed):
            meaning = self._library.rocprofiler_get_status_string(status) or b"status %d" % status
            raise DeviceError(State.ERROR, f"rocprofiler-sdk: {name}: {meaning.decode(errors='replace')}")
        return status


def _load(path: str) -> c.CDLL:
    try:
        return c.CDLL(path, c.RTLD_GLOBAL)
    except OSError as error:
        fix = "Install rocprofiler-sdk of ROCm 6.4 or later, and set backends.amd.rocm_path if it is not /opt/rocm."
        raise DeviceError(State.ERROR, str(error), fix) from None


@contextmanager
def _error_output() -> Iterator[Callable[[], bytes]]:
    """Gives a way to read what C code prints meanwhile. Afterwards that is printed as usual."""
    copy, usual = os.memfd_create("stderr"), os.dup(2)
    os.dup2(copy, 2)
    try:
        yield lambda: os.pread(copy, 1 << 20, 0)
    finally:
        os.dup2(usual, 2)
        os.write(2, os.pread(copy, 1 << 20, 0))
        os.close(copy)
        os.close(usual)
