"""Means and variances that hold for constant rows, large means and the extremes of float32.

A mean that is off by one unit in the last place gives a constant row a variance, and a normalisation then blows that
error up to the size of its results. So each mean here is corrected by the mean of the deviations from it. In a constant
row those are exact, and the correction lands on the row's value even where division is approximate.
"""

import ast

import torch

from toolkit.autotune.rewrites.kernel import Kernel
from toolkit.autotune.rewrites.memory import accesses
from toolkit.autotune.rewrites.syntax import find, match, text, writes

_LARGEST = torch.finfo(torch.float32).max
_SUMS = ("$total = tl.sum($values, 1)[:, None]", "$total = tl.sum($values, 1)[:, None].to($type)")


def moments(mean: str, m2: str, value: str, mask: str, length: str, weight: str = "1.0", own_m2: str = "") -> list[str]:
    """Lines that set `mean` and `m2`, the sum of squared deviations, from the values along axis 1 where `mask` holds.

    A value may be the mean of `weight` elements, whose squared deviations sum to `own_m2`. `length` counts elements.
    """
    squares = f"{mean}_gap * {mean}_gap * {weight}" + (f" + {own_m2}" if own_m2 else "")
    return [
        # Scaling comes first, so that the sum overflows only by its rounding. The bounds undo that.
        f"{mean}_rough = tl.sum(tl.where({mask}, {value} * ({weight} / {length}), 0.0), 1)",
        f"{mean}_finite = tl.minimum(tl.maximum({mean}_rough, {-_LARGEST}), {_LARGEST})",
        f"{mean}_error = tl.sum(tl.where({mask}, ({value} - {mean}_finite[:, None]) * {weight}, 0.0), 1) / {length}",
        f"{mean} = tl.where(tl.abs({mean}_error) < float('inf'), {mean}_finite + {mean}_error, {mean}_rough)",
        f"{mean}_gap = {value} - {mean}[:, None]",
        f"{m2} = tl.sum(tl.where({mask}, {squares}, 0.0), 1)",
    ]


def correct_means(kernel: Kernel) -> None:
    """Correct each mean that Inductor takes as a plain sum for a variance, in a kernel that holds its rows whole.

    Whether such a mean is exact for a constant row depends on the order of the sum, which the caller changes.
    Equal 16-bit values add up exactly in float32 in any order, so their means stay as they are.
    """
    statements = list(kernel.walk())
    wide = {name for load in accesses(kernel) if load.item_bytes > 2 for name in writes(load.statement)}
    for statement, summed in [found for form in _SUMS for found in find(form, statements)]:
        total = text(summed["total"])
        if not wide & kernel.upstream([total]):
            continue
        divisions = find(f"$mean = {total} / $count", statements)
        means = [(division, text(holes["mean"])) for division, holes in divisions if _is_length(kernel, holes["count"])]
        if not any(_centres_a_square(kernel, mean) for _, mean in means):
            continue
        kernel.splice(
            statement,
            f"""
            {text(statement)}
            {total}_rough = {total} / r0_numel
            {total}_error = tl.sum(tl.where(r0_mask, {text(summed["values"])} - {total}_rough, 0.0), 1)[:, None]
            {total}_mean = {total}_rough + tl.where(tl.abs({total}_error) < float('inf'), {total}_error / r0_numel, 0.0)
            """,
        )
        for division, mean in means:
            kernel.splice(division, f"{mean} = {total}_mean")


def _is_length(kernel: Kernel, node: ast.expr) -> bool:
    node = kernel.resolve(node)
    if holes := match("tl.full($shape, $number, $type)", node):
        node = holes["number"]
    return isinstance(node, ast.Constant) and node.value == kernel.size("r0_numel")


def _centres_a_square(kernel: Kernel, mean: str) -> bool:
    squared = (kernel.resolve(holes["gap"]) for _, holes in find("$square = $gap * $gap", list(kernel.walk())))
    return any(match(f"$value - {mean}", gap) for gap in squared)
