"""A hand-written Triton kernel as a node of a graph of ATen ops, where nothing may be written in place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap as wrap
from torch._inductor import inductor_prims


def launched(kernel: Any, grid: Sequence[Any], outputs: dict[str, Tensor], **arguments: Any) -> list[Tensor]:
    """What the kernel makes of `outputs`, the only arguments that it writes. Inductor drops the copies of those.

    A tensor `bias` may be None, which arrives as 0. The kernel's constant `HAS_BIAS`, if it has one, says which.
    """
    results = wrap.triton_kernel_wrapper_functional(
        kernel_idx=wrap.kernel_side_table.add_kernel(kernel),
        constant_args_idx=wrap.kernel_side_table.add_constant_args({}),
        grid=[(*grid, 1, 1)[:3]],
        tma_descriptor_metadata={},
        kwargs=with_flags(kernel, arguments | outputs),
        tensors_to_clone=list(outputs),
    )
    return [results[name] for name in outputs]


def with_flags(kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    flags = {name: arguments[name[4:].lower()] is not None for name in kernel.arg_names if name.startswith("HAS_")}
    return {name: 0 if each is None else each for name, each in arguments.items()} | flags


def stored(tensor: Tensor) -> Tensor:
    """The tensor, written to memory once. Else Inductor computes a copy of it for each kernel that reads it."""
    is_static = all(isinstance(stride, int) for stride in tensor.stride())  # its lowering cannot sort symbols
    return inductor_prims.force_stride_order(tensor, tensor.stride()) if is_static else tensor
