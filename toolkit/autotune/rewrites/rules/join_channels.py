"""Statistics of groups of channels, where the channels lie last in memory."""

import ast

import sympy

from toolkit.autotune.rewrites.analysis import Shapes, is_row_mask, need_whole_rows
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import Access, Quotient, Remainder, accesses, index, names_in, symbol
from toolkit.autotune.rewrites.moments import moments
from toolkit.autotune.rewrites.seeds import power_of_two, powers
from toolkit.autotune.rewrites.syntax import expression, find, integer, reads, replaced, statements, text, writes
from toolkit.autotune.rewrites.welford import count_by_turns, welfords

_X, _R = symbol("xindex"), symbol("r0_index")


@rewrite
def join_channels(kernel: Kernel) -> None:
    """Reads the channels of neighbouring groups as one run of memory, in wide loads, and parts them at the end."""
    need_whole_rows(kernel)
    need(len(welfords(kernel)) == len(kernel.row_loops()) == 1, "one loop, with one running variance")
    (found,) = welfords(kernel)
    loop = found.loop
    channels = _divisor("$name = r0_index % $size", loop.body)
    groups = _divisor("$name = xindex % $size", kernel.body)
    rows, length = need(kernel.size("xnumel"), "fixed sizes"), need(kernel.size("r0_numel"), "fixed sizes")
    need(length % channels == 0 and rows % groups == 0 and groups % 2 == 0, "whole groups, in pairs")
    need(channels <= 128, "short runs of channels")
    inside = [access for access in accesses(kernel) if access.statement in loop.body]
    for access in need(inside, "a load"):
        _need_run(kernel, access, channels, groups)
        # XBLOCK divides the number of groups, so a block's channels follow one another from its first group's.
        access.move_to(text(_at_first_group(kernel, access.offset, channels, groups)) + " + xchannel")
        access.call.args[1] = expression("r0_mask")
    count_by_turns(kernel, found, "r0_mask")
    pixels, (mean, m2, count) = length // channels, found.results
    loop.iter = expression(f"tl.range(0, {pixels}, R0_BLOCK)")
    ((old, _),) = find("r0_mask = $mask", loop.body)
    kernel.splice(old, f"r0_mask = (r0_index < {pixels}) & (xchannel < XBLOCK * {channels})")
    lines = [
        f"{mean}_each, {m2}_each = merge_moments({found.state[0]}, {found.state[1]}, r0_base, {pixels}, 1)",
        f"xmember = tl.arange(0, XLANES)[None, :] // {channels} == tl.arange(0, XBLOCK)[:, None]",
        *moments(mean, m2, f"{mean}_each[None, :]", "xmember", str(length), f"{pixels}.0", f"{m2}_each[None, :]"),
        f"{count} = tl.zeros([XBLOCK], tl.float32) + r0_numel",
    ]
    kernel.splice(found.end, "\n".join(lines))
    kernel.prune()
    need(not (reads(loop) - writes(loop)) & Shapes(kernel).along("x"), "a loop that uses nothing else of its row")
    later = reads(ast.Module(kernel.body[kernel.body.index(loop) + 1 :], []))
    need(later & writes(loop) <= set(found.state), "no other reduction")
    addressing = [access.statement for access in inside]
    values = [s for s in loop.body if s not in addressing and writes(s) != {"r0_mask"}]
    need(not any("r0_index" in reads(s) for s in values), "indices in addresses alone")
    for statement in [loop, *(s for s in kernel.body if writes(s) & set(found.state) and s is not loop)]:
        replaced(statement, lambda node: "[XLANES, R0_BLOCK]" if text(node) == "[XBLOCK, R0_BLOCK]" else None)
    most = min(groups & -groups, 32)
    kernel.body[:0] = statements(
        f"""
        tl.static_assert({most} % XBLOCK == 0)
        XLANES: tl.constexpr = XBLOCK * {power_of_two(channels)}
        xchannel = tl.arange(0, XLANES)[:, None]
        """
    )
    kernel.axes.update(XBLOCK=powers(1, most), R0_BLOCK=powers(16, 2048))
    tiles = ((4, 16384, 32), (4, 8192, 16), (2, 8192, 16), (4, 16384, 16), (2, 4096, 8), (1, 4096, 8))
    lanes = power_of_two(channels)
    kernel.seeds = [{"XBLOCK": x, "R0_BLOCK": tile // (x * lanes), "num_warps": warps} for x, tile, warps in tiles]


def _divisor(pattern: str, block: list[ast.stmt]) -> int:
    sizes = {integer(holes["size"]) for _, holes in find(pattern, block)}
    return need(len(sizes) == 1 and sizes.pop(), "rows made of runs of a fixed length")


def _need_run(kernel: Kernel, access: Access, channels: int, groups: int) -> None:
    """Decline all but a load at `channel + channels * group`, plus terms in the pixel and the image."""
    need(not access.is_store and is_row_mask(access.call.args[1]), "plain loads alone")
    rest = sympy.expand(index(kernel, access.offset) - Remainder(_R, channels) - channels * Remainder(_X, groups))
    rest = rest.xreplace({Quotient(_R, channels): symbol("pixel"), Quotient(_X, groups): symbol("image")})
    need(names_in(rest) <= {"pixel", "image"}, "groups that lie side by side")


def _at_first_group(kernel: Kernel, offset: ast.expr, channels: int, groups: int) -> ast.expr:
    """The offset of the block's first channel, with `r0_index` now counting pixels."""
    parts = {
        f"r0_index % {channels}": "0",
        f"r0_index // {channels}": "r0_index",
        f"xindex % {groups}": f"xoffset % {groups} // XBLOCK * XBLOCK",
        f"xindex // {groups}": f"xoffset // {groups}",
    }

    def change(node: ast.expr) -> str | None:
        if not isinstance(node, ast.Name):
            return None
        return need(parts.get(text(kernel.definition(node.id) or node)), "plain indices")

    return replaced(expression(text(offset)), change)
