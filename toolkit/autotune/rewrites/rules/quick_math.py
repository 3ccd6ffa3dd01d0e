"""exp, sigmoid, tanh and erf from the GPU's exp2 and reciprocal, where the result is stored in 16 bits."""

import ast
from collections.abc import Callable, Iterator

from toolkit.autotune.rewrites.helpers import LOG2_E, RECIPROCAL, ends_in_16_bits, plus_one
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.syntax import find, match, text

# 1 / (1 + exp(x)). The divisor is quartered, since the reciprocal of one over 2 ** 126 would become zero.
_LOGISTIC = f"""
@triton.jit
def quick_logistic(x):
    return 0.25 * quick_reciprocal(0.25 + tl.exp2(x * {LOG2_E} - 2.0))
"""

# Near zero the subtraction cancels, and two terms of the series take over. The relative error is under 3e-6.
_TANH = f"""
@triton.jit
def quick_one_plus_tanh(x):
    return 2.0 * quick_reciprocal(1.0 + tl.exp2(x * {-2 * LOG2_E}))

@triton.jit
def quick_tanh(x):
    return tl.where(tl.abs(x) < 0.0625, x * (1.0 - x * x * {1 / 3}), quick_one_plus_tanh(x) - 1.0)
"""

# A weighted minimax fit of log2(erfc(t)) on [0, 4], which keeps falling beyond. The absolute error of erfc is under
# 1e-6, and its relative error under 1e-4, so GELU's negative tail is closer than from 1 + erf in float32.
_ONE_PLUS_ERF = """
@triton.jit
def quick_one_plus_erf(x):
    t = tl.abs(x)
    p = ((-6.59434573e-06 * t + 7.49003794e-05) * t - 6.52507177e-05) * t - 0.00358784461
    p = (((p * t + 0.0312779481) * t - 0.150198988) * t - 0.917961422) * t - 1.62794852
    tail = tl.exp2(p * t)
    return tl.where(x < 0, tail, 2.0 - tail)
"""


@rewrite
def quick_exp(kernel: Kernel) -> None:
    """Computes exp as exp2 of a product, in two instructions for eight; what that loses is below a 16-bit result."""
    need(kernel.replace("libdevice.exp($x)", f"tl.exp2($x * {LOG2_E})", ends_in_16_bits(kernel)), "an exponential")


@rewrite
def quick_sigmoid(kernel: Kernel) -> None:
    """Computes a sigmoid from exp2 and a reciprocal: its divisor is never small, so it needs no range checks."""
    need(kernel.compute_capability, "a GPU that runs PTX")
    harmless = ends_in_16_bits(kernel)
    count = 0
    for statement, result, factor, exponent in sigmoids(kernel):
        if harmless(statement):
            kernel.splice(statement, f"{result} = {factor}quick_logistic({exponent})")
            count += 1
    need(count, "a sigmoid")
    kernel.add_helper(RECIPROCAL + _LOGISTIC)
    kernel.prune()


def sigmoids(kernel: Kernel) -> Iterator[tuple[ast.stmt, str, str, str]]:
    """Each `result = factor / (1 + exp(exponent))`. The factor is empty, or ends with its multiplication sign."""
    for statement, holes in find("$result = tl.sigmoid($x)", list(kernel.walk())):
        yield statement, text(holes["result"]), "", f"-({text(holes['x'])}).to(tl.float32)"
    for statement, holes in find("$result = $a / $b", list(kernel.walk())):
        other = plus_one(kernel, kernel.resolve(holes["b"]))
        if other is not None and (power := match("libdevice.exp($x)", kernel.resolve(other))):
            yield statement, text(holes["result"]), f"({text(holes['a'])}) * ", text(power["x"])


@rewrite
def quick_tanh(kernel: Kernel) -> None:
    """Computes tanh from exp2 and a reciprocal, with no branch; what that loses is below a 16-bit result."""
    need(kernel.compute_capability, "a GPU that runs PTX")
    harmless = ends_in_16_bits(kernel)
    count = _replace_one_plus(kernel, "tanh", harmless)
    need(count + kernel.replace("libdevice.tanh($x)", "quick_tanh($x)", harmless), "a tanh")
    kernel.add_helper(RECIPROCAL + _TANH)
    kernel.prune()


@rewrite
def quick_erf(kernel: Kernel) -> None:
    """Computes GELU's 1 + erf from exp2 of one polynomial, where the library chooses between two for each element."""
    need(_replace_one_plus(kernel, "erf", ends_in_16_bits(kernel)), "1 + erf")
    kernel.add_helper(_ONE_PLUS_ERF)
    kernel.prune()


def _replace_one_plus(kernel: Kernel, name: str, harmless: Callable[[ast.stmt], bool]) -> int:
    """Call the helper `quick_one_plus_<name>` for each `1 + name(x)`. Returns how many there were."""
    count = 0
    for statement, holes in find("$result = $sum", list(kernel.walk())):
        other = plus_one(kernel, holes["sum"])
        if other and (inner := match(f"libdevice.{name}($x)", kernel.resolve(other))) and harmless(statement):
            kernel.splice(statement, f"{text(holes['result'])} = quick_one_plus_{name}({text(inner['x'])})")
            count += 1
    return count
