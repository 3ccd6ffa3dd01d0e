"""Hand-written kernels that are launched outside any graph, as Triton's own JIT specialises them."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code as with_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import FixedGrid
from triton.runtime import autotuner, jit

from toolkit._seam.patching import Patches
from toolkit._seam.triton.jit import specialise
from toolkit.errors import ToolkitError, fp64_cause
from toolkit.records.drafts import DirectLaunch


def watch_launches(patches: Patches, runs_kernels: bool, report: Callable[..., None]) -> None:
    """Calls `report(kernel, args, grid, kwargs)`, and under `triton.autotune` adds its configs and the best of them.

    Without `runs_kernels`, nothing is launched or timed.
    """
    trials: list[list[Any]] = []

    @patches.around(jit.JITFunction, "run")
    @torch._dynamo.disable
    def run(original: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if not warmup and trials:
            trials[-1].append((kernel, args, grid, kwargs))
        elif not warmup:
            report(kernel, args, grid, kwargs)
        return original(kernel, *args, grid=grid, warmup=warmup, **kwargs) if runs_kernels else None

    @patches.around(autotuner.Autotuner, "run")
    @torch._dynamo.disable
    def tune(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if not runs_kernels:  # ranks are no timings, so they must not reach the disk; nor may another GPU's apply
            tuner.cache_results, tuner.cache, tuner._bench = False, {}, lambda *a, **k: [0.0]
        trials.append([])
        try:
            result = original(tuner, *args, **kwargs)
        finally:
            launches = trials.pop()
        if launches:
            report(*launches[-1], tuner.configs, tuner.best_config)
        return result


def describe(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DirectLaunch:
    """Bind a launch as Triton does. Constexprs that are plain values count as its config."""
    target = triton.runtime.driver.active.get_current_target()
    try:
        bound, given, options, signature, constants, hints = specialise(kernel, target, args, kwargs, kwargs)
    except (TypeError, KeyError) as error:
        reason = str(error).replace("dynamic_func()", "it")
        raise ToolkitError(f"The arguments do not fit {kernel.__name__}{kernel.signature}: {reason}.") from None
    names = list(bound)
    fixed = {names[path[0]]: getattr(value, "value", value) for path, value in constants.items()}
    tunable = [p.name for p in kernel.params if p.is_constexpr and isinstance(fixed.get(p.name), (int, float, str))]
    config = {name: fixed.pop(name) for name in tunable}
    config |= {"num_warps": options.num_warps, "num_stages": options.num_stages}
    config |= {key: value for key, value in given.items() if key in vars(options) and value is not None}
    config = {key: value for key, value in config.items() if (key, value) != ("num_ctas", 1)}
    hints = {path: hint for path, hint in hints.items() if hint and signature[names[path[0]]] != "constexpr"}
    exempt = {p.name for p in kernel.params if p.do_not_specialize or p.do_not_specialize_on_alignment}
    return DirectLaunch(bound, signature, config, fixed, hints, exempt)


def module_parts(name: str) -> tuple[str, dict[str, Any], str]:
    """What Inductor would write for a hand-written kernel: the imports, its `inductor_meta` and its device."""
    device = DeviceProperties.create(torch.device("cuda", torch.cuda.current_device()))
    meta = {**FixedGrid.setup_grid_as_args(), "kernel_name": name, "assert_indirect_indexing": False}
    return inspect.cleandoc(TritonKernel.gen_common_triton_imports()), meta, repr(device)


def source_with_helpers(function: Any) -> str:
    text = f"@triton.jit\n{with_helpers(function)}"
    return re.sub(r"(?m)^@triton\.jit$", "@gluon.jit", text) if function.is_gluon() else text


@contextmanager
def naming_fp64_arguments(kernel: Any) -> Iterator[None]:
    """Around a launch by Inductor's wrapper: add the likely cause to a hand-written kernel's error about fp64."""
    try:
        yield
    except ToolkitError as error:
        floats = [name for name, kind in kernel.triton_meta["signature"].items() if kind == "fp64"]
        if floats and kernel.custom_kernel and re.search(r"\b(fp?|float)64\b", str(error)):
            error.args = (f"{error}\n{fp64_cause(floats)}",)
        raise
