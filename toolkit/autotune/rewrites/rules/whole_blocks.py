"""Wide accesses in a pointwise kernel whose size is odd."""

import ast

from toolkit.autotune.rewrites.analysis import need_plain
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import accesses, index, symbol
from toolkit.autotune.rewrites.syntax import expression, find, match, renamed, statements, text


@rewrite
def whole_blocks(kernel: Kernel) -> None:
    """Masks the last block alone: a mask that may end in the middle of a vector makes every access narrow."""
    need_plain(kernel)
    need(kernel.kind == "pointwise" and kernel.tunables == ["XBLOCK"], "a pointwise kernel with one axis")
    lanes = need(match("xoffset + $lanes", kernel.definition("xindex")), "the usual index")["lanes"]
    need(text(lanes).startswith("tl.arange(0, XBLOCK)"), "the usual index")
    mask, _ = need(list(find("xmask = xindex < xnumel", kernel.body)), "a mask")[0]
    dense = [
        a for a in accesses(kernel) if index(kernel, a.offset) == symbol("xindex") and kernel.is_aligned(a.pointer)
    ]
    vector = 16 // min(access.item_bytes for access in need(dense, "a contiguous access"))
    length = kernel.size("xnumel")
    need(length % vector if length else not kernel.is_aligned("xnumel"), "a size that may end inside a vector")
    place = kernel.body.index(mask)
    masked = kernel.body[place:]
    whole = statements("xmask = tl.full([XBLOCK], True, tl.int1)") + [renamed(s, {}) for s in masked[1:]]
    kernel.body[place:] = [ast.If(expression("xnumel - xoffset >= XBLOCK"), whole, masked)]
