"""The GPU's approximate instructions, which the tuner tries only when it is asked to."""

from toolkit.autotune.rewrites.analysis import Shapes, need_float32
from toolkit.autotune.rewrites.helpers import LOG2_E, RECIPROCAL
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.rules.quick_math import sigmoids
from toolkit.autotune.rewrites.syntax import find, text


def _instruction(name: str, opcode: str) -> str:
    call = f'tl.inline_asm_elementwise("{opcode} $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)'
    return f"@triton.jit\ndef {name}(x):\n    return {call}\n"


def _need_gpu(kernel: Kernel) -> None:
    need_float32(kernel)
    need(kernel.compute_capability >= 75, "tanh.approx, which came with sm_75")


@rewrite(approximate=True)
def approx_tanh(kernel: Kernel) -> None:
    """Computes tanh with the one instruction tanh.approx, which is good to 11 bits."""
    _need_gpu(kernel)
    need(kernel.replace("libdevice.tanh($x)", "approx_tanh($x)"), "a tanh")
    kernel.add_helper(_instruction("approx_tanh", "tanh.approx.f32"))


@rewrite(approximate=True)
def approx_sigmoid(kernel: Kernel) -> None:
    """Computes a sigmoid from tanh.approx, with an absolute error of up to 2.5e-4."""
    _need_gpu(kernel)
    for statement, result, factor, exponent in need(list(sigmoids(kernel)), "a sigmoid"):
        kernel.splice(statement, f"{result} = {factor}(0.5 - 0.5 * approx_tanh(0.5 * ({exponent})))")
    kernel.add_helper(_instruction("approx_tanh", "tanh.approx.f32"))
    kernel.prune()


@rewrite(approximate=True)
def approx_exp(kernel: Kernel) -> None:
    """Computes exp with ex2.approx whatever the result's width; the error grows with the argument, to 6e-6."""
    _need_gpu(kernel)
    need(kernel.replace("libdevice.exp($x)", f"approx_exp2($x * {LOG2_E})"), "an exponential")
    kernel.add_helper(_instruction("approx_exp2", "ex2.approx.ftz.f32"))


@rewrite(approximate=True)
def approx_divide(kernel: Kernel) -> None:
    """Divides through rcp.approx, which treats a divisor under 1e-38 as zero and one over 8e37 as infinite."""
    _need_gpu(kernel)
    shapes = Shapes(kernel)
    found = [(s, holes) for s, holes in find("$result = $a / $b", list(kernel.walk())) if shapes.of(holes["b"])]
    for statement, holes in need(found, "a division"):
        result, a, b = (text(holes[key]) for key in ("result", "a", "b"))
        kernel.splice(statement, f"{result} = ({a}) * quick_reciprocal(({b}).to(tl.float32))")
    kernel.add_helper(RECIPROCAL)
