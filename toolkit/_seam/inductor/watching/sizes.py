"""The sizes, buffers and indices of the graph that Inductor is generating code for now."""

import math
from typing import Any, NamedTuple

import sympy
from torch._inductor import dependencies, ir
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity
from torch.utils._sympy.symbol import SymT, symbol_is_type

# The size that stands in for one that depends on data.
_UNKNOWN_SIZE = 8192


def expression(size: Any) -> Any:
    """A size or an index in the graph's own symbols."""
    return V.graph.sizevars.remove_precomputed_replacements(sympy.sympify(size))


def hint(size: Any) -> int:
    """A size's value for the arguments that were given."""
    return int(V.graph.sizevars.optimization_hint(expression(size), _UNKNOWN_SIZE))


def is_multiple(size: Any, factor: int) -> bool:
    """Whether that holds for all arguments."""
    return bool(V.graph.sizevars.statically_known_multiple_of(size, factor))


def not_a_multiple(size: Any, factor: int) -> str:
    return f"is not {'' if sympy.sympify(size).is_number else 'known to be '}a multiple of {factor}"


def depends_on_data(size: Any) -> bool:
    return any(symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)) for symbol in size.free_symbols)


def show(size: Any) -> str:
    """'50257', or 's27 (now 50257)'."""
    size = expression(size)
    if size.is_number or not size.is_integer:
        return str(size)
    return f"{size} ({'depends on data' if depends_on_data(size) else f'now {hint(size)}'})"


def buffer_bytes(name: str) -> int:
    """The memory behind a buffer's elements, each counted once. 0 for what is no tensor."""
    if name in V.graph.constants:
        return V.graph.constants[name].nbytes
    buffer = V.graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return 0
    sizes = buffer.get_size()
    if not isinstance(buffer.get_layout(), ir.MutationLayoutSHOULDREMOVE):  # that has the strides of another buffer
        sizes = [size for size, stride in zip(sizes, buffer.get_stride(), strict=True) if stride != 0]
    return math.prod(map(hint, sizes)) * buffer.get_dtype().itemsize


def dependency_bytes(dep: Any) -> int:
    """What one read or write of a scheduler node touches."""
    whole = buffer_bytes(dep.name)
    if not whole or not isinstance(dep, dependencies.MemoryDep):
        return 0 if isinstance(dep, dependencies.WeakDep) else whole
    used = [size for name, size in dep.ranges.items() if dep.is_indirect() or name in dep.index.free_symbols]
    return min(whole, math.prod(map(hint, used)) * V.graph.get_dtype(dep.name).itemsize)


def bytes_by_buffer(node: Any) -> dict[str, int]:
    touched: dict[str, int] = {}
    for dep in node.read_writes.reads_and_writes():
        touched[dep.name] = min(buffer_bytes(dep.name), touched.get(dep.name, 0) + dependency_bytes(dep))
    return touched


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
