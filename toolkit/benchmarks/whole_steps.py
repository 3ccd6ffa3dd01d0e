"""`tk.tune` on the zoo, beside `torch.compile` in its default and reduce-overhead modes: wall time, host included.

A `_lean` case asks for 0.7 of the default's peak, and `_lean_90` for 0.9. A `_max` case adds max-autotune to
the rivals. Each tuning is saved in the cache folder, under `benchmarks`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import toolkit as tk
from toolkit import clock
from toolkit.autotune.builds import FunctionBuild
from toolkit.autotune.graph import subgraph_trials
from toolkit.autotune.measure.gpu import Gpu
from toolkit.autotune.measure.timers import LocalLink
from toolkit.autotune.session import TuningSession
from toolkit.benchmarks import loss_curve
from toolkit.benchmarks.turns import Turns
from toolkit.benchmarks.zoo import OTHERS, ZOO, TextModel
from toolkit.patching import Patches
from toolkit.paths import cache_dir
from toolkit.records.benchmark import Figures

NEEDS_GPU = True
SIDE_BY_SIDE = True  # a tuning's seconds then leave out its waits for the GPU


def _step(compiled: Any, model: torch.nn.Module, args: Any, backward: bool) -> Callable[[], None]:
    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        output = compiled(*args)
        if backward:
            output.backward()
            model.zero_grad()

    return step


def _rewinder(model: Any) -> Callable[[], object]:
    """It puts a cache's positions back, or decoding would run off its end."""
    layers = getattr(getattr(model, "cache", None), "layers", ())
    held = [each for layer in layers for each in vars(layer).values() if torch.is_tensor(each)]
    positions = [(each, each.clone()) for each in held if not each.is_floating_point()]
    return lambda: [live.copy_(start) for live, start in positions]


def _peak_gb(step: Callable[[], None]) -> float:
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 1e9


def _watch_memory(patches: Patches) -> Callable[[], float]:
    """What it returns gives the most that this process and its timing worker have allocated together, in GB."""
    peaks = [0]
    torch.cuda.reset_peak_memory_stats()

    @patches.around(torch.cuda, "reset_peak_memory_stats")
    def reset(original: Any, *device: Any) -> None:
        peaks.append(torch.cuda.max_memory_allocated())
        original(*device)

    @patches.around(LocalLink, "call")
    def ask(original: Any, link: LocalLink, *request: Any) -> Any:
        if request[0] == "close":  # the end of a batch, during which this process allocates nothing
            peaks.append(torch.cuda.memory_allocated() + original(link, "peak_bytes")[0].value)
        return original(link, *request)

    return lambda: max(*peaks, torch.cuda.max_memory_allocated()) / 1e9


def compare(
    name: str, make: Callable[[], Any], lean: float = 0, modes: tuple[str, ...] = (), trains: bool = False
) -> Figures:
    with Turns() as turns, Patches() as patches:
        torch.manual_seed(0)
        model, args, backward = make()
        default = _step(plain := torch.compile(model, dynamic=False), model, args, backward)
        limit: dict[str, Any] = {"memory_gb": lean * _peak_gb(default)} if lean else {}
        turns.one_at_a_time(patches, Gpu, "time_functions", "time_steps", "host_us")
        turns.one_at_a_time(patches, FunctionBuild, "launch_times")
        turns.one_at_a_time(patches, subgraph_trials, "_measure")
        turns.one_at_a_time(patches, TuningSession, "_search_batch")
        peak_gb, start = _watch_memory(patches), time.monotonic()
        tuning = tk.tune(model, *args, backward=backward, cuda_graphs=True, store=False, progress=False, **limit)
        tuning_s, tuning_gb = time.monotonic() - start, peak_gb()
        tuning.save(cache_dir("benchmarks") / f"{name}_tuning.json")
        steps = {"default": default, "toolkit": _step(tuning.compiled, model, args, backward)}
        for mode in modes if lean else ("reduce-overhead", *modes):
            steps[mode.replace("-", "_")] = _step(torch.compile(model, mode=mode, dynamic=False), model, args, backward)
        for step in steps.values():
            step()
        curves = loss_curve.compare(plain, tuning.compiled, model, args[0]) if trains else {}
        turns.have_the_gpu_alone()
        timings = clock.step_time([*steps.values()], torch.device("cuda"), _rewinder(model))
    times = {which: timing.median_us / 1e3 for which, timing in zip(steps, timings, strict=True)}
    rival = min(times[which] for which in times if which != "toolkit")
    return {
        **{f"{which}_ms": time_ms for which, time_ms in times.items()},
        "toolkit_over_best_x": rival / times["toolkit"],
        "default_peak_gb": (tuning.record.default_peak_bytes or 0) / 1e9,
        "peak_over_default_x": (tuning.record.peak_bytes or 0) / (tuning.record.default_peak_bytes or 1),
        "tuning_s": tuning_s,
        "tuning_peak_gb": tuning_gb,
        "kept": ", ".join(change.name for change in tuning.record.changes if change.kept),
        **curves,
    }


_TEXT = [name for name, spec in ZOO.items() if isinstance(spec, TextModel) and not spec.decode]
CASES = {name: partial(compare, name, make) for name, make in (ZOO | OTHERS).items()}
CASES["gpt2"] = partial(CASES["gpt2"], trains=True)
CASES |= {
    name + suffix: partial(compare, name + suffix, ZOO[name], lean=share)
    for suffix, share in (("_lean", 0.7), ("_lean_90", 0.9))
    for name in _TEXT
}
CASES |= {
    f"{name}_max": partial(compare, f"{name}_max", ZOO[name], modes=("max-autotune",))
    for name in ("llama", "llama_padded", "vit", "llama_decode")
}
