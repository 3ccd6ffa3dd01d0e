"""The index of each load and store in a Triton kernel, and the memory that it touches."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity
from torch.utils._sympy.symbol import SymT, symbol_is_type

from toolkit._seam.inductor.watching.sizes import buffer_bytes, expression, hint
from toolkit.records.kernel import Access


class LoopVariable(NamedTuple):
    """It takes `length` values, and steps once every `divisor` elements along the kernel's `axis` ("x", "r0_")."""

    axis: str
    length: Any
    divisor: Any


# From an index, its loop variables, its loaded values and the elements in 16 bytes, to an obstacle and its remedy.
Explain = Callable[[Any, dict[Any, LoopVariable], set[Any], int], tuple[str, str]]


def describe(
    kernel: Any, argument: str, kind: Any, buffer: str, index: Any, in_reduction: bool, explain: Explain
) -> Access:
    """`index` is written in the kernel's loop variables (x0, r0_1) and loaded values (tmp3)."""
    index = expression(index).replace(Identity, lambda inner: inner)  # it only keeps a sum from being reordered
    entries = {s: entry for s in sorted(index.free_symbols, key=str) if (entry := kernel.range_tree_nodes.get(s))}
    loops = {symbol: LoopVariable(entry.root.prefix, entry.length, entry.divisor) for symbol, entry in entries.items()}
    loaded = {symbol for symbol in index.free_symbols if symbol_is_type(symbol, SymT.TMP)}
    counts = []
    for tree in kernel.range_trees:
        count = math.prod(hint(loop.length) for loop in loops.values() if loop.axis == tree.prefix)
        if loaded and (not tree.is_reduction or (in_reduction and _spans_reduction(kernel, loaded))):
            count = hint(tree.numel)
        counts.append((tree.is_reduction, min(count, hint(tree.numel))))
    itemsize = V.graph.get_dtype(buffer).itemsize
    obstacle, remedy = explain(index, loops, loaded, max(16 // itemsize, 1))
    return Access(
        argument,
        kind,
        expression=str(index),
        ranges={str(symbol): str(loop.length) for symbol, loop in loops.items()},
        indirect=bool(loaded),
        bytes=min(buffer_bytes(buffer), math.prod(count for _, count in counts) * itemsize),
        row_bytes=math.prod(count for along_row, count in counts if along_row) * itemsize,
        obstacle=obstacle,
        remedy=remedy,
    )


def _spans_reduction(kernel: Any, loaded: set[Any]) -> bool:
    shapes = [variable and variable.shape for variable in (kernel.cse.varname_map.get(s.name) for s in loaded)]
    return any(shape is None or any(str(size).startswith("R") for size in shape) for shape in shapes)
