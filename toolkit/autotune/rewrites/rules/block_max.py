"""Online softmax with one running maximum a row."""

import ast

from toolkit.autotune.rewrites.analysis import is_row_mask, need_float32, need_whole_rows
from toolkit.autotune.rewrites.helpers import LOG2_E, ROW_MAX
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.syntax import calls, find, match, reads, text, writes

# A term's error grows with its distance from the maximum, while its share of the sum falls far faster.
# So exp2 serves here whatever the output's width.
_FOLD = f"""
@triton.jit
def fold_softmax(top, total, value, mask, axis: tl.constexpr):
    value = tl.where(mask, value, float("-inf"))
    new_top = quick_maximum(top, row_max(value, axis))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    terms = tl.exp2((value - tl.expand_dims(shift, axis)) * {LOG2_E})
    return new_top, total * tl.exp2((top - shift) * {LOG2_E}) + tl.sum(terms, axis)
"""
_BY_LANE = "triton_helpers.online_softmax_combine"
_BY_ROW = "triton_helpers.online_softmax_reduce_scalar_combine"


@rewrite
def block_max(kernel: Kernel) -> None:
    """Keeps one running maximum a row in place of one a lane, so that an element costs one exponential, not two."""
    need_whole_rows(kernel)
    need_float32(kernel)
    steps = [(loop, s) for loop in kernel.row_loops() for s in loop.body if calls(s, _BY_LANE, _BY_ROW)]
    for loop, step in need(steps, "an online softmax"):
        (call,) = calls(step, _BY_LANE, _BY_ROW)
        top, total, value = map(text, call.args[:3])
        if calls(step, _BY_ROW):
            need(match(f"{top}, {total} = $call", step), "an update in place")
            mask, flags = call.args[3], call.args[5:]
        else:
            mask, flags = _drop_lane_code(kernel, loop, step, top, total), call.args[3:]
        need(is_row_mask(mask) and "True" not in map(text, flags[1:]), "a plain mask, and either sign of zero")
        need(not any(reads(s) & {top, total} for s in loop.body if s is not step), "no other use of the running sums")
        for name, start in ((top, "float('-inf')"), (total, "0.0")):
            old = [s for s in kernel.body[: kernel.body.index(loop)] if name in writes(s)]
            need(len(old) == 1 and not reads(old[0]) - {"tl", "float", "XBLOCK", "R0_BLOCK"}, "a constant start")
            kernel.splice(old[0], f"{name} = tl.full([XBLOCK], {start}, tl.float32)")
        kernel.splice(step, f"{top}, {total} = fold_softmax({top}, {total}, {value}, {text(mask)}, 1)")
        # In a row of -inf alone, Inductor counts each element as one.
        (counted,) = ast.parse(f"{total} = tl.where({top} == float('-inf'), r0_numel * 1.0, {total})").body
        kernel.splice(loop, [loop, counted])
    kernel.add_helper(ROW_MAX + _FOLD)
    tiles = ((2048, 2), (4096, 4), (8192, 8), (2048, 1), (8192, 16), (16384, 16), (1024, 1))
    kernel.seeds = [{"XBLOCK": 1, "R0_BLOCK": block, "num_warps": warps} for block, warps in tiles]


def _drop_lane_code(kernel: Kernel, loop: ast.For, step: ast.stmt, top: str, total: str) -> ast.expr:
    """Remove the masked updates and the last reduction over lanes. Returns the mask."""
    results = need(match("$top, $total = $call", step), "two results")
    masks = []
    for name, result in ((top, results["top"]), (total, results["total"])):
        updates = list(find(f"{name} = tl.where($mask, {text(result)}, {name})", loop.body))
        update, holes = need(updates, "masked updates")[0]
        kernel.splice(update, [])
        masks.append(holes["mask"])
    need(text(masks[0]) == text(masks[1]) and not reads(kernel.function) & writes(step), "one mask")
    ends = [s for s in kernel.body if s is not loop and reads(s) & {top, total}]
    need(len(ends) == 1, "one use after the loop")
    holes = need(match("$top, $total = $call", ends[0]), "two results")
    need(text(holes["call"]).startswith(f"triton_helpers.online_softmax_reduce({top}, {total}, 1"), "a reduction")
    kernel.splice(ends[0], f"{text(holes['top'])} = {top}\n{text(holes['total'])} = {total}")
    return masks[0]
