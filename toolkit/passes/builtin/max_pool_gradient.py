"""The gradient of max pooling, which Inductor computes with indirect loads, one element at a time."""

import itertools
import math
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from toolkit._seam.inductor import pooling
from toolkit._seam.inductor.graph_edits import is_plain
from toolkit.passes.builtin.convolutions import pair
from toolkit.passes.builtin.scaling import wide
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import value

Pair = tuple[int, int]
_DEFAULTS = {"input": None, "kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
_MOST_WINDOWS = 9  # that hold one pixel


@graph_pass(stage="pre_grad")
def max_pool_gradient(graph: Graph) -> int:
    """Each pixel gathers its gradient from the few windows that hold it, at addresses that depend on no data."""
    count = 0
    for node in [node for node in graph.nodes if node.target in (F.max_pool2d, torch.max_pool2d) and node.users]:
        # No ATen signature has the `return_indices` that `nn.MaxPool2d` passes, so `arguments` would not read it.
        call = SimpleNamespace(**_DEFAULTS | dict(zip(_DEFAULTS, node.args, strict=False)) | node.kwargs)
        if not is_plain(value(node)) or not value(node).requires_grad or pair(call.dilation) != (1, 1):
            continue
        window, stride, padding = pair(call.kernel_size), pair(call.stride or call.kernel_size), pair(call.padding)
        if window is None or stride is None or padding is None or math.prod(window) > pooling.MAX_WINDOW:
            continue
        if math.prod(map(_overlap, window, stride)) <= _MOST_WINDOWS:
            replace(node, max_pool, call.input, window, stride, padding, bool(call.ceil_mode))
            count += 1
    return count


def _overlap(window: int, stride: int) -> int:
    return math.ceil(window / stride)


def max_pool(x: Tensor, window: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Tensor:
    return _MaxPool.apply(x, window, stride, padding, ceil_mode)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Tensor:
        result, offsets = pooling.max_pool_with_offsets(x, window, stride, padding, ceil_mode)
        ctx.save_for_backward(offsets)
        ctx.axes = [*zip((-2, -1), x.shape[-2:], window, stride, padding, strict=True)]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        total: Any = 0
        for shifts in itertools.product(*(range(_overlap(window, stride)) for _, _, window, stride, _ in ctx.axes)):
            terms, offsets, own = (
                gradient,
                ctx.saved_tensors[0],
                torch.zeros((), dtype=torch.int64, device=gradient.device),
            )
            is_inside = own == 0
            for shift, (axis, size, window, stride, padding) in zip(shifts, ctx.axes, strict=True):
                terms, offsets = (_spread(each, axis, size, stride, padding, shift) for each in (terms, offsets))
                place = (torch.arange(size, device=gradient.device) + padding) % stride + shift * stride
                place = place[:, None] if axis == -2 else place
                own, is_inside = own * window + place, is_inside & (place < window)
            is_own = offsets == torch.where(is_inside, own, -1).to(torch.int8)
            total = total + torch.where(is_own, terms.to(wide(gradient.dtype)), 0)
        return total.to(gradient.dtype), None, None, None, None


def _spread(pooled: Tensor, axis: int, size: Any, stride: int, padding: int, shift: int) -> Tensor:
    """At each pixel `i` along an axis, the value of the window `(i + padding) // stride - shift`, or else zero."""
    after = (size + padding + stride - 1) // stride - shift - pooled.size(axis)
    pooled = F.pad(pooled, (0, 0) * (-1 - axis) + (shift, after))
    return pooled.repeat_interleave(stride, axis).narrow(axis, padding, size)
