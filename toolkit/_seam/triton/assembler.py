"""What inline assembly needs outside a compilation: Triton's ptxas, a GPU's architecture, and loading a kernel."""

from typing import Any

import torch


def ptxas(capability: int) -> tuple[str, str, str] | None:
    """The assembler that Triton uses for a GPU, its name for the GPU, and its PTX version. None with no Triton."""
    try:
        from triton.backends.nvidia import compiler

        tool = compiler.get_ptxas(capability)
    except (ImportError, RuntimeError):
        return None
    version = compiler.ptx_get_version(tool.version)
    return tool.path, compiler.sm_arch_from_capability(capability), f"{version // 10}.{version % 10}"


def architecture(device: torch.device) -> int | str:
    """The compute capability of an NVIDIA GPU, as in 90, or the architecture of an AMD one, as in 'gfx942'."""
    from torch._inductor.runtime.hints import DeviceProperties

    return DeviceProperties.create(device).cc


def load(source: str) -> Any:
    """The module with this source. Triton reads a kernel's text from a file, which goes in Inductor's cache."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(source)
