"""Triton's ptxas, and launching one piece of inline assembly over whole tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from toolkit._seam.inductor.lowering.triton_ops import AsmCall, asm_lines

_BLOCK = 1024


def ptxas(capability: int) -> tuple[str, str, str] | None:
    """The assembler that Triton uses for a GPU, its name for the GPU, and its PTX version. None with no Triton."""
    try:
        from triton.backends.nvidia import compiler

        tool = compiler.get_ptxas(capability)
    except (ImportError, RuntimeError):
        return None
    version = compiler.ptx_get_version(tool.version)
    return tool.path, compiler.sm_arch_from_capability(capability), f"{version // 10}.{version % 10}"


def card(device: torch.device) -> int | str:
    """The compute capability of an NVIDIA GPU, as in 90, or the architecture of an AMD one, as in 'gfx942'."""
    from torch._inductor.runtime.hints import DeviceProperties

    return DeviceProperties.create(device).cc


def kernel_source(call: AsmCall) -> str:
    """A Triton module whose `kernel` applies `call` to contiguous tensors."""
    inputs, outputs = [f"in{k}" for k in range(len(call.inputs))], [f"out{k}" for k in range(len(call.outputs))]
    body = [
        f"index = tl.program_id(0).to(tl.int64) * {_BLOCK} + tl.arange(0, {_BLOCK})",
        *(f"{name} = tl.load({name}_ptr + index, index < count)" for name in inputs),
        *asm_lines(call, inputs, outputs, may_be_short=False),
        *(f"tl.store({name}_ptr + index, {name}, index < count)" for name in outputs),
    ]
    parameters = ", ".join(f"{name}_ptr" for name in inputs + outputs)
    header = ["import triton", "import triton.language as tl", "@triton.jit", f"def kernel({parameters}, count):"]
    return "\n".join([*header, *(f"    {line}" for line in body), ""])


@functools.cache
def _kernel(call: AsmCall) -> Any:
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(kernel_source(call)).kernel


def launch(call: AsmCall, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run the assembly on a GPU. The operands have one shape."""
    first = operands[0]
    outputs = [torch.empty(first.shape, dtype=dtype, device=first.device) for dtype in call.outputs]
    with torch.cuda.device(first.device):
        blocks = (first.numel() + _BLOCK - 1) // _BLOCK
        _kernel(call)[(blocks,)](*(operand.contiguous() for operand in operands), *outputs, first.numel())
    return outputs
