"""Where one step's time and memory go."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from toolkit.records.base import Record
from toolkit.records.compilation import CompilationRecord
from toolkit.records.kernel import Finding, Place
from toolkit.records.machine import Platform
from toolkit.records.roofline import Rates
from toolkit.records.work import Work

Phase = Literal["forward", "backward", "optimizer"]
Role = Literal["weight", "gradient", "optimizer state", "activation", "input", "temporary", "workspace"]
WaitCause = Literal["launches", "sync", "graph break"]
OUTSIDE = -1  # stands for the call that wrote a tensor from before the step


@dataclass(frozen=True)
class Site:
    """Where in a model something is from. In `layer`, repeated layers have one name: "layers.*.mlp"."""

    module: str = ""
    layer: str = ""
    place: Place | None = None
    phase: Phase = "forward"


@dataclass(frozen=True)
class GpuSpan:
    """One kernel, copy or fill on the GPU, from the start of the step."""

    name: str
    start_us: float
    time_us: float

    @property
    def end_us(self) -> float:
        return self.start_us + self.time_us


@dataclass(frozen=True)
class StepCall:
    """A launch of a Triton kernel or a call of an ATen op, with the `spans` that it runs on the GPU.

    `graph` is "" for eager code, and `kernel` is a place among the compilation's kernels. For each input, `sources`
    has the earlier calls that wrote it. With `syncs`, the host waits for the GPU before the next call. Of a call that
    is not `traced`, such as the copy of a CUDA graph's input, only the span is known.
    """

    name: str
    work: Work
    site: Site = Site()
    graph: str = ""
    kernel: int | None = None
    ops: tuple[str, ...] = ()
    sources: tuple[tuple[int, ...], ...] = ()
    syncs: bool = False
    spans: tuple[GpuSpan, ...] = ()
    traced: bool = True

    @property
    def time_us(self) -> float:
        return sum(span.time_us for span in self.spans)


@dataclass(frozen=True)
class Wait:
    """Time in which the GPU has nothing to do, since the host has not launched it yet."""

    cause: WaitCause
    site: Site
    start_us: float
    time_us: float


@dataclass(frozen=True)
class Allocation:
    """A tensor that is alive from the call `start` up to, but not including, the call `end`."""

    bytes: int
    start: int
    end: int
    role: Role
    site: Site = Site()
    dtype: str = ""
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Recompilation:
    """In which step a frame was compiled again, and how long that took."""

    function: str
    place: Place | None
    guard: str
    step: int
    seconds: float


@dataclass(frozen=True, repr=False)
class ProfileRecord(Record, kind="profile", version=1):
    """`calls` are in the order of the host. `other_bytes` is GPU memory in tensors that the step does not use.

    `guesses` lists what an estimate had to assume.
    """

    basis: Literal["measured", "recorded", "estimated"]
    date: str
    rates: Rates
    step_us: float
    calls: tuple[StepCall, ...]
    waits: tuple[Wait, ...]
    allocations: tuple[Allocation, ...]
    compilation: CompilationRecord
    cuda_graphs: bool = False
    other_bytes: int = 0
    guesses: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        kernels = range(len(self.compilation.kernels))
        if any(call.kernel is not None and call.kernel not in kernels for call in self.calls):
            raise ValueError("a call refers to a kernel that is not there")
        if not all(0 <= each.start <= each.end <= len(self.calls) for each in self.allocations):
            raise ValueError("an allocation refers to a call that is not there")
        if self.compilation.target is None:
            raise ValueError("a profile is of a GPU")
        if not any(call.spans for call in self.calls):
            raise ValueError("a profile needs a call that ran on the GPU")
        if not min(self.step_us, self.rates.bytes_per_us, self.rates.flops_per_us.get("bf16", 0)) > 0:
            raise ValueError("a profile needs a step time and rates")

    @property
    def platform(self) -> Platform:
        return self.compilation.platform

    @property
    def capacity_bytes(self) -> int:
        assert self.compilation.target is not None
        return self.compilation.target.memory_bytes

    @property
    def gpu_us(self) -> float:
        """The time in which the GPU is busy. Kernels that overlap on several streams count once."""
        return max(span.end_us for call in self.calls for span in call.spans) - sum(w.time_us for w in self.waits)

    def lost_us(self, call: StepCall) -> float:
        """Data in L2 can move faster than a copy, so a call may beat its floor. It then loses nothing."""
        return max(0.0, call.time_us - self.rates.floor_us(call.work))

    @property
    def peak_bytes(self) -> int:
        return max(memory_curve(self.allocations, len(self.calls)))

    @property
    def peak_call(self) -> int:
        curve = memory_curve(self.allocations, len(self.calls))
        return curve.index(max(curve))

    def at_peak(self) -> list[Allocation]:
        """What is alive during the call that needs most memory, largest first."""
        peak = self.peak_call
        return sorted((each for each in self.allocations if each.start <= peak < each.end), key=lambda a: -a.bytes)


def memory_curve(allocations: Iterable[Allocation], calls: int) -> list[int]:
    """The bytes that are alive during each call."""
    changes = [0] * (calls + 1)
    for each in allocations:
        changes[each.start] += each.bytes
        changes[each.end] -= each.bytes
    return list(accumulate(changes[:-1]))
