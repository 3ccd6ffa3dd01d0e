"""sigmoid and SiLU with no division."""

import ast
from collections.abc import Iterator

from toolkit.autotune.rewrites.helpers import LOG2_E, RECIPROCAL, ends_in_16_bits, plus_one
from toolkit.autotune.rewrites.kernel import Kernel, need
from toolkit.autotune.rewrites.registry import rewrite
from toolkit.autotune.rewrites.syntax import find, match, text

# 1 / (1 + exp(x)). The divisor is quartered, since the reciprocal of one over 2 ** 126 would become zero.
_LOGISTIC = f"""
@triton.jit
def quick_logistic(x):
    return 0.25 * quick_reciprocal(0.25 + tl.exp2(x * {LOG2_E} - 2.0))
"""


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
