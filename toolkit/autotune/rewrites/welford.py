"""Finding Inductor's running mean and variance."""

import ast
from dataclasses import dataclass

from toolkit.autotune.rewrites.analysis import is_row_mask
from toolkit.autotune.rewrites.kernel import Kernel, need
from toolkit.autotune.rewrites.moments import moments
from toolkit.autotune.rewrites.syntax import calls, find, match, reads, text, writes


@dataclass(frozen=True)
class Welford:
    """One reduction: `step` and `updates` are in `loop`, and `end` merges the lanes into the three `results`."""

    loop: ast.For
    step: ast.stmt
    updates: list[ast.stmt]
    end: ast.stmt
    value: str
    mask: str
    state: tuple[str, ...]  # mean, sum of squared deviations, count
    results: tuple[str, ...]


def welfords(kernel: Kernel) -> list[Welford]:
    """Each Welford reduction of single elements. Declines a kernel that has one in an unknown form."""
    steps = [(loop, s) for loop in kernel.row_loops() for s in loop.body if calls(s, "triton_helpers.welford_reduce")]
    return [_read(kernel, loop, step) for loop, step in steps]


def _read(kernel: Kernel, loop: ast.For, step: ast.stmt) -> Welford:
    form = "$a, $b, $c = triton_helpers.welford_reduce($value, $mean, $m2, $count, roffset == 0)"
    holes = {key: text(node) for key, node in need(match(form, step), "Welford's usual step").items()}
    state = holes["mean"], holes["m2"], holes["count"]
    updates, masks = [], set()
    for name, new in zip(state, "abc", strict=True):
        found = list(find(f"{name} = tl.where($mask, {holes[new]}, {name})", loop.body))
        update, mask = need(found, "masked updates")[0]
        need(is_row_mask(mask["mask"]), "a plain mask")
        need(list(find(f"{name} = tl.zeros([XBLOCK, R0_BLOCK], tl.float32)", kernel.body)), "sums in float32")
        updates.append(update)
        masks.add(text(mask["mask"]))
    ends = list(find(f"$a, $b, $c = triton_helpers.welford({', '.join(state)}, 1)", kernel.body))
    end, results = need(ends, "Welford's usual end")[0]
    others = [s for s in kernel.walk() if s not in (loop, step, end, *updates)]
    need(len(masks) == 1 and not any(reads(s) & {*state, *writes(step)} for s in others), "no other use of the sums")
    return Welford(loop, step, updates, end, holes["value"], masks.pop(), state, tuple(text(results[k]) for k in "abc"))


_MERGE = """
@triton.jit
def merge_moments(means, m2s, lane, length, axis: tl.constexpr):
    count = ((length - lane + (lane.shape[1] - 1)) // lane.shape[1]).to(tl.float32)
    {}
    return mean, m2
""".format("\n    ".join(moments("mean", "m2", "means", "count > 0", "length", "count", "m2s")))


def count_by_turns(kernel: Kernel, found: Welford, mask: str) -> None:
    """Drop the lanes' own counts, and define `merge_moments`, which the caller puts in the place of `found.end`.

    A lane is masked only in the last turn of the loop, or in all, so its count is the number of turns.
    """
    mean, m2, count = found.state
    for update in found.updates:
        kernel.splice(update, [])
    kernel.splice(
        found.step,
        f"""
        {mean}_gap = tl.where({mask}, {found.value} - {mean}, 0.0)
        {count}_share = 1.0 / (r0_offset // R0_BLOCK + 1)
        {mean} = {mean} + {mean}_gap * {count}_share
        {m2} = {m2} + {mean}_gap * ({mean}_gap * (1.0 - {count}_share))
        """,
    )
    kernel.add_helper(_MERGE)
