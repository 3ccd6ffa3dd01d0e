"""Rows whose length is far from a power of two, with few idle lanes."""

from toolkit.autotune.rewrites.analysis import has_tail, need_plain
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.lanes import Part, need_independent_lanes, row_block, set_row_block, split_rows
from toolkit.autotune.rewrites.memory import reads_back
from toolkit.autotune.rewrites.moments import correct_means
from toolkit.autotune.rewrites.seeds import power_of_two

_NARROWEST_PIECE = 16


@rewrite
def row_pieces(kernel: Kernel) -> None:
    """Holds a row as several short pieces, not padded to a power of two, so that few lanes and registers are idle."""
    need_plain(kernel)
    kernel.prune()
    need_independent_lanes(kernel)
    length = need(kernel.size("r0_numel"), "rows of a fixed length")
    padded = power_of_two(length)
    need(row_block(kernel) == padded and has_tail(kernel), "rows that are held whole, and padded")
    need(not reads_back(kernel), "a kernel that reads nothing that it wrote")
    width = padded // 8
    need(width >= _NARROWEST_PIECE, f"rows of over {4 * _NARROWEST_PIECE} elements")
    count = -(-length // width)
    need(count < 8, "an eighth or more of the lanes to be idle")
    if count == 6:
        count, width = 3, 2 * width
    masks = ["tl.full([1, R0_BLOCK], True, tl.int1)"] * (length // width) + ["r0_index < r0_numel"]
    parts = [Part(f"_{n}" if n else "", f"{n * width} + r0_lane", masks[n]) for n in range(count)]
    correct_means(kernel)
    split_rows(kernel, parts)
    set_row_block(kernel, width)
    if "RSPLIT_SIZE" not in kernel.tunables:  # a thread should hold one or two vectors of each piece
        tiles = [(8, 1), (8, 2), (8, 4), (4, 2), (16, 1), (4, 4)]
        warps = [(each, min(32, max(least, width // (32 * each)))) for each, least in tiles]
        kernel.seeds = [{"XBLOCK": max(1, 32 * n * each // width), "num_warps": n} for each, n in warps]
