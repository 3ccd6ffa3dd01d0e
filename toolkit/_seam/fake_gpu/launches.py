"""Run Inductor's GPU wrappers on the host, with each kernel launch handed to a hook."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import async_compile, output_code
from torch._inductor.runtime import triton_heuristics
from torch.utils._python_dispatch import _disable_current_modes

from toolkit._seam.fake_gpu.host import OnHost
from toolkit._seam.inductor import autotuners
from toolkit._seam.inductor.watching import eager_launches
from toolkit._seam.patching import Patches

LaunchHook = Callable[[Any, tuple[Any, ...]], None]


def load_without_compiling(patches: Patches) -> None:
    """Wrappers get kernels that have their candidate configs, and no binaries."""

    def load(self: Any, name: str, source: str, device_str: str = "cuda") -> Any:
        return autotuners.load(source, name)

    patches.set(async_compile.AsyncCompile, triton=load)


def on_launch(patches: Patches, hook: LaunchHook) -> None:
    """On a fake GPU: `kernel.run(*args)` becomes `hook(kernel, args)`."""

    def run(kernel: Any, *args: Any, stream: Any = None, **named: Any) -> None:
        with _disable_current_modes(), eager_launches.naming_fp64_arguments(kernel):
            hook(kernel, args)

    patches.set(triton_heuristics.CachingAutotuner, run=run)


def run_wrappers_on_host(patches: Patches, host: OnHost) -> None:
    """On a fake GPU: wrappers allocate on the host, and their kernels are neither compiled nor launched."""

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device=host.where)

    load_without_compiling(patches)
    on_launch(patches, lambda kernel, args: None)
    patches.set(triton_heuristics.CachingAutotuner, precompile=lambda kernel, *args, **kwargs: None)
    patches.set(torch._C._dynamo.guards, _empty_strided_cuda=allocate)

    @patches.around(output_code.CompiledFxGraph, "__call__")
    def call(original: Any, self: Any, inputs: Any) -> Any:
        for value in inputs if host.touch else ():
            host.touch(value)  # type: ignore[misc]
        return original(self, inputs)
