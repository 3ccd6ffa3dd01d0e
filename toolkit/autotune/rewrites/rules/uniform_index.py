"""Indices that are the same in a whole block are computed once."""

import ast
import re

from toolkit.autotune.rewrites.analysis import Shapes, need_plain
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite
from toolkit.autotune.rewrites.memory import accesses
from toolkit.autotune.rewrites.seeds import powers
from toolkit.autotune.rewrites.syntax import integer, match, replaced, statements, text, writes

_LARGEST_BLOCK = {"x": 4096, "y": 1024}


@rewrite
def uniform_index(kernel: Kernel) -> None:
    """Keeps each block inside one slice of the tensor, so that what depends on the slice alone is done once a block."""
    need_plain(kernel)
    need(kernel.kind == "pointwise" and "ZBLOCK" not in kernel.tunables, "a pointwise kernel of one or two axes")
    stored = [Shapes(kernel).of(access.offset) for access in accesses(kernel) if access.is_store]
    flat = "YBLOCK" not in kernel.tunables
    need([axis for axis in "xy" if _confine(kernel, axis, 512 if flat else 32)], "slices that whole blocks divide")
    shapes = Shapes(kernel)
    need(stored == [shapes.of(a.offset) for a in accesses(kernel) if a.is_store], "stores that keep their shape")


def _confine(kernel: Kernel, axis: str, least: int) -> bool:
    block, length = f"{axis.upper()}BLOCK", kernel.size(f"{axis}numel")
    holes = match(f"{axis}offset + $lanes", kernel.definition(f"{axis}index"))
    if not length or not holes or not text(holes["lanes"]).startswith(f"tl.arange(0, {block})"):
        return False
    if match(f"$program * {block}", kernel.definition(f"{axis}offset")) is None:
        return False
    most = min(length & -length, _LARGEST_BLOCK[axis])
    divisors = []

    def split(node: ast.expr) -> str | None:
        for sign in ("//", "%"):
            found = match(f"{axis}index {sign} $divisor", node)
            divisor = integer(found["divisor"]) if found else None
            if divisor and min(most, divisor & -divisor) >= least:
                divisors.append(divisor & -divisor)
                if sign == "//":
                    return f"{axis}first // {divisor}"
                return f"{axis}offset % {divisor} // {block} * {block} + {axis}lane"  # Triton sees the alignment
        return None

    for statement in kernel.body:
        if any(re.fullmatch(rf"{axis}\d+", name) for name in writes(statement)) and isinstance(statement, ast.Assign):
            replaced(statement, split)
    if not divisors:
        return False
    most = min(most, *divisors)
    ones = [1] * (1 if "YBLOCK" not in kernel.tunables else 2)
    for statement in list(kernel.body):
        if writes(statement) == {f"{axis}index"}:
            head = f"""
            tl.static_assert({most} % {block} == 0)
            {axis}lane = {text(holes["lanes"])}
            {axis}first = {axis}offset + tl.zeros({ones}, tl.int32)
            """
            kernel.splice(statement, [*statements(head), statement])
        elif text(statement) == f"{axis}mask = {axis}index < {axis}numel":
            kernel.splice(statement, f"{axis}mask = {axis}first < {axis}numel")
    kernel.axes[block] = powers(max(1, least // 4), most)
    return True
