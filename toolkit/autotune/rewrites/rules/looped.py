"""A short reduction as a loop."""

import ast

from toolkit.autotune.rewrites.analysis import Shapes, has_tail, need_whole_rows, reduced_axis
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.lanes import need_independent_lanes
from toolkit.autotune.rewrites.memory import accesses, index, names_in, symbol
from toolkit.autotune.rewrites.seeds import powers
from toolkit.autotune.rewrites.syntax import callee, calls, find, reads, statements, text, writes

# Each reduction's identity and its step.
_FOLDS = {
    "tl.sum": ("0", "{} + {}"),
    "triton_helpers.max2": ("float('-inf')", "triton_helpers.maximum({}, {})"),
    "triton_helpers.min2": ("float('inf')", "triton_helpers.minimum({}, {})"),
}


@rewrite
def looped(kernel: Kernel) -> None:
    """Walks a short, strided reduction in a loop, so that threads lie along memory and never exchange partial sums."""
    need_whole_rows(kernel)
    width = need(kernel.size("R0_BLOCK"), "a persistent reduction")
    kernel.prune()
    need_independent_lanes(kernel)
    shapes, everything = Shapes(kernel), accesses(kernel)
    along = shapes.along("r")
    strided = [a for a in everything if shapes.of(a.offset) == {"x", "r"} and _is_strided(kernel, a.offset, along)]
    need(strided, "a load whose neighbours in memory belong to other rows")
    need(not any(a.is_store and reads(a.call) & along for a in everything), "no stores along the row")
    ends = [s for s in kernel.body if any(reduced_axis(call) for call in calls(s))]
    later = kernel.downstream(set().union(*map(writes, need(ends, "a reduction"))))
    need(not later & along, "reductions that do not depend on one another")
    inside = [s for s in kernel.body if s not in ends and (reads(s) | writes(s)) & along]
    after = [s for s in kernel.body if s not in inside and (writes(s) & later or _must_wait(s, later))]
    first_store = next(a.statement for a in everything if a.is_store)
    rest = kernel.body[kernel.body.index(first_store) :]
    need(not any(calls(s, "tl.load") for s in rest), "all loads ahead of the stores")
    before = [s for s in kernel.body if s not in inside + after and writes(s) != {"R0_BLOCK"}]

    (loop,) = statements("for r0_offset in tl.range(0, r0_numel, R0_BLOCK, loop_unroll_factor=R0_UNROLL): pass")
    assert isinstance(loop, ast.For)
    loop.body = inside
    for number, statement in enumerate(ends):
        (call,) = [call for call in calls(statement) if reduced_axis(call)]
        start, step = need(_FOLDS.get(callee(call)), f"a step for {callee(call)}")
        need(text(statement).endswith(".to(tl.float32)"), "a reduction in float32")
        before += statements(f"partial{number} = tl.full([XBLOCK, R0_BLOCK], {start}, tl.float32)")
        loop.body += statements(f"partial{number} = " + step.format(f"partial{number}", text(call.args[0])))
        call.args[0] = ast.Name(f"partial{number}", ast.Load())
    # Inductor masks the lanes up to the next power of two, and no block is wider than that.
    need(has_tail(kernel) or kernel.size("r0_numel") == width, "masked rows")
    kernel.body[:] = [*statements(f"tl.static_assert(R0_BLOCK <= {width})"), *before, loop, *after]
    ((old, _),) = find("r0_index = $lanes", loop.body)
    kernel.splice(old, "r0_index = r0_offset + tl.arange(0, R0_BLOCK)[None, :]")
    kernel.add_tunable("R0_BLOCK", powers(1, min(width, 16)))
    kernel.add_tunable("R0_UNROLL", (1, 2, 4))
    kernel.axes["XBLOCK"] = powers(64, 4096)
    tiles = ((1024, 4, 4), (1024, 1, 4), (512, 4, 2), (2048, 2, 4), (256, 4, 1))
    kernel.seeds = [{"XBLOCK": x, "R0_BLOCK": 1, "R0_UNROLL": n, "num_warps": warps} for x, n, warps in tiles]


def _must_wait(statement: ast.stmt, later: set[str]) -> bool:
    return bool(reads(statement) & later or calls(statement, "tl.store", "tl.debug_barrier"))


def _is_strided(kernel: Kernel, offset: ast.expr, along: set[str]) -> bool:
    return bool(names_in(index(kernel, offset) - symbol("r0_index")) & along)
