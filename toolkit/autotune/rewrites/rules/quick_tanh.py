"""tanh from exp2, with no branch."""

from toolkit.autotune.rewrites.helpers import LOG2_E, RECIPROCAL, ends_in_16_bits, plus_one
from toolkit.autotune.rewrites.kernel import Kernel, need
from toolkit.autotune.rewrites.registry import rewrite
from toolkit.autotune.rewrites.syntax import find, match, text

# Near zero the subtraction cancels, and two terms of the series take over. The relative error is under 3e-6.
_TANH = f"""
@triton.jit
def quick_one_plus_tanh(x):
    return 2.0 * quick_reciprocal(1.0 + tl.exp2(x * {-2 * LOG2_E}))

@triton.jit
def quick_tanh(x):
    return tl.where(tl.abs(x) < 0.0625, x * (1.0 - x * x * {1 / 3}), quick_one_plus_tanh(x) - 1.0)
"""


@rewrite
def quick_tanh(kernel: Kernel) -> None:
    """Computes tanh from exp2 and a reciprocal, with no branch; what that loses is below a 16-bit result."""
    need(kernel.compute_capability, "a GPU that runs PTX")
    harmless = ends_in_16_bits(kernel)
    count = 0
    for statement, holes in find("$result = $sum", list(kernel.walk())):
        other = plus_one(kernel, holes["sum"])
        if other is not None and (inner := match("libdevice.tanh($x)", kernel.resolve(other))) and harmless(statement):
            kernel.splice(statement, f"{text(holes['result'])} = quick_one_plus_tanh({text(inner['x'])})")
            count += 1
    need(count + kernel.replace("libdevice.tanh($x)", "quick_tanh($x)", harmless), "a tanh")
    kernel.add_helper(RECIPROCAL + _TANH)
    kernel.prune()
