"""Welford's running variance with no division an element."""

from toolkit.autotune.rewrites.analysis import need_whole_rows
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.welford import count_by_turns, welfords


@rewrite
def shared_count(kernel: Kernel) -> None:
    """Divides once a turn of the loop in a running variance, not once an element: all lanes have the same count."""
    need_whole_rows(kernel)
    for found in need(welfords(kernel), "a running variance"):
        count_by_turns(kernel, found, found.mask)
        mean, m2, count = found.results
        kernel.splice(
            found.end,
            f"""
            {mean}, {m2} = merge_moments({found.state[0]}, {found.state[1]}, r0_base, r0_numel, 1)
            {count} = tl.zeros([XBLOCK], tl.float32) + r0_numel
            """,
        )
    kernel.prune()
    tiles = ((1, 2048, 4), (2, 2048, 16), (4, 2048, 32), (2, 4096, 16), (1, 1024, 4), (4, 4096, 32))
    kernel.seeds = [{"XBLOCK": x, "R0_BLOCK": block, "num_warps": warps} for x, block, warps in tiles]
