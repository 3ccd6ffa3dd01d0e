"""Values that a group of neighbours in a row shares, such as the scales of quantised weights."""

from toolkit.autotune.rewrites.analysis import Shapes, need_whole_rows
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import accesses
from toolkit.autotune.rewrites.syntax import expression, integer, match, reads, renamed, replaced, text


@rewrite
def group_loads(kernel: Kernel) -> None:
    """Loads once what a group of a row shares, where Triton would pass a whole tile of it through shared memory."""
    need_whole_rows(kernel)
    width = need(kernel.size("R0_BLOCK"), "a persistent reduction")
    shapes = Shapes(kernel)
    spread = {}
    for load in accesses(kernel):
        along = reads(load.call) & shapes.along("r") - {"r0_mask"}
        if load.is_store or len(along) != 1 or shapes.of(load.offset) != {"x", "r"}:
            continue
        quotient = match("r0_index // $size", kernel.definition(name := along.pop()))
        size = integer(quotient["size"]) if quotient else None
        if size and 4 <= size < width and size.bit_count() == 1:
            groups = f"tl.arange(0, {width // size})[None, :]"
            narrow = renamed(load.call, {})
            places = {name: groups, "r0_mask": f"{groups} * {size} < r0_numel"}
            replaced(narrow, lambda node: places.get(text(node)))  # noqa: B023
            narrow.keywords = [keyword for keyword in narrow.keywords if keyword.arg != "eviction_policy"]
            wide = f"tl.broadcast_to({text(narrow)}[:, :, None], [XBLOCK, {width // size}, {size}])"
            spread[load.call] = expression(f"tl.reshape({wide}, [XBLOCK, R0_BLOCK])")
    need(spread, "a load that a group of neighbours shares")
    for statement in kernel.body:
        replaced(statement, lambda node: spread.get(node))  # type: ignore[call-overload]
    # Each thread takes one vector of each row, and several rows share what is loaded for all of them.
    warps = min(max(width // 128, 1), 16)
    kernel.seeds = [{"XBLOCK": rows, "num_warps": warps} for rows in (8, 4, 16)]
