"""The one way in which the toolkit times work."""

import time
from collections.abc import Callable, Sequence

import torch

from toolkit import ranks
from toolkit._seam.tensors import stall_gpu
from toolkit.records.timing import Timing

Work = Callable[[], object]

_LONGEST_STALL_US = 200_000
_STEP_TIMING_US = 2e6
_GROUP_US = 5e4  # steps run back to back for about this long, as the first has to wait for the host


class GpuClock:
    """Times calls on the current GPU with CUDA events, leaving out the host's time to launch them."""

    def __init__(self, cold_l2: bool = True) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        self._evictor = torch.empty(max(2 * l2_bytes, 128 << 20) if cold_l2 else 0, dtype=torch.int8, device="cuda")

    def time(
        self, calls: Sequence[Work], rounds: int, host_us: float = 30.0, before: Work | None = None
    ) -> list[Timing]:
        """Time warm calls in turns, so that drift in clocks or heat falls on all alike.

        `host_us` is how long the slowest takes to launch; `before` runs untimed ahead of each call.
        """
        events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in calls]
        for index in _turns(len(calls), rounds):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            if before:
                before()
            stall_gpu(min(100 + 2 * host_us, _LONGEST_STALL_US))
            self._evictor.zero_()
            start.record()
            calls[index]()
            end.record()
            events[index].append((start, end))
        torch.cuda.synchronize()
        return [Timing.of([1e3 * start.elapsed_time(end) for start, end in pairs]) for pairs in events]

    def copy_bytes_per_us(self, size: int = 1 << 30) -> float | None:
        """Bytes read plus bytes written by a large copy. None where the GPU has no room to measure it."""
        if torch.cuda.mem_get_info()[0] < 8 * size:
            return None
        try:
            own = torch.Generator("cuda")  # the user's generator stays as it is
            source, target = torch.randint(256, (2, size), dtype=torch.uint8, device="cuda", generator=own)
        except torch.OutOfMemoryError:
            return None
        target.copy_(source)
        return 2 * size / self.time([lambda: target.copy_(source)], 7)[0].median_us


def wall_time(calls: Sequence[Work], rounds: int) -> list[Timing]:
    """Time warm calls on the CPU, in turns."""
    samples: list[list[float]] = [[] for _ in calls]
    for index in _turns(len(calls), rounds):
        start = time.perf_counter()
        calls[index]()
        samples[index].append(1e6 * (time.perf_counter() - start))
    return [Timing.of(times) for times in samples]


def step_time(steps: Sequence[Work], device: torch.device, before: Work = lambda: None) -> list[Timing]:
    """The wall time of steps that follow one another, as in training, in turns. `before` runs ahead of each group."""

    def run(step: Work, count: int) -> float:
        before()
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device).synchronize(device)
        return 1e6 * (time.perf_counter() - start) / count

    for step in steps:
        run(step, 3)  # CUDA graphs warm up, record and replay
    rough_us = ranks.largest(max(run(step, 1) for step in steps))
    count = max(3, min(100, int(_GROUP_US / rough_us))) if rough_us < _STEP_TIMING_US / 10 else 1
    samples: list[list[float]] = [[] for _ in steps]
    for index in _turns(len(steps), rounds_within(_STEP_TIMING_US, len(steps) * count * rough_us, 15)):
        samples[index].append(run(steps[index], count))
    return [Timing.of(times) for times in samples]


def probe_us(call: Work, on_gpu: bool = True, before: Work = lambda: None) -> tuple[float, float]:
    """How long a warm call takes to return, and to finish: the least of three tries."""
    tries = []
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(3):
        before()
        wait()
        start = time.perf_counter()
        call()
        returned = time.perf_counter()
        wait()
        tries.append((1e6 * (returned - start), 1e6 * (time.perf_counter() - start)))
    return min(tries)


def rounds_within(duration_us: float, round_us: float, most: int) -> int:
    """As many rounds as fit in the duration, but at least five."""
    return max(5, min(most, int(duration_us / ranks.largest(max(round_us, 1.0)))))


def _turns(calls: int, rounds: int) -> list[int]:
    return [(turn + place) % calls for turn in range(rounds) for place in range(calls)]
