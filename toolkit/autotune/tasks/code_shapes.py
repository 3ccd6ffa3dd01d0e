"""Inductor's other ways to generate a whole function. Unlike a rewrite, each may change which kernels there are."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from toolkit.compiler.plan import Heuristics
from toolkit.kernels.generated import GeneratedKernel


@dataclass(frozen=True)
class CodeShape:
    """`helps` says, from a kernel of the default compilation, whether the shape is worth compiling."""

    explanation: str
    helps: Callable[[GeneratedKernel], bool]
    heuristics: Heuristics


def _rows_and_length(kernel: GeneratedKernel) -> tuple[int, int]:
    return kernel.limits.size_hints.get("XBLOCK", 1), kernel.limits.size_hints.get("R0_BLOCK", 1)


def _has_few_long_rows(kernel: GeneratedKernel) -> bool:
    rows, length = _rows_and_length(kernel)
    return kernel.category == "reduction" and rows <= 1024 and length >= 4096


def _may_be_split(kernel: GeneratedKernel) -> bool:
    """The second stage of a split reduction is small, and follows one over the rest of the same axis."""
    rows, length = _rows_and_length(kernel)
    return "reduction" in kernel.category and rows * length <= 1 << 20


def _is_mixed_order(kernel: GeneratedKernel) -> bool:
    return kernel.category == "mixed-order reduction"


CODE_SHAPES = {
    "long-mixed-order": CodeShape(
        "Mixed-order reductions take 128 rows a block, which leaves fewer partial sums to add up",
        _is_mixed_order,
        Heuristics({"triton.mix_order_reduction_split_size": 128}),
    ),
    "split-more": CodeShape(
        "Long reductions are split into four times as many pieces",
        lambda kernel: _has_few_long_rows(kernel) or _may_be_split(kernel),
        Heuristics(split_scale=4),
    ),
    "nd-tiling": CodeShape(
        "Pointwise kernels are tiled in two dimensions, which saves index arithmetic",
        lambda kernel: kernel.category == "pointwise" and bool(re.search(r"index (//|%) ", kernel.listing)),
        Heuristics({"triton.prefer_nd_tiling": True}),
    ),
    "split-less": CodeShape(
        "Long reductions are split into a quarter as many pieces",
        _may_be_split,
        Heuristics(split_scale=1 / 4),
    ),
    "separate-orders": CodeShape(
        "Reductions over rows and over columns get a kernel each",
        _is_mixed_order,
        Heuristics({"triton.mix_order_reduction": False}),
    ),
    "cooperative": CodeShape(
        "Blocks share a long reduction and meet at a barrier, in place of a second kernel",
        lambda kernel: _may_be_split(kernel) and _rows_and_length(kernel)[0] <= 16,
        Heuristics({"triton.cooperative_reductions": True}),
    ),
}


def promising(kernels: Collection[GeneratedKernel]) -> list[str]:
    """The names of the shapes that are worth compiling, the likeliest first."""
    if any(kernel.limits.order_is_fixed for kernel in kernels):
        return []
    return [name for name, shape in CODE_SHAPES.items() if any(map(shape.helps, kernels))]
