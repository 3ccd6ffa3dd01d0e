"""How much memory an index expression touches, and why its accesses cannot be wide."""

import math
from collections import defaultdict
from typing import Any

import sympy
from torch._inductor import dependencies, ir
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity
from torch.utils._sympy.symbol import SymT, symbol_is_type

from toolkit.records.kernel import Access

# The size that stands in for one that depends on data.
_UNKNOWN_SIZE = 8192


def hint(size: Any) -> int:
    """A size's value for the arguments that were given."""
    sizevars = V.graph.sizevars
    return int(sizevars.optimization_hint(sizevars.remove_precomputed_replacements(sympy.sympify(size)), _UNKNOWN_SIZE))


def show(size: Any) -> str:
    """'50257', or 's27 (now 50257)'."""
    size = V.graph.sizevars.remove_precomputed_replacements(sympy.sympify(size))
    if size.is_number or not size.is_integer:
        return str(size)
    return f"{size} ({'depends on data' if any(s.name[0] == 'u' for s in size.free_symbols) else f'now {hint(size)}'})"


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
    touched: dict[str, int] = defaultdict(int)
    for dep in node.read_writes.reads_and_writes():
        touched[dep.name] = min(buffer_bytes(dep.name), touched[dep.name] + dependency_bytes(dep))
    return dict(touched)


def triton_access(kernel: Any, argument: str, kind: Any, buffer: str, index: Any, in_reduction: bool) -> Access:
    """Describe `index`, which is written in the kernel's iteration variables (x0, r0_1) and loaded values (tmp3)."""
    index = V.graph.sizevars.remove_precomputed_replacements(sympy.sympify(index))
    index = index.replace(Identity, lambda inner: inner)  # it only keeps a sum from being reordered
    symbols = sorted(index.free_symbols, key=str)
    loops = {s: kernel.range_tree_nodes[s] for s in symbols if s in kernel.range_tree_nodes}
    loaded = [s for s in symbols if symbol_is_type(s, SymT.TMP)]
    counts = []
    for tree in kernel.range_trees:
        entries = [entry for entry in loops.values() if entry.root.prefix == tree.prefix]
        count = math.prod(hint(entry.length) for entry in entries)
        if loaded and (not tree.is_reduction or (in_reduction and _spans_reduction(kernel, loaded))):
            count = hint(tree.numel)
        counts.append((tree.is_reduction, min(count, hint(tree.numel))))
    itemsize = V.graph.get_dtype(buffer).itemsize
    obstacle, remedy = _obstacle(index, loops, bool(loaded), itemsize)
    return Access(
        argument,
        kind,
        expression=str(index),
        ranges={str(symbol): str(entry.length) for symbol, entry in loops.items()},
        indirect=bool(loaded),
        bytes=min(buffer_bytes(buffer), math.prod(count for _, count in counts) * itemsize),
        row_bytes=math.prod(count for along_row, count in counts if along_row) * itemsize,
        obstacle=obstacle,
        remedy=remedy,
    )


def _spans_reduction(kernel: Any, loaded: list[Any]) -> bool:
    shapes = [getattr(kernel.cse.varname_map.get(symbol.name), "shape", None) for symbol in loaded]
    return any(shape is None or any(str(size).startswith("R") for size in shape) for shape in shapes)


def _obstacle(index: Any, loops: dict[Any, Any], indirect: bool, itemsize: int) -> tuple[str, str]:
    """Why Triton cannot prove that neighbouring elements form aligned 16-byte groups, and what would let it."""
    sizevars, group = V.graph.sizevars, max(16 // itemsize, 1)
    index = sympy.expand(index)
    fastest = [symbol for symbol, entry in loops.items() if entry.divisor == 1]
    inner = next((s for s in fastest if index.coeff(s) == 1 and s not in (index - s).free_symbols), None)
    if inner is None:
        if indirect:
            return "each element has an address of its own, read from memory", "gather whole rows, not elements."
        strides = [index.coeff(s) for s in fastest if index.coeff(s) != 0]
        if strides:
            return f"neighbouring elements lie {show(strides[-1])} apart", "give this tensor a contiguous layout."
        return (f"its index, {index}, is not linear", "index it by plain slices.") if fastest else ("", "")

    def is_whole(size: Any) -> bool:
        return bool(sizevars.statically_known_multiple_of(size, group))

    def remedy(size: Any, what: str) -> str:
        if sympy.sympify(size).is_number:
            return f"pad {what} to {-(-int(size) // group) * group}, a multiple of {group} elements."
        if any(symbol.name[0] == "u" for symbol in size.free_symbols):
            return f"round {what} up to a multiple of 16 where it is computed."
        return f"keep {what} static (dynamic=False, or torch._dynamo.mark_static) and a multiple of {group} elements."

    # Inductor merges variables that run on where the faster one ends, so only the length of the whole run counts.
    run, rest = loops[inner].length, index - inner
    for symbol, entry in sorted(loops.items(), key=lambda item: hint(item[1].divisor)):
        follows = entry.root is loops[inner].root and sympy.expand(entry.divisor - run) == 0
        if symbol is not inner and follows and sympy.expand(index.coeff(symbol) - run) == 0:
            rest, run = sympy.expand(rest - run * symbol), run * entry.length
    moving = loops.keys() | {s for s in rest.free_symbols if symbol_is_type(s, SymT.TMP)}
    offset = sympy.Add(*(term for term in sympy.Add.make_args(rest) if not term.free_symbols & moving))
    for term in sympy.Add.make_args(sympy.expand(rest - offset)):
        stride = term.as_independent(*moving, as_Add=False)[0] if term != 0 else term
        if not is_whole(stride):
            known = "is not" if stride.is_number else "is not known to be"
            return f"rows start every {show(stride)} elements, which {known} a multiple of {group}", remedy(
                stride, "the rows"
            )
    if not is_whole(offset):
        return f"it starts at offset {show(offset)} of its buffer", f"slice at a multiple of {group} elements."
    if not is_whole(run):
        known = "is not" if run.is_number else "is not known to be"
        return f"it runs for {show(run)} elements, which {known} a multiple of {group}", remedy(run, "that size")
    if not sympy.sympify(run).is_number or not rest.free_symbols <= moving:
        return f"its sizes ({show(run)}) are computed at run time", remedy(run, "that size")
    return "", ""
