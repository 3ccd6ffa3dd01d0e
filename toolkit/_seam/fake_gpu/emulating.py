"""What the emulator changes in a child process, which never changes it back."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import autotuner, jit

from toolkit._seam.patching import Patches
from toolkit._seam.triton.interpreter import binding


def emulate_on_host(run: Callable[[binding.BoundLaunch], None]) -> None:
    """On a fake GPU: send launches outside any graph to `run`, and poison Inductor's new buffers."""
    patches = Patches()

    @torch.compiler.disable
    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        with _disable_current_modes():
            if not warmup:
                run(binding.of_jit(kernel, grid, args, kwargs, triton.runtime.driver.active.get_current_target().arch))

    for kind in (jit.JITFunction, autotuner.Autotuner, autotuner.Heuristics):
        patches.set(kind, run=launch)

    @patches.around(torch._C._dynamo.guards, "_empty_strided_cuda")
    def poisoned(allocate: Any, *args: Any) -> torch.Tensor:
        buffer = allocate(*args)
        with _disable_current_modes():  # all bits set is NaN in nearly every float, so what is never written shows
            buffer.untyped_storage().fill_(1 if buffer.dtype == torch.bool else 255)
        return buffer


def hide_the_gpu() -> None:
    """A fork cannot use CUDA, and Dynamo would save the GPU's random state even to compile for the CPU."""
    if torch.cuda.device_count():
        Patches().set(torch.cuda, is_available=lambda: False, device_count=lambda: 0)
        Patches().set(torch.accelerator, is_available=lambda: False)
