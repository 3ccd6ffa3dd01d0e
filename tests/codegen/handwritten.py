"""Hand-written kernels for the tests."""

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton


@triton.jit
def doubled(value):
    return value * 2


@triton.jit
def scale(source, result, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + at, doubled(tl.load(source + at, at < n)), at < n)


@triton.jit
def scale_gradient(source, result, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + at, 2 * tl.load(source + at, at < n), at < n)


@triton.jit
def hoard(source, result, BLOCK: tl.constexpr):
    """Holds a whole block until its sum is known, so a large one cannot stay in registers."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at)
    tl.store(result + at, values - tl.sum(values))


@triton.jit
def copy_tile(source, result):
    result.store([0, 0], source.load([0, 0]))


tuned_scale = triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 1024}, num_warps=8)], ["n"])(
    scale
)


def launch(kernel, x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 512),)](x, y, x.numel(), BLOCK=512)
    return y


@triton_op("inspected::scale", mutates_args=())
def scale_op(x: torch.Tensor) -> torch.Tensor:
    return launch(wrap_triton(scale), x)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(scale, x)

    @staticmethod
    def backward(ctx, gradient):
        return launch(scale_gradient, gradient.contiguous())


@triton.jit
def accumulate(source, result, n, weight, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        total += tl.load(source + start + tl.arange(0, BLOCK)) * weight
    tl.store(result + tl.arange(0, BLOCK), total)


@triton.jit
def accumulate_in_fp32(source, result, n, weight, BLOCK: tl.constexpr):
    weight = tl.cast(weight, tl.float32)
    accumulate(source, result, n, weight, BLOCK)


@triton.jit
def odd_range(source, result, n, weight, BLOCK: tl.constexpr):
    tl.store(result + tl.arange(0, BLOCK - 1), weight)
