"""Maxima and minima in one instruction."""

from toolkit.autotune.rewrites.analysis import need_float32
from toolkit.autotune.rewrites.helpers import ROW_MAX
from toolkit.autotune.rewrites.kernel import Kernel, need, rewrite


@rewrite
def native_max(kernel: Kernel) -> None:
    """Takes a maximum or a minimum with the one instruction that passes NaN on, not with two tests and a choice."""
    need_float32(kernel)
    need(kernel.compute_capability >= 80, "max.NaN, which came with sm_80")
    if kernel.replace("triton_helpers.max2($x, $axis)", "row_max($x, $axis)"):
        kernel.add_helper(ROW_MAX)
    for name in ("maximum", "minimum"):
        while kernel.replace(f"triton_helpers.{name}($a, $b)", f"tl.{name}($a, $b, tl.PropagateNan.ALL)"):
            pass
