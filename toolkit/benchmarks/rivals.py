"""One workload under eager PyTorch, torch.compile and the tuner: from cold caches, checked, then timed in turns."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch

import toolkit as tk
from toolkit._seam.inductor import setup
from toolkit._seam.tensors import tensors_in
from toolkit.autotune.benching import distinct_bytes
from toolkit.autotune.measure.gpu import Gpu
from toolkit.autotune.measure.timers import LocalLink
from toolkit.benchmarks import liger
from toolkit.benchmarks.turns import Turns
from toolkit.benchmarks.workloads import BYTES_READ, Workload
from toolkit.numerics.distances import relative_difference
from toolkit.patching import Patches
from toolkit.records.benchmark import Figures

COMPILE_MODES = {"default": "default", "max_autotune": "max-autotune-no-cudagraphs"}


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process, as compiled functions read their files late."""
    return tempfile.TemporaryDirectory(prefix="toolkit-cold-", ignore_cleanup_errors=True)


def cold_caches() -> Any:
    return setup.cold_caches(_scratch().name)


def from_cold(make: Callable[[], Any], args: Sequence[Any]) -> tuple[Any, float]:
    """A callable that is ready to be timed, and the seconds until its first call had ended."""
    with cold_caches():
        start = time.perf_counter()
        ready = make()
        ready(*args)
        torch.cuda.synchronize()
        return ready, time.perf_counter() - start


def error_from_float64(fn: Callable[..., Any], args: Sequence[torch.Tensor]) -> Callable[[Callable[..., Any]], float]:
    """Measures a callable's distance from eager PyTorch on the same arguments in float64."""
    exact = tensors_in(fn(*(arg.double() if arg.is_floating_point() else arg for arg in args)))
    return lambda rival: relative_difference(tensors_in(rival(*args)), exact)


@contextmanager
def timing_in_turns() -> Iterator[None]:
    """With other cases, for all that times a kernel: Inductor, the tuner's worker, and the comparisons."""
    with Turns() as turns, Patches() as patches:
        turns.one_at_a_time(patches, *setup.inductors_timer())
        turns.one_at_a_time(patches, Gpu, "time_functions", "time_steps")
        turns.one_at_a_time(patches, tk, "bench")

        @patches.around(LocalLink, "call")
        def ask(original: Any, link: LocalLink, *request: Any) -> Any:
            with nullcontext() if request[0] == "import_inductor" else turns.turn():
                return original(link, *request)

        yield


@timing_in_turns()
def compare(
    case: str,
    make: Callable[[str], Workload],
    tunings: Mapping[str, Mapping[str, Any]],
    rivals: Sequence[str] = (*COMPILE_MODES,),
) -> Figures:
    """`tunings` names each way to call tk.tune. A tuned function that is less accurate than it may be raises."""
    torch.compiler.reset()
    torch.manual_seed(0)
    fn, args = make("cuda")
    callables, seconds, winners = {"eager": fn}, {}, {}

    def tuned(name: str) -> Any:
        tuning = tk.tune(fn, *args, store=False, progress=False, **tunings[name])
        found = [tuning.record.code_shape, *(kernel.winner.variant for kernel in tuning.record.used if kernel.winner)]
        winners[name] = ", ".join(dict.fromkeys(word for word in found if word != "default"))
        return tuning.compiled

    for name in rivals:
        compile_it = partial(torch.compile, fn, mode=COMPILE_MODES[name], dynamic=False)
        callables[name], seconds[name] = from_cold(compile_it, args)
    for name in tunings:
        callables[name], seconds[name] = from_cold(partial(tuned, name), args)
    error_of = error_from_float64(fn, args)
    errors = {name: error_of(callables[name]) for name in ("default", *tunings)}
    del error_of
    for name, settings in tunings.items():
        if not errors[name] <= 2 * errors["default"] + (1e-3 if settings.get("approximate") else 1e-6):
            raise AssertionError(f"{name} lies {errors[name]:.2g} from float64, and default {errors['default']:.2g}")
    if "max_autotune" in rivals and case in liger.workloads():
        callables["liger"] = liger.workloads()[case]
    bytes_read = BYTES_READ[case](*args) if case in BYTES_READ else distinct_bytes(args)
    result = tk.bench(callables, *args, bytes_moved=bytes_read + distinct_bytes(tensors_in(fn(*args))))
    times = {name: result[name].median_us for name in callables}
    figures: Figures = {f"{name}_us": time_us for name, time_us in times.items()}
    if result.record.floor_us:
        figures["floor_us"] = result.record.floor_us
    for name in tunings:
        figures[f"{name}_over_default_x"] = times["default"] / times[name]
        if len(rivals) > 1:
            figures[f"{name}_over_best_x"] = min(times[rival] for rival in rivals) / times[name]
    figures |= {f"{name}_s": taken for name, taken in seconds.items() if name != "default"}
    last = [*tunings][-1]
    return figures | {"default_error": errors["default"], f"{last}_error": errors[last], "won_with": winners[last]}
