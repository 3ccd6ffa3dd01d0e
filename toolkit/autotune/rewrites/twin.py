"""The same kernel in float64, against which the errors of Inductor's kernel and of a variant are measured."""

import ast
import re

from toolkit.autotune.rewrites.kernel import Declined, Kernel, need
from toolkit.autotune.rewrites.syntax import replaced, text

_FLOAT_TYPE = re.compile(r"tl\.(b?float\d+\w*)")
# These read a float's bits, exist in float32 alone, or give other values in another width.
_BOUND_TO_WIDTH = re.compile(
    r"(?<!tl\.float32, )bitcast=True|inline_asm|tl\.dot|tl\.rand|nextafter|frexp|fp8e4m3fn|exclusive_scan"
    r"|sort_with_index|descriptor|libdevice\.fast_"
)
_WIDE_FORMS = {
    "tl.sqrt_rn": "libdevice.sqrt",
    "tl.rsqrt": "libdevice.rsqrt",
    "libdevice.finitef": "libdevice.isfinited",
}


def float64_twin(source: str, name: str, compact: bool = False) -> str | None:
    """The module of this kernel with every float pointer `*fp64` and all float arithmetic in float64.

    With `compact`, a pointer to 16-bit floats becomes `*fp32`, which is exact enough and takes half the memory.
    None where that has no meaning: a float's bits, inline assembly, random numbers, templates, shared workspaces.
    """
    try:
        kernel = Kernel(source, name)
        need(kernel.kind in ("pointwise", "reduction", "persistent_reduction"), "a pointwise kernel or a reduction")
        body = [statement for function in kernel.functions for statement in function.body]
        code = "\n".join(map(text, body))
        need(not _BOUND_TO_WIDTH.search(code) and "pointer_type" not in code, "code that works in any width")
    except (Declined, SyntaxError, ValueError, IndexError):
        return None
    narrow = dict.fromkeys(("*fp16", "*bf16") if compact else (), "*fp32")
    kernel.set_signature(
        {key: narrow.get(kind) or re.sub(r"^\*(fp|bf)\w+", "*fp64", kind) for key, kind in kernel.signature.items()}
    )
    for statement in body:
        replaced(statement, _widened)
    return kernel.source()


def _widened(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute):
        return "tl.float64" if _FLOAT_TYPE.fullmatch(text(node)) else _WIDE_FORMS.get(text(node))
    if isinstance(node, ast.Call) and any(keyword.arg == "bitcast" for keyword in node.keywords):
        return f"{text(node)}.to(tl.float64)"  # an integer's bits make the same number in any kernel
    if isinstance(node, ast.Call) and text(node.func) in ("tl.div_rn", "triton.language.div_rn"):
        return f"({text(replaced(node.args[0], _widened))}) / ({text(replaced(node.args[1], _widened))})"
    return None
