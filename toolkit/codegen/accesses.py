"""How much memory an access touches, and why it cannot be wide."""

import math
from collections import defaultdict
from typing import Any

import sympy

from toolkit._seam.inductor.watching import sizes
from toolkit._seam.inductor.watching.sizes import BufferIndex, depends_on_data, not_a_multiple
from toolkit.records.kernel import MemoryAccess


def describe(argument: str, kind: Any, buffer: str, index: BufferIndex, known: Any = sizes) -> MemoryAccess:
    """`known` answers for symbolic sizes. By default it asks Inductor, which is then generating the kernel."""
    counts, hint = dict(index.axis_sizes), known.hint
    for axis in counts.keys() - index.gathered:
        counts[axis] = min(counts[axis], math.prod(hint(v.length) for v in index.loops.values() if v.axis == axis))
    cause, remedy = obstacle(index, 16, known)
    return MemoryAccess(
        argument,
        kind,
        expression=str(index.offset),
        ranges={str(symbol): str(loop.length) for symbol, loop in index.loops.items()},
        indirect=bool(index.loaded),
        bytes=min(known.buffer_bytes(buffer), math.prod(counts.values()) * index.itemsize),
        row_bytes=math.prod(count for axis, count in counts.items() if axis.startswith("r")) * index.itemsize,
        obstacle=cause,
        remedy=remedy,
    )


def bytes_moved(accesses: tuple[MemoryAccess, ...], tensor_bytes: dict[str, int]) -> int:
    """Each element counts once for being read and once for being written. An atomic does both."""
    touched: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for access in accesses:
        for direction in ("load", "store") if access.kind == "atomic" else (access.kind,):
            touched[access.argument, direction][access.expression] = access.bytes
    return sum(min(sum(parts.values()), tensor_bytes.get(name, 0)) for (name, _), parts in touched.items())


def obstacle(access: BufferIndex, width_bytes: int, known: Any) -> tuple[str, str]:
    """Why Triton cannot prove that the neighbouring elements in `width_bytes` are aligned, and what would let it."""
    hint, is_multiple, show = known.hint, known.is_multiple, known.show
    index, loops, loaded = sympy.expand(access.offset), access.loops, access.loaded
    group = max(width_bytes // access.itemsize, 1)
    fastest = [symbol for symbol, loop in loops.items() if loop.divisor == 1]
    inner = next((s for s in fastest if index.coeff(s) == 1 and s not in (index - s).free_symbols), None)
    if inner is None:
        if loaded:
            return "each element has an address of its own, read from memory", "index whole rows, not elements."
        strides = [index.coeff(s) for s in fastest if index.coeff(s) != 0]
        if strides:
            return f"neighbouring elements lie {show(strides[-1])} apart", "give this tensor a contiguous layout."
        return (f"its index, {index}, is not linear", "index it by plain slices.") if fastest else ("", "")

    def remedy(size: Any, what: str) -> str:
        if sympy.sympify(size).is_number:
            return f"pad {what} to {-(-int(size) // group) * group}, a multiple of {group} elements."
        if depends_on_data(size):
            return f"round {what} up to a multiple of 16 where it is computed."
        return f"keep {what} static (dynamic=False, or torch._dynamo.mark_static) and a multiple of {group} elements."

    # Inductor merges variables that run on where the faster one ends, so only the length of the whole run counts.
    run, rest = loops[inner].length, index - inner
    for symbol, loop in sorted(loops.items(), key=lambda item: hint(item[1].divisor)):
        follows = loop.axis == loops[inner].axis and sympy.expand(loop.divisor - run) == 0
        if symbol is not inner and follows and sympy.expand(index.coeff(symbol) - run) == 0:
            rest, run = sympy.expand(rest - run * symbol), run * loop.length
    moving = loops.keys() | loaded
    offset = sympy.Add(*(term for term in sympy.Add.make_args(rest) if not term.free_symbols & moving))
    for term in sympy.Add.make_args(sympy.expand(rest - offset)):
        stride = term.as_independent(*moving, as_Add=False)[0] if term != 0 else term
        if not is_multiple(stride, group):
            cause = f"rows start every {show(stride)} elements, which {not_a_multiple(stride, group)}"
            return cause, remedy(stride, "the rows")
    if not is_multiple(offset, group):
        return f"it starts at offset {show(offset)} of its buffer", f"slice at a multiple of {group} elements."
    if not is_multiple(run, group):
        return f"it runs for {show(run)} elements, which {not_a_multiple(run, group)}", remedy(run, "that size")
    if not sympy.sympify(run).is_number or not rest.free_symbols <= moving:
        return f"its sizes ({show(run)}) are computed at run time", remedy(run, "that size")
    return "", ""
