"""16-byte accesses on rows that start or end off a 16-byte boundary."""

import ast

import sympy

from toolkit.autotune.rewrites.analysis import Shapes, has_tail, need_whole_rows
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.lanes import Part, need_independent_lanes, row_block, set_row_block, split_rows
from toolkit.autotune.rewrites.memory import Access, accesses, index, is_multiple, names_in, reads_back, symbol
from toolkit.autotune.rewrites.moments import correct_means
from toolkit.autotune.rewrites.seeds import power_of_two, rows_on_chip
from toolkit.autotune.rewrites.syntax import calls, expression, reads, replaced, statements, text, writes

_SHORTEST_ROW = 64


@rewrite
def peel_rows(kernel: Kernel) -> None:
    """Does the few elements at each row's unaligned ends apart, so that the rest moves 16 bytes at a time.

    No alignment is merely asserted: each address is spelled `start // 8 * 8 + lane`, and Triton proves the rest.
    """
    need_whole_rows(kernel)
    kernel.prune()
    need_independent_lanes(kernel)
    need(has_tail(kernel) and not reads_back(kernel), "masked rows, and a kernel that reads nothing that it wrote")
    length = kernel.size("r0_numel")
    need((length or kernel.meta("size_hints", "r0_")) >= _SHORTEST_ROW, f"rows of {_SHORTEST_ROW} elements or more")
    rows = need(_row_accesses(kernel), "accesses along rows")
    lead, lead_start = min(rows, key=lambda row: row[0].item_bytes)
    vector = 16 // lead.item_bytes
    sizes = {symbol(n): 16 * symbol(n) for n in names_in(lead_start) & kernel.signature.keys() if kernel.is_aligned(n)}
    even = length % vector == 0 if length else kernel.is_aligned("r0_numel")
    need(not (even and is_multiple(lead_start.subs(sizes), vector)), "rows that start or end inside a vector")
    # An access whose rows start a whole number of vectors from the lead's is aligned wherever the lead is.
    starts = {a.statement: _start(kernel, a) for a, start in rows if is_multiple(start - lead_start, vector)}

    def align(original: ast.stmt, copy: ast.stmt) -> None:
        if original in starts:
            (call,) = calls(copy, "tl.load", "tl.store")
            first = f"(({starts[original]}) + r0_head) // {vector} * {vector}"
            call.args[0] = expression(f"{text(call.args[0].left)} + ({first} + r0_lane)")  # type: ignore[attr-defined]

    _declare(kernel, _start(kernel, lead), vector)
    for loop in kernel.row_loops():
        loop.iter = expression(f"tl.range(0, r0_numel // {vector} * {vector}, R0_BLOCK)")
    middle = Part("", "r0_head + r0_lane", "r0_lane < r0_middle", adjust=align)
    ends = Part(
        "_ends",
        f"tl.where(r0_lane < {vector}, r0_lane, r0_head + r0_middle + (r0_lane - {vector}))",
        f"((r0_lane >= {vector}) | (r0_lane < r0_head)) & (r0_index < r0_numel)",
        width=2 * vector,
    )
    whole = row_block(kernel)
    if whole:
        correct_means(kernel)
    split_rows(kernel, [middle, ends])
    if whole and length:
        set_row_block(kernel, power_of_two(length // vector * vector))
        kernel.seeds = rows_on_chip(length // vector * vector)
    elif not whole and not kernel.seeds:
        tiles = ((2048, 2), (4096, 4), (2048, 4), (8192, 8), (1024, 1))
        kernel.seeds = [{"XBLOCK": 1, "R0_BLOCK": block, "num_warps": warps} for block, warps in tiles]


def _row_accesses(kernel: Kernel) -> list[tuple[Access, sympy.Expr]]:
    """The accesses at `start + r0_index`, with a start that follows from the row's number alone."""
    found = []
    for access in accesses(kernel):
        start = sympy.expand(index(kernel, access.offset) - symbol("r0_index"))
        plain = "xindex" in names_in(start) and names_in(start) <= {"xindex", *kernel.signature}
        alone = len(calls(access.statement, "tl.load", "tl.store")) == 1
        direct = text(access.call.args[0]) == text(expression(f"{access.pointer} + ({text(access.offset)})"))
        if plain and alone and direct and kernel.is_aligned(access.pointer):
            found.append((access, start))
    return found


def _start(kernel: Kernel, access: Access) -> str:
    """Code for the offset of the row's first element, in terms of `xindex`."""
    along = Shapes(kernel).along("r")

    def at_zero(node: ast.expr) -> ast.expr | str | None:
        if not isinstance(node, ast.Name) or node.id in ("xindex", "tl", *kernel.signature):
            return None
        if node.id in along:
            return "0"
        definition = kernel.definition(node.id)
        return None if definition is None else replaced(expression(text(definition)), at_zero)

    return text(replaced(expression(text(access.offset)), at_zero))


def _declare(kernel: Kernel, start: str, vector: int) -> None:
    (place,) = [n for n, statement in enumerate(kernel.body) if "xindex" in writes(statement)]
    need(
        not any(writes(s) & (reads(expression(start)) | {"r0_numel"}) for s in kernel.body[place + 1 :]), "sizes first"
    )
    kernel.body[place + 1 : place + 1] = statements(
        f"""
        r0_head = ((0 - ({start})) & {vector - 1}).to(tl.int32)
        r0_middle = tl.maximum(r0_numel - r0_head, 0) // {vector} * {vector}
        """
    )
