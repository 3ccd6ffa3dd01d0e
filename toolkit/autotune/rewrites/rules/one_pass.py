"""A row that fits in registers is read once."""

import ast

from toolkit.autotune.rewrites.analysis import need_whole_rows
from toolkit.autotune.rewrites.helpers import ROW_MAX
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.lanes import set_row_block
from toolkit.autotune.rewrites.memory import accesses, index, names_in, reads_back
from toolkit.autotune.rewrites.moments import correct_means, moments
from toolkit.autotune.rewrites.seeds import power_of_two, powers, rows_on_chip
from toolkit.autotune.rewrites.syntax import calls, find, replaced, statements, text
from toolkit.autotune.rewrites.welford import welfords

_LONGEST_ROW = 32768  # in float32, half the registers of a multiprocessor


@rewrite
def one_pass(kernel: Kernel) -> None:
    """Keeps each row in registers, so that it is read once and what the passes share is computed once."""
    need_whole_rows(kernel)
    need(len(kernel.row_loops()) > 1, "several passes over a row")
    length = need(kernel.size("r0_numel"), "rows of a fixed length")
    need(length <= _LONGEST_ROW, f"rows of at most {_LONGEST_ROW} elements")
    need(not reads_back(kernel), "a kernel that reads nothing that it wrote")
    need("triton_helpers.online_softmax" not in text(kernel.function), "block_max first")
    _plain_softmax(kernel)
    _plain_variance(kernel)
    for loop in kernel.row_loops():
        kernel.splice(loop, statements("r0_offset = 0") + loop.body)
    correct_means(kernel)
    _load_once(kernel)
    kernel.prune()
    width = power_of_two(length)
    set_row_block(kernel, width)
    kernel.axes["XBLOCK"] = powers(1, min(64, _LONGEST_ROW // width))
    kernel.seeds = rows_on_chip(width)


def _plain_softmax(kernel: Kernel) -> None:
    # The exponential is spelled as in the later pass, so that the compiler computes it once.
    form = "$top, $total = fold_softmax($top, $total, $value, $mask, 1)"
    for loop in kernel.row_loops():
        for step, holes in find(form, loop.body):
            top, total, value, mask = (text(holes[key]) for key in ("top", "total", "value", "mask"))
            kernel.add_helper(ROW_MAX)
            kernel.splice(
                step,
                f"""
                {top} = row_max(tl.where({mask}, {value}, float("-inf")), 1)
                {total}_terms = libdevice.exp({value} - {top}[:, None])
                {total} = tl.sum(tl.where({mask}, {total}_terms, 0.0), 1)
                """,
            )


def _plain_variance(kernel: Kernel) -> None:
    for found in welfords(kernel):
        mean, m2, count = found.results
        for statement in (*found.updates, found.end):
            kernel.splice(statement, [])
        lines = moments(mean, m2, found.value, found.mask, "r0_numel")
        kernel.splice(found.step, "\n".join([*lines, f"{count} = tl.zeros([XBLOCK], tl.float32) + r0_numel"]))


def _load_once(kernel: Kernel) -> None:
    seen: dict[tuple[object, ...], str] = {}
    for load in (access for access in accesses(kernel) if not access.is_store):
        offset, call = index(kernel, load.offset), load.call
        rest = [text(a) for a in call.args[1:]] + [text(k) for k in call.keywords if k.arg != "eviction_policy"]
        # Temporaries are assigned once, and the indices are the same in each pass, so equal text is an equal load.
        key = (load.pointer, offset, *rest)
        if "r0_index" not in names_in(offset) or len(calls(load.statement, "tl.load")) > 1:
            continue
        if key not in seen:
            seen[key] = f"row{len(seen)}"
            if "xindex" in names_in(offset):
                load.set_option("eviction_policy", None)
            kernel.splice(load.statement, [*statements(f"{seen[key]} = {text(call)}"), load.statement])
        _use(load.statement, call, seen[key])


def _use(statement: ast.stmt, call: ast.Call, name: str) -> None:
    replaced(statement, lambda node: name if node is call else None)
