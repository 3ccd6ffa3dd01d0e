"""A step on a real GPU.

Tracing slows a step and rules CUDA graphs out, so a step runs three ways: alone, for its time; under `torch.profiler`,
for the time of each kernel; and traced as well, for the call that each kernel and allocation belongs to.
"""

import gc
import json
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, record_function

from toolkit import clock, machine
from toolkit._seam import writes
from toolkit._seam.tensors import dense_tensors
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.profiler import traces
from toolkit.profiler.stepping import TrainingStep, steady_trace
from toolkit.profiler.tracing import StepTrace, Tracer
from toolkit.records.profile import Allocation, GpuSpan, Site, StepCall, memory_curve
from toolkit.records.roofline import Rates, rates_of
from toolkit.records.work import Work

_PROFILED_STEPS = 4
_DEVICE_TYPES = {"cpu": 0, "cuda": 1}  # c10::DeviceType
_measured: dict[torch.device, Rates] = {}


@dataclass(frozen=True)
class Measurement:
    """`timed` has a scope for each untraced step, and `traced` one for each call of `trace`."""

    step_us: float
    timed: dict[int, traces.ScopeEvents]
    traced: dict[int, traces.ScopeEvents]
    trace: StepTrace
    other_bytes: int


def measure(step: TrainingStep, tracer: Tracer, device: torch.device) -> Measurement:
    """Afterwards tensors, optimizers and generators are as they were."""
    with writes.tensors_restored(device) as undo:
        steady_trace(step, tracer)
        compilations = tracer.compilations
        with undo.paused() as lost, tracer.untraced():
            # First, since the profiler leaves launches slower.
            with torch.autograd.set_multithreading_enabled(True):  # as in a plain step, whose host may be the limit
                step_us = clock.step_time([step], device)[0].median_us
            with _recording(device, memory=False) as timed:
                for number in range(_PROFILED_STEPS):
                    with _scope(number):
                        step()
        if lost:
            warnings.warn(
                f"Later steps wrote to {len(lost)} tensors that the first did not, and those keep their new values. "
                "Profile a step that does the same on each call.",
                ToolkitWarning,
                stacklevel=2,
            )
        tracer.trace(step)  # so that no gradient is left in a CUDA graph's memory
        held = [tensor.untyped_storage() for tensor in dense_tensors(gc.get_objects()) if tensor.device == device]
        # A CUDA graph has tensors that point into memory which they do not own. Those cannot be resized.
        before = {id(storage): storage.nbytes() for storage in held if storage.resizable()}
        del held
        tracer.scope = _scope
        with _recording(device, memory=True) as traced:
            trace = tracer.trace(step)
    if tracer.compilations > compilations:
        raise ToolkitError(
            "This step was compiled again while it was timed, so it has no steady time. "
            "Run it with TORCH_LOGS=recompiles to see what changes between its calls."
        )
    other_bytes = sum(size for key, size in before.items() if key not in trace.lifetimes.from_before)
    return Measurement(step_us, timed, traced, trace, other_bytes)


def _scope(number: int) -> record_function:
    return record_function(f"{traces.SCOPE}{number}")


@contextmanager
def _recording(device: torch.device, memory: bool) -> Iterator[dict[int, traces.ScopeEvents]]:
    """The dict is filled as the block ends."""
    found: dict[int, traces.ScopeEvents] = {}
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Warning: )?Profiler clears events")
        with torch.profiler.profile(activities=activities, profile_memory=memory) as profiler:
            yield found
            with _scope(-1):
                torch.get_device_module(device).synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_bytes())["traceEvents"]
    index = -1 if device.index is None else device.index
    found |= {n: scope for n, scope in traces.by_scope(events, (_DEVICE_TYPES[device.type], index)).items() if n >= 0}


def timed_calls(calls: Sequence[StepCall], measured: Measurement) -> list[StepCall]:
    """The calls with their spans. A kernel that no traced call launched is a call of its own, at the end."""
    steps = [scope.spans + scope.unlinked for _, scope in sorted(measured.timed.items())]
    if not all(steps):
        raise ToolkitError(
            "torch.profiler saw no kernel of this step. Either the step launches none, or another profiler holds "
            "CUPTI, or the driver does not allow it. With target= the profile is estimated."
        )
    spans = traces.typical_step(steps, measured.step_us)
    own: list[list[GpuSpan]] = [[] for _ in calls]
    unknown = []
    for span, at in zip(spans, traces.owners(measured.traced, spans), strict=True):
        if at is None or at >= len(calls):
            unknown.append(
                StepCall(span.name, Work("other"), Site(phase=calls[-1].site.phase), spans=(span,), traced=False)
            )
        else:
            own[at].append(span)
    syncs = {at for at, scope in measured.traced.items() if scope.syncs}
    return [replace(call, spans=tuple(own[at]), syncs=at in syncs) for at, call in enumerate(calls)] + unknown


def workspaces(calls: Sequence[StepCall], tensors: Sequence[Allocation], measured: Measurement) -> Iterator[Allocation]:
    """What the allocator had handed out beyond the tensors: all through the step, and during single calls."""
    curve = memory_curve(tensors, len(calls))
    totals = {at: scope.most_bytes for at, scope in measured.traced.items() if scope.most_bytes and at < len(calls)}
    beyond = {at: max(0, total - measured.other_bytes - curve[at]) for at, total in totals.items()}
    if always := min(beyond.values(), default=0):
        yield Allocation(always, 0, len(calls), "workspace")
    for at, size in beyond.items():
        if size > always:
            yield Allocation(size - always, at, at + 1, "workspace", calls[at].site)


def measured_rates(device: torch.device) -> tuple[Rates, tuple[str, ...]]:
    """This GPU's rates, and in words those that are from its clocks, since there was no room to measure them."""
    if device in _measured:
        return _measured[device], ()
    rates = rates_of(machine.target_of(device))
    try:
        gpu_clock = clock.GpuClock()
        copy_rate = gpu_clock.copy_bytes_per_us()
        with torch.random.fork_rng([device]):
            left, right, out = torch.randn(3, size := 8192, size, dtype=torch.float16, device=device)
        torch.mm(left, right, out=out)
        time_us = gpu_clock.time([lambda: torch.mm(left, right, out=out)], 7)[0].median_us
    except torch.OutOfMemoryError:
        return rates, ("the GPU was too full to measure its copy and matmul rates, so they are from its clocks",)
    rates = Rates(copy_rate or rates.bytes_per_us, rates.flops_per_us | {"bf16": 2 * size**3 / time_us})
    if copy_rate is None:
        return rates, ("the GPU was too full to measure its copy rate, so that is from its clocks",)
    return _measured.setdefault(device, rates), ()
