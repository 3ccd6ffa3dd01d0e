"""Run Inductor's GPU wrappers on the host, with each kernel launch handed to a hook."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch._inductor import async_compile, output_code
from torch._inductor.runtime import triton_heuristics
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import autotuner, jit

from toolkit._seam.inductor import autotuners
from toolkit._seam.triton.interpreter import binding
from toolkit.patching import Patches


def load_without_compiling(patches: Patches) -> None:
    """Wrappers get kernels that have their candidate configs, and no binaries."""

    def load(self: Any, name: str, source: str, device_str: str = "cuda") -> Any:
        return autotuners.load(source, name)

    patches.set(async_compile.AsyncCompile, triton=load)


def on_launch(patches: Patches, hook: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """On a fake GPU: `kernel.run(*args)` becomes `hook(kernel, args)`."""

    def run(kernel: Any, *args: Any, stream: Any = None, **named: Any) -> None:
        with _disable_current_modes():
            hook(kernel, args)

    patches.set(triton_heuristics.CachingAutotuner, run=run)


def allocate_with(patches: Patches, allocate: Callable[[Any, Any, torch.dtype], torch.Tensor]) -> None:
    """Wrappers that are loaded from now on get their GPU buffers from `allocate(size, stride, dtype)`."""
    patches.set(torch._C._dynamo.guards, _empty_strided_cuda=allocate)


def run_wrappers_on_host(patches: Patches, host: torch.device, fetch: Callable[[Any], None]) -> None:
    """On a fake GPU: wrappers allocate on the host, and their kernels are neither compiled nor launched.

    `fetch` gets each input of a graph before the graph runs.
    """

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device=host)

    load_without_compiling(patches)
    on_launch(patches, lambda kernel, args: None)
    patches.set(triton_heuristics.CachingAutotuner, precompile=lambda kernel, *args, **kwargs: None)
    allocate_with(patches, allocate)

    @patches.around(output_code.CompiledFxGraph, "__call__")
    def call(original: Any, self: Any, inputs: Any) -> Any:
        for value in inputs:
            fetch(value)
        return original(self, inputs)


def on_direct_launch(patches: Patches, run: Callable[[binding.BoundLaunch], None]) -> None:
    """On a fake GPU: send each launch outside a graph to `run`."""

    @torch.compiler.disable
    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        with _disable_current_modes():
            if not warmup:
                run(binding.of_jit(kernel, grid, args, kwargs, triton.runtime.driver.active.get_current_target().arch))

    for kind in (jit.JITFunction, autotuner.Autotuner, autotuner.Heuristics):
        patches.set(kind, run=launch)


def poison_new_buffers(patches: Patches) -> None:
    """Buffers start with all bits set, which is NaN in nearly every float, so what is never written shows."""

    @patches.around(torch._C._dynamo.guards, "_empty_strided_cuda")
    def poisoned(allocate: Any, *args: Any) -> torch.Tensor:
        buffer = allocate(*args)
        with _disable_current_modes():
            buffer.untyped_storage().fill_(1 if buffer.dtype == torch.bool else 255)
        return buffer
