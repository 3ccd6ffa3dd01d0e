"""`tk.bench`: callables side by side."""

import datetime
import math
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from toolkit import clock, memory
from toolkit._seam.tensors import tensors_in
from toolkit.errors import ToolkitError
from toolkit.machine import current_platform
from toolkit.numerics.distances import relative_difference
from toolkit.records import display
from toolkit.records.base import Result
from toolkit.records.timing import Comparison, Contender
from toolkit.views import timing as views


class Bench(Result[Comparison]):
    """What `tk.bench` returns. `result["name"].median_us` is one callable's time."""

    def __getitem__(self, name: str) -> Contender:
        return {contender.name: contender for contender in self.record.contenders}[name]

    def table(self) -> "display.DataFrame":
        """A row a callable."""
        return display.frame(views.rows(self.record)).set_index("name")

    def plot(self) -> Any:
        """Bars with their spread, against the bandwidth floor."""
        return views.plot(self.record)


def distinct_bytes(tensors: Sequence[torch.Tensor]) -> int:
    """The bytes of the tensors, counting a repeated or broadcast element once."""
    sizes = {
        (t.data_ptr(), t.shape, t.stride()): t.itemsize * math.prod(memory.distinct_shape(t.shape, t.stride()))
        for t in tensors
        if t.layout == torch.strided
    }
    return sum(sizes.values())


def bench(
    callables: Mapping[str, Callable[..., Any]],
    *args: Any,
    cold_l2: bool = True,
    rounds: int | None = None,
    bytes_moved: int | None = None,
) -> Bench:
    """Time callables in turns on the same arguments, and compare their outputs with the first one's.

    On a GPU the time is the GPU's, with L2 flushed unless `cold_l2=False`. On the CPU it is the wall clock's.
    `bytes_moved` replaces the count of each argument and output once, as for a gather.

    >>> tk.bench({"eager": f, "compiled": torch.compile(f)}, x)
    """
    if not isinstance(callables, Mapping) or not callables or not all(map(callable, callables.values())):
        raise ToolkitError('tk.bench compares named callables. Pass a dict such as {"eager": f, "mine": g} first.')
    if rounds is not None and not (isinstance(rounds, int) and 1 <= rounds <= 100_000):
        raise ToolkitError(f"rounds={rounds!r} is not a count of timings. Pass a whole number from 1 to 100,000.")
    calls = [partial(fn, *args) for fn in callables.values()]
    inputs, outputs = tensors_in(args), tensors_in(calls[0]())
    device = _device(inputs + outputs)
    if bytes_moved is None:
        bytes_moved = distinct_bytes(inputs) + distinct_bytes(outputs)
    expected = [output.detach().clone() for output in outputs]  # the next call may write the same buffer
    differences = [None] + [relative_difference(tensors_in(c()), expected) if expected else None for c in calls[1:]]
    del outputs, expected
    on_gpu = device.type == "cuda"
    with torch.cuda.device(device if on_gpu else -1):
        host_us, total_us = zip(*(clock.probe_us(call, on_gpu) for call in calls), strict=True)
        rounds = rounds or clock.rounds_within(1e6, sum(total_us), 51)
        if on_gpu:
            timer = clock.GpuClock(cold_l2)
            timings, rate = timer.time(calls, rounds, max(host_us)), timer.copy_bytes_per_us()
            processor = torch.cuda.get_device_name()
        else:
            timings, rate = clock.wall_time(calls, rounds), None
            processor = f"{platform.machine()} CPU, {os.cpu_count()} cores"
    contenders = tuple(map(Contender, map(str, callables), timings, host_us, differences))
    today, method = datetime.date.today().isoformat(), "cuda events" if on_gpu else "wall clock"
    return Bench(
        Comparison(current_platform(processor), today, method, on_gpu and cold_l2, contenders, bytes_moved, rate)  # type: ignore[arg-type]
    )


def _device(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise ToolkitError(f"tk.bench times work on one GPU or on the CPU, and these tensors are on {names}.")
    if not tensors and torch.cuda.is_initialized():  # closures: the wall clock would miss queued work
        return torch.device("cuda", torch.cuda.current_device())
    return devices.pop() if devices else torch.device("cpu")
