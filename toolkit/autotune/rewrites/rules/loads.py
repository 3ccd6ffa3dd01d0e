"""Rewrites that change when data is loaded, or how long it stays in the cache."""

import ast

from toolkit.autotune.rewrites.analysis import Shapes, need_plain
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import accesses, index, names_in, reads_back
from toolkit.autotune.rewrites.syntax import reads, text, writes


@rewrite
def evict_first(kernel: Kernel) -> None:
    """Marks the last read of streamed data as the first to leave the cache, so that it pushes nothing else out."""
    need_plain(kernel)
    shapes = Shapes(kernel)
    loads = [access for access in accesses(kernel) if not access.is_store]
    every_axis = frozenset().union(*shapes.names.values())
    last = {}
    for load in loads:
        offset = index(kernel, load.offset)
        # A remainder or a quotient reads some elements twice, and a gather may.
        once = offset.is_polynomial() or "r0_lane" in names_in(offset)
        if shapes.of(load.offset) == every_axis and once and not any(n.startswith("tmp") for n in names_in(offset)):
            last[load.pointer] = load
    for load in need([load for load in last.values() if "evict_first" not in text(load.call)], "a streamed load"):
        load.set_option("eviction_policy", "evict_first")


@rewrite
def hoist_loads(kernel: Kernel) -> None:
    """Loads a weight once ahead of a loop over rows; the compiler cannot, as a store in the loop might change it."""
    need_plain(kernel)
    need(not kernel.meta("inductor_meta", "mutated_arg_names"), "inputs that no store changes")
    loops = [s for s in kernel.body if isinstance(s, ast.For) and s not in kernel.row_loops()]
    for loop in need(loops, "a loop over rows"):
        for load in accesses(kernel):
            steady = load.statement in loop.body and not reads(load.statement) & writes(loop)
            once = all(kernel.definition(name) for name in writes(load.statement))
            if steady and once and load.pointer.startswith("in_ptr"):
                kernel.splice(load.statement, [])
                kernel.splice(loop, [load.statement, loop])


@rewrite
def prefetch(kernel: Kernel) -> None:
    """Starts the loads of later turns of the loop early, which hides the wait for memory where programs are few."""
    need_plain(kernel)
    need(not reads_back(kernel), "a kernel that reads nothing that it wrote")
    for loop in need(kernel.row_loops(), "a loop over the row"):
        need(isinstance(loop.iter, ast.Call) and not loop.iter.keywords, "a plain loop")
        assert isinstance(loop.iter, ast.Call)
        loop.iter.func = ast.parse("tl.range", mode="eval").body
        loop.iter.keywords = [ast.keyword("num_stages", ast.Name("R0_STAGES", ast.Load()))]
    kernel.add_tunable("R0_STAGES", (3, 2, 4))
