"""exp through the GPU's exp2."""

from toolkit.autotune.rewrites.helpers import LOG2_E, ends_in_16_bits
from toolkit.autotune.rewrites.kernel import Kernel, need
from toolkit.autotune.rewrites.registry import rewrite


@rewrite
def quick_exp(kernel: Kernel) -> None:
    """Computes exp as exp2 of a product, in two instructions for eight; what that loses is below a 16-bit result."""
    need(kernel.replace("libdevice.exp($x)", f"tl.exp2($x * {LOG2_E})", ends_in_16_bits(kernel)), "an exponential")
