"""Triton functions that several rewrites add to a module, and the test for where rougher arithmetic is harmless."""

import ast
from collections.abc import Callable

from toolkit.autotune.rewrites.analysis import need_float32
from toolkit.autotune.rewrites.kernel import Kernel, need
from toolkit.autotune.rewrites.memory import accesses
from toolkit.autotune.rewrites.syntax import calls, match, reads, writes

LOG2_E = 1.4426950408889634

ROW_MAX = """
@triton.jit
def quick_maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

@triton.jit
def row_max(x, axis: tl.constexpr):
    return tl.reduce(x, axis, quick_maximum)
"""

# Within one unit in the last place, but for results under 2 ** -126, which become zero.
RECIPROCAL = """
@triton.jit
def quick_reciprocal(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)
"""


def ends_in_16_bits(kernel: Kernel) -> Callable[[ast.stmt], bool]:
    """A test for statements whose results reach memory only as 16-bit floats, where float32's last bits are lost."""
    need_float32(kernel)
    # Inductor turns this off under `emulate_precision_casts`, with which the user asks for eager's own roundings.
    need(kernel.meta("triton_meta", "enable_fp_fusion") is not False, "a compilation without emulate_precision_casts")
    everything = accesses(kernel)
    exact = [access.call for access in everything if access.is_store and access.dtype not in ("bf16", "fp16")]
    atomics = [call for s in kernel.body for call in calls(s) if "atomic" in ast.unparse(call.func)]
    sensitive = kernel.upstream(set().union(*map(reads, [*exact, *atomics, *(a.offset for a in everything)])))
    return lambda statement: bool(writes(statement)) and not writes(statement) & sensitive


def plus_one(kernel: Kernel, node: ast.expr) -> ast.expr | None:
    """`x`, where the node is `x + 1.0` or `1.0 + x`."""
    if holes := match("$a + $b", node):
        for one, other in ("ab", "ba"):
            constant = kernel.resolve(holes[one])
            if any(match(form, constant) is not None for form in ("1.0", "tl.full($shape, 1.0, tl.float32)")):
                return holes[other]
    return None
