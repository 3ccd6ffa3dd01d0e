"""All that the tuner asks of a real GPU: to load a kernel, to run it, and to time things."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from toolkit import clock, machine
from toolkit.autotune.jobs import Launchable
from toolkit.errors import ToolkitError
from toolkit.records.timing import Timing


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

    def time_functions(self, calls: Sequence[Callable[[], Any]], before: clock.Work) -> list[Timing]:
        """Whole functions, for about half a second."""
        host_us, total_us = zip(*(clock.probe_us(call, before=before) for call in calls), strict=True)
        return self._clock.time(calls, clock.rounds_within(5e5, sum(total_us), 41), max(host_us), before)

    def copy_bytes_per_us(self) -> float | None:
        return self._clock.copy_bytes_per_us()
