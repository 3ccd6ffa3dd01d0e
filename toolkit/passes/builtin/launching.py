"""What the passes that bring Triton kernels share. Import it only where one fires: it needs Triton."""

import functools
from typing import Any

import triton


@functools.cache
def configured(kernel: Any, warps: int, stages: int) -> Any:
    """The kernel with one launch config, from which `tk.tune` starts."""
    return triton.autotune([triton.Config({}, num_warps=warps, num_stages=stages)], key=[])(kernel)


def divided_up(size: Any, unit: Any) -> Any:
    return (size + unit - 1) // unit
