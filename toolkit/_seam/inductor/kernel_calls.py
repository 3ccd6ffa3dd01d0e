"""A hand-written Triton kernel as a node of a graph of ATen ops, where nothing may be written in place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap as wrap
from torch._inductor import inductor_prims


def launched(kernel: Any, grid: Sequence[Any], outputs: dict[str, Tensor], **arguments: Any) -> list[Tensor]:
    """What the kernel makes of `outputs`, the only arguments that it writes. Inductor drops the copies of those.

    None arrives as the integer 0, so a kernel asks `tensor.dtype.is_ptr()` whether it has an optional tensor.
    """
    results = wrap.triton_kernel_wrapper_functional(
        kernel_idx=wrap.kernel_side_table.add_kernel(kernel),
        constant_args_idx=wrap.kernel_side_table.add_constant_args({}),
        grid=[(*grid, 1, 1)[:3]],
        tma_descriptor_metadata={},
        kwargs={name: 0 if each is None else each for name, each in arguments.items()} | outputs,
        tensors_to_clone=list(outputs),
    )
    return [results[name] for name in outputs]


def stored(tensor: Tensor) -> Tensor:
    """The tensor, written to memory once. Else Inductor computes a copy of it for each kernel that reads it."""
    return inductor_prims.force_stride_order(tensor, tensor.stride())
