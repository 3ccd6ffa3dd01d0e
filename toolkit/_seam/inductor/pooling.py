"""Max pooling that notes where in its window each maximum lies, in one byte."""

from collections.abc import Sequence

from torch import Tensor
from torch._inductor import inductor_prims

MAX_WINDOW = 25  # Inductor lowers no larger one


def max_pool_with_offsets(
    x: Tensor, window: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    """An offset counts along the window's rows. Ties and NaN go as in a compiled `max_pool2d`."""
    return inductor_prims._low_memory_max_pool_with_offsets(x, window, stride, padding, [1, 1], ceil_mode)
