"""A scan along a strided axis, in which each thread takes a run of consecutive steps."""

import ast

from toolkit.autotune.rewrites.analysis import Shapes, need_whole_rows
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import accesses, index, names_in, symbol
from toolkit.autotune.rewrites.rules.loads import prefetch
from toolkit.autotune.rewrites.syntax import calls, expression, find, integer, text

# A scan of the runs' totals also carries the total of the runs before each, and a flag for whether there are any.
_HELPERS = """
@triton.jit
def {combine}_and_before({a}, {a_before}, a_flag, {b}, {b_before}, b_flag):
    {total} = {combine}({a}, {b})
    {before} = {combine}({a}, {b_before})
    return {total}, {before_or_a}, a_flag | 1

@triton.jit
def {combine}_in_runs({a}, RUNS: tl.constexpr):
    ROWS: tl.constexpr = a0.shape[0]
    STEPS: tl.constexpr = a0.shape[1] // RUNS
    {a}, = tl.associative_scan(({a_in_runs},), 1, {combine})
    is_last = tl.arange(0, STEPS)[None, :, None] == STEPS - 1
    {total}, = {last_of_a},
    flag = tl.zeros([ROWS, 1, RUNS], tl.int32)
    {total}, {before}, flag = tl.associative_scan(({total}, {total}, flag), 2, {combine}_and_before)
    {b} = {combine}({before}, {a})
    is_first = tl.arange(0, RUNS)[None, None, :] == 0
    return {results},
"""
_PARTS = {
    **{name: name + "#" for name in ("a", "b", "a_before", "b_before", "total", "before")},
    "before_or_a": "tl.where(b_flag != 0, before#, a#)",
    "a_in_runs": "tl.reshape(a#, [ROWS, STEPS, RUNS])",
    "last_of_a": "triton_helpers.select_one(a#, is_last, dim=1, keep_dims=True)",
    "results": "tl.reshape(tl.where(is_first, a#, b#), [ROWS, STEPS * RUNS])",
}


@rewrite
def scan_in_runs(kernel: Kernel) -> None:
    """Gives each thread consecutive steps of a strided scan, so that threads exchange one total and not every step."""
    scans = need(calls(kernel.function, "tl.associative_scan"), "a scan")
    others = Kernel(kernel.source(), kernel.function.name)
    others.replace("tl.associative_scan($values, 1, $combine)", "$values")
    others.replace("triton_helpers.select_one($value, rbase == RBLOCK - 1, dim=-1, keep_dims=True)", "$value")
    need_whole_rows(others)
    prefetch(others)  # it declines what cannot be loaded early
    shapes = Shapes(kernel)
    offsets = [index(kernel, a.offset) for a in accesses(kernel) if shapes.of(a.offset) == {"x", "r"}]
    is_along_memory = [not names_in(offset - symbol("r0_index")) & shapes.along("r") for offset in offsets]
    need(offsets and not any(is_along_memory), "steps that lie apart in memory")

    for scan in scans:
        values, axis, combine = scan.args
        assert isinstance(values, ast.Tuple) and integer(axis) == 1
        count = range(len(values.elts))
        parts = {name: ", ".join(part.replace("#", str(k)) for k in count) for name, part in _PARTS.items()}
        kernel.add_helper(_HELPERS.format(combine=text(combine), **parts))
        scan.func, scan.args = expression(f"{text(combine)}_in_runs"), [*values.elts, expression("R0_RUNS")]
    # Triton deals a block's steps to the threads in turn, so a thread's run is at every R0_RUNS-th place.
    ((base, _),) = find("r0_base = tl.arange(0, R0_BLOCK)[None, :]", kernel.body)
    kernel.splice(
        base,
        "r0_place = tl.arange(0, R0_BLOCK)[None, :]\n"
        "r0_base = r0_place % R0_RUNS * (R0_BLOCK // R0_RUNS) + r0_place // R0_RUNS",
    )
    for loop in kernel.row_loops():
        loop.iter = expression("tl.range(0, r0_numel, R0_BLOCK, num_stages=R0_STAGES)")
    kernel.add_tunable("R0_RUNS", (4, 2, 8))
    kernel.add_tunable("R0_STAGES", (5, 3, 4))
    # Between warps, even the totals would go through shared memory.
    kernel.axes |= {"XBLOCK": (16, 32, 64), "R0_BLOCK": (16, 32, 64), "num_warps": (1,)}
    tiles = ((64, 32, 4, 5), (32, 32, 8, 4), (64, 32, 4, 3), (32, 32, 4, 4))
    kernel.seeds = [{"XBLOCK": x, "R0_BLOCK": r, "R0_RUNS": n, "R0_STAGES": s, "num_warps": 1} for x, r, n, s in tiles]
