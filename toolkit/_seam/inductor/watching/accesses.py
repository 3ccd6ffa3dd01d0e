"""The index of a load or a store in a Triton kernel, in terms of the kernel's loops."""

from typing import Any, NamedTuple

from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity
from torch.utils._sympy.symbol import SymT, symbol_is_type

from toolkit._seam.inductor.watching.sizes import expression, hint


class LoopVariable(NamedTuple):
    """It takes `length` values, and steps once every `divisor` elements along the kernel's `axis` ("x", "r0_")."""

    axis: str
    length: Any
    divisor: Any


class BufferIndex(NamedTuple):
    """`offset` is written in `loops` (x0, r0_1) and in `loaded` values (tmp3), which vary along the `gathered` axes."""

    offset: Any
    loops: dict[Any, LoopVariable]
    loaded: set[Any]
    axis_sizes: dict[str, int]
    gathered: set[str]
    itemsize: int


def index_of(kernel: Any, buffer: str, offset: Any, in_reduction: bool) -> BufferIndex:
    offset = expression(offset).replace(Identity, lambda inner: inner)  # it only keeps a sum from being reordered
    entries = {s: entry for s in sorted(offset.free_symbols, key=str) if (entry := kernel.range_tree_nodes.get(s))}
    loops = {symbol: LoopVariable(entry.root.prefix, entry.length, entry.divisor) for symbol, entry in entries.items()}
    loaded = {symbol for symbol in offset.free_symbols if symbol_is_type(symbol, SymT.TMP)}
    shapes = [variable and variable.shape for variable in (kernel.cse.varname_map.get(s.name) for s in loaded)]
    along_rows = in_reduction and any(shape is None or any(str(n).startswith("R") for n in shape) for shape in shapes)
    gathered = {tree.prefix for tree in kernel.range_trees if loaded and (along_rows or not tree.is_reduction)}
    axis_sizes = {tree.prefix: hint(tree.numel) for tree in kernel.range_trees}
    return BufferIndex(offset, loops, loaded, axis_sizes, gathered, V.graph.get_dtype(buffer).itemsize)
