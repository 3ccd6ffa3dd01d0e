"""All that the tuner asks of a real GPU: to load a kernel, to run it, and to time things."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial

import torch

from toolkit import clock, machine
from toolkit._seam.tensors import stall_gpu
from toolkit.autotune.jobs import Launchable
from toolkit.errors import ToolkitError
from toolkit.records.timing import Timing

_LAUNCH_US = 300  # more than a busy host takes for a launch and two events


class LaunchTimedOut(Exception):
    """A launch has not ended in time. Only the end of the process stops it."""


class Gpu:
    """One GPU, which has to be the current one while it is used."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor]) -> "Gpu":
        """The one GPU that the tensors are on."""
        advice = 'With target="h100" it compiles the space for that GPU and reports resources, with no times.'
        machine.require("Timing with tk.tune", "torch", "triton", "compiler", "gpu", otherwise=advice)
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        if len(devices) > 1:
            raise ToolkitError("These tensors are on several GPUs, and a tuning is of one. Tune each part on its GPU.")
        if tensors and not devices:
            raise ToolkitError(
                f"tk.tune times GPU kernels, and these tensors are not on a GPU. Move them there. {advice}"
            )
        return cls(devices.pop() if devices else torch.device("cuda", torch.cuda.current_device()))

    @cached_property
    def _clock(self) -> clock.GpuClock:
        return clock.GpuClock()

    def load(self, candidate: Launchable) -> Callable[..., object]:
        """`launch(*args)`."""
        launcher = candidate.program.launcher(candidate.config, self.device.index)
        return partial(launcher, stream=torch.cuda.current_stream().cuda_stream)

    def run(self, launch: Callable[[], object], timeout_s: float) -> float:
        """Launch once and wait for it, but not for ever. Returns a rough time in µs."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        launch()
        end.record()
        deadline = time.monotonic() + timeout_s
        while not end.query():
            if time.monotonic() > deadline:
                raise LaunchTimedOut(f"still running after {timeout_s:g} s (timeout_s)")
            time.sleep(2e-5)
        return 1e3 * start.elapsed_time(end)

    def time_launches(self, launches: Sequence[clock.Work], rounds: int, before: clock.Work) -> list[Timing]:
        return self._clock.time(launches, rounds, before=before)

    def time_functions(self, calls: Sequence[clock.Work], before: clock.Work, duration_us: float = 5e5) -> list[Timing]:
        """Whole functions, without the host's time."""
        host_us, total_us = zip(*(clock.probe_us(call, before=before) for call in calls), strict=True)
        return self._clock.time(calls, clock.rounds_within(duration_us, sum(total_us), 41), max(host_us), before)

    def time_steps(self, calls: Sequence[clock.Work], before: clock.Work) -> list[Timing]:
        """Whole functions, by the wall clock."""
        return clock.step_time(calls, self.device, before)

    def stopwatch(self, launch: clock.Work) -> Callable[[], float]:
        """Launch. What it returns waits for the launch, and gives its time in µs."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stall_gpu(_LAUNCH_US)  # or a short kernel's time would be the host's
        start.record()
        launch()
        end.record()

        def read() -> float:
            end.synchronize()
            return 1e3 * start.elapsed_time(end)

        return read

    def host_us(self, call: clock.Work, before: clock.Work) -> float:
        """How long the host takes to launch a function's work."""
        return clock.probe_us(call, self.device.type == "cuda", before)[0]

    def same_numbers(self) -> AbstractContextManager[None]:
        """After this block, the generators are as they were."""
        return torch.random.fork_rng([self.device] * (self.device.type == "cuda"), device_type="cuda")

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def peak_bytes(self, call: clock.Work) -> int:
        """The most that the call has allocated at any time. It resets torch's record of the peak."""
        before = self.allocated_bytes()
        torch.cuda.reset_peak_memory_stats(self.device)
        call()
        return torch.cuda.max_memory_allocated(self.device) - before

    def copy_bytes_per_us(self) -> float | None:
        return self._clock.copy_bytes_per_us() or self._clock.copy_bytes_per_us(1 << 28)
