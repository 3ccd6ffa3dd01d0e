"""Two of the library's ops, written by hand in Inductor's IR. The benchmark compares the library with them."""

from functools import partial
from typing import Any

import torch
from torch._inductor.ir import Pointwise
from torch._inductor.lowering import make_pointwise
from torch._inductor.virtualized import ops


def tanh_approx(x: Any) -> Any:
    return make_pointwise(partial(ops.inline_asm_elementwise, asm="tanh.approx.f32 $0, $1;"))(x)


def jagged_to_padded_dense(values: Any, offsets: Any, max_len: int) -> Any:
    """For 2-D values. Inductor checks where each row starts, but nothing checks where it ends."""
    (count, width), load, offset = values.get_size(), values.make_loader(), offsets.make_loader()

    def element(index: Any) -> Any:
        row, step, column = index
        at = ops.indirect_indexing(offset([row]), count + 1) + step
        inside = ops.lt(ops.index_expr(at, offsets.get_dtype()), offset([row + 1]))
        return ops.masked(inside, lambda: load([at, column]), 0.0)

    shape = [offsets.get_size()[0] - 1, max_len, width]
    return Pointwise.create(device=values.get_device(), dtype=values.get_dtype(), inner_fn=element, ranges=shape)


def atens_jagged_to_padded_dense(values: Any, offsets: Any, max_len: int) -> Any:
    """ATen's own CUDA kernel."""
    return torch.ops.aten._jagged_to_padded_dense_forward(values, [offsets], [max_len], 0.0)
