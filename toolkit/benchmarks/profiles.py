"""`tk.profile` on the zoo, on a GPU, beside what a plain `torch.compile` of each model measures."""

import fcntl
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import toolkit as tk
from toolkit.benchmarks.zoo import ZOO
from toolkit.patching import Patches
from toolkit.paths import cache_dir
from toolkit.profiler import measuring
from toolkit.records.benchmark import Figures

NEEDS_GPU = True
SIDE_BY_SIDE = True


def _unprofiled(step: Callable[[], None]) -> Figures:
    """With none of the toolkit's code."""
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / 3)
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(3):
            step()
        torch.cuda.synchronize()
    return {
        "plain_step_ms": statistics.median(times),
        "plain_gpu_ms": sum(event.device_time_total for event in profiler.key_averages()) / 3e3,
        "plain_peak_gb": torch.cuda.max_memory_allocated() / 1e9,
    }


def _profile(name: str) -> Figures:
    """Processes compile side by side under a shared lock, and each then times under an exclusive one."""
    with open(cache_dir("benchmarks") / "gpu.lock", "w") as lock, Patches() as patches:
        fcntl.flock(lock, fcntl.LOCK_SH)
        model, args, backward = ZOO[name]()
        compiled, compiled_at = torch.compile(model), []

        def step() -> None:
            output = compiled(*args)
            if backward:
                output.backward()
                model.zero_grad()

        @patches.around(measuring, "steady_trace")
        def take_turn(original: Any, *step_and_tracer: Any) -> None:
            original(*step_and_tracer)
            torch.cuda.empty_cache()
            fcntl.flock(lock, fcntl.LOCK_EX)
            compiled_at.append(time.perf_counter())

        step()
        p = tk.profile(model, *args, backward=backward)
        profile_s = time.perf_counter() - compiled_at[0]
        plain = _unprofiled(step)
    rows = p.table().query("kind != 'wait'")
    placed_us = sum(call.time_us for call in p.calls if call.site.module and call.site.place)
    return {
        "step_ms": p.step_ms,
        "rows_ms": rows.time_ms.sum(),
        "peak_gb": p.peak_gb,
        **plain,
        "with_module_and_line_percent": placed_us / 10 / rows.time_ms.sum(),
        "profile_s": profile_s,
        "findings": ", ".join(finding.code for finding in p.findings[:5]),
    }


CASES = {name: partial(_profile, name) for name in ZOO}
