"""`tk.profile` on the zoo, on a GPU, beside what a plain `torch.compile` of each model measures.

Each profile is saved in the cache folder, under `benchmarks`.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import toolkit as tk
from toolkit import clock
from toolkit._seam.dynamo import isolation
from toolkit.benchmarks.turns import Turns
from toolkit.benchmarks.zoo import ZOO
from toolkit.patching import Patches
from toolkit.paths import cache_dir
from toolkit.profiler import measuring
from toolkit.records.benchmark import Figures

NEEDS_GPU = True
SIDE_BY_SIDE = True


def _plain_step_ms(step: Callable[[], None]) -> float:
    """With none of the toolkit's code, and before any profiler has run, since that leaves launches slower."""
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / 3)
    return statistics.median(times)


def _plain_gpu(step: Callable[[], None]) -> Figures:
    _plain_step_ms(step)  # under a steady load a GPU lowers its clocks, by 3% or so
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(6):
            step()
        torch.cuda.synchronize()
    return {
        "plain_gpu_ms": sum(event.device_time_total for event in profiler.key_averages()) / 6e3,
        "plain_peak_gb": torch.cuda.max_memory_allocated() / 1e9,
    }


def _profile(name: str) -> Figures:
    with Turns() as turns, Patches() as patches:
        model, args, backward = ZOO[name]()
        compiled, compiled_at, plain = torch.compile(model), [], dict[str, Any]()

        weights = [each for each in model.parameters() if each.requires_grad]

        def step() -> None:
            for weight in weights:
                weight.grad = None
            output = compiled(*args)
            if backward:
                output.backward()

        @patches.around(clock, "step_time")
        def with_the_plain_step(original: Any, steps: Any, device: torch.device) -> Any:
            """A step that the host holds up changes by a quarter from one second to the next, so both take turns."""
            *ours, theirs = original([*steps, isolation.as_compiled_before()(step)], device)
            plain["plain_in_turns_ms"] = theirs.median_us / 1e3
            return ours

        @patches.around(measuring, "steady_trace")
        def take_turn(original: Any, *step_and_tracer: Any) -> None:
            original(*step_and_tracer)
            turns.have_the_gpu_alone()
            compiled_at.append(time.perf_counter())

        step()
        turns.have_the_gpu_alone()
        plain["plain_step_ms"] = _plain_step_ms(step)
        model.zero_grad()
        torch.cuda.empty_cache()
        turns.share_the_gpu()
        p = tk.profile(model, *args, backward=backward)
        profile_s = time.perf_counter() - compiled_at[0]
        plain |= _plain_gpu(step)
        p.save(cache_dir("benchmarks") / f"{name}_profile.json")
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
