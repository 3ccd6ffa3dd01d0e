"""One division a row."""

from toolkit.autotune.rewrites.analysis import Shapes, need_float32, need_plain
from toolkit.autotune.rewrites.kernel import Kernel, rewrite
from toolkit.autotune.rewrites.syntax import find, text

# The reciprocal of a subnormal number overflows, so such a divisor is scaled up first.
_TIMES_RECIPROCAL = """
@triton.jit
def times_reciprocal(a, b):
    scale = tl.where(tl.abs(b * 1.0) < 2.0 ** -120, 2.0 ** 32, 1.0)
    return a * (1.0 / (b * scale)) * scale
"""


@rewrite
def row_reciprocal(kernel: Kernel) -> None:
    """Multiplies by one reciprocal a row in place of dividing each element."""
    need_plain(kernel)
    need_float32(kernel)
    shapes = Shapes(kernel)
    for statement, holes in find("$result = $a / $b", list(kernel.walk())):
        result, a, b = holes["result"], holes["a"], holes["b"]
        if frozenset() < shapes.of(b) < shapes.of(a):
            kernel.splice(statement, f"{text(result)} = times_reciprocal({text(a)}, {text(b)})")
            kernel.add_helper(_TIMES_RECIPROCAL)
