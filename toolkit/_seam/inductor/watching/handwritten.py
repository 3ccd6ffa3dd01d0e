"""Hand-written kernels: their launches outside any graph, and what Inductor makes of one inside a graph."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch._inductor.codegen import wrapper
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import FixedGrid
from triton.runtime import autotuner, jit

from toolkit._seam.triton.jit import Specialisation, refuse_gluon, specialise
from toolkit.patching import Patches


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


def bind(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialisation:
    """A launch on the current GPU as Triton sees it, with its options as a dict."""
    found = specialise(kernel, triton.runtime.driver.active.get_current_target(), args, kwargs, kwargs)
    return found._replace(options=vars(found.options))


def marked_parameters(kernel: Any) -> tuple[list[str], list[str]]:
    """Those that are constexpr, and those that must not be specialised."""
    exempt = [p.name for p in kernel.params if p.do_not_specialize or p.do_not_specialize_on_alignment]
    return [p.name for p in kernel.params if p.is_constexpr], exempt


def module_parts(name: str) -> tuple[str, dict[str, Any], str]:
    """What Inductor would write for a hand-written kernel: the imports, its `inductor_meta` and its device."""
    device = DeviceProperties.create(torch.device("cuda", torch.cuda.current_device()))
    meta = {**FixedGrid.setup_grid_as_args(), "kernel_name": name, "assert_indirect_indexing": False}
    return inspect.cleandoc(TritonKernel.gen_common_triton_imports()), meta, repr(device)


def source_with_helpers(function: Any) -> str:
    text = f"@triton.jit\n{wrapper.user_defined_triton_kernel_transitive_closure_source_code(function)}"
    return re.sub(r"(?m)^@triton\.jit$", "@gluon.jit", text) if function.is_gluon() else text


def refuse_gluon_in_graphs(patches: Patches) -> None:
    """Inductor copies a kernel's text under `@triton.jit`, which turns Gluon into another language."""

    @patches.around(wrapper.PythonWrapperCodegen, "define_user_defined_triton_kernel")
    def define(original: Any, codegen: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_gluon(kernel, "which torch.compile cannot put in a graph")
        return original(codegen, kernel, *args, **kwargs)


def is_aggregate(value: Any) -> bool:
    return hasattr(value, "__triton_aggregate__")
