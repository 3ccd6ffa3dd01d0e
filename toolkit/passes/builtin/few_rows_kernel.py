"""A Triton kernel for up to three linear layers on the same few rows."""

# Triton reads annotations itself, and its tuples are not Python's.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def few_rows_matmul(
    x, first, second, third, out,
    M: tl.constexpr, K: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, N3: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`out = x @ cat([first, second, third]).T`. `BLOCK_N` divides the number of rows of each weight."""
    start = tl.program_id(0).to(tl.int64) * BLOCK_N
    weight = first + start * K
    if N2 > 0:
        weight = tl.where(start < N1, weight, second + (start - N1) * K)
    if N3 > 0:
        weight = tl.where(start < N1 + N2, weight, third + (start - N1 - N2) * K)
    rows, sums = tl.arange(0, BLOCK_N), ()
    for _ in tl.static_range(M):
        sums += (tl.zeros((BLOCK_N, BLOCK_K), tl.float32),)
    for base in tl.range(0, K, BLOCK_K, loop_unroll_factor=4):
        k = base + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(weight + rows[:, None] * K + k, k < K, 0.0, eviction_policy="evict_first").to(tl.float32)
        updated = ()
        for m in tl.static_range(M):
            updated += (sums[m] + weights * tl.load(x + m * K + k, k < K, 0.0).to(tl.float32),)
        sums = updated
    for m in tl.static_range(M):
        tl.store(out + m * (N1 + N2 + N3) + start + rows, tl.sum(sums[m], 1))
