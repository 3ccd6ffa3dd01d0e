"""Which tensors a kernel reads and writes, where a loop changes what a pointer points to."""

import triton
import triton.language as tl

from tests.codegen.support import meta, on_h100
from toolkit.kernels.triton_ir import PointerUses, pointer_uses


@triton.jit
def ping_pong(source, target, weights, steps):
    reading, writing = source + tl.arange(0, 64), target + tl.arange(0, 64)
    for _ in range(steps):
        tl.store(writing, tl.load(reading) * tl.load(weights))
        weights += 1
        reading, writing = writing, reading


def test_buffers_that_a_loop_swaps_are_both_read_and_written():
    kernel = on_h100(ping_pong, meta(64), meta(64), meta(5), 5, grid=(1,)).kernels[0]
    assert pointer_uses(kernel.ttir, 3) == PointerUses({0, 1, 2}, {0, 1})
