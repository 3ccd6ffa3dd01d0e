"""Triton kernels for attention with an online softmax (Dao et al., 2022), which skip the blocks that a mask hides.

A program owns `BLOCK` queries, or keys, and takes the others 64 at a time. `bits` has the mask as two words for each
such step. `spans` has four steps for each block: where it begins and ends, and where a run with nothing hidden does.
A bias has -inf for keys up to a whole step. Strides are named after their tensor and axis: batch, head and row.
Results are laid out by batch, row and head.
"""

# Triton reads annotations itself, and its tuples are not Python's.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _place(length, heads, BLOCK: tl.constexpr, IS_REVERSED: tl.constexpr):
    """Under a causal mask, the longest programs should start first."""
    blocks = tl.cdiv(length, BLOCK)
    block, pair = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    return (pair // heads).to(tl.int64), (pair % heads).to(tl.int64), blocks - 1 - block if IS_REVERSED else block


@triton.jit
def _below(positions, end):
    """An `end` of None says that blocks fill the axis evenly."""
    return tl.full(positions.shape, 1, tl.int1) if end is None else positions < end


@triton.jit
def _load(start, rows, stride, end, D: tl.constexpr, WIDTH: tl.constexpr):
    features = tl.arange(0, WIDTH)[None, :]
    return tl.load(start + rows[:, None] * stride + features, _below(rows[:, None], end) & (features < D), 0.0)


@triton.jit
def _store(out, values, batch, head, rows, heads, length, D: tl.constexpr):
    features = tl.arange(0, values.shape[1])[None, :]
    start = out + ((batch * length + rows[:, None]) * heads + head) * D
    tl.store(start + features, values, (rows[:, None] < length) & (features < D))


@triton.jit
def _span(spans, mask, block, length, others, BLOCK: tl.constexpr, HAS_BITS: tl.constexpr):
    if not HAS_BITS:
        span = 0, tl.maximum(tl.cdiv(others, 64), 1), 0, 0
    else:
        start = spans + (mask * tl.cdiv(length, BLOCK) + block) * 4
        span = tl.load(start), tl.load(start + 1), tl.load(start + 2), tl.load(start + 3)
    return span


@triton.jit
def _hide(scores, bits, mask, rows, step, span, length, others, HAS_BITS: tl.constexpr):
    if HAS_BITS:
        padded = tl.cdiv(length, rows.shape[0]) * rows.shape[0]
        words = bits + (mask * tl.cdiv(others, 64) + step) * 2 * padded + rows
        if (step < span[2]) | (step >= span[3]):
            columns = tl.arange(0, 64)[None, :]
            word = tl.where(columns < 32, tl.load(words)[:, None], tl.load(words + padded)[:, None])
            scores = tl.where(word & (1 << columns % 32) != 0, scores, -float("inf"))
    return scores


@triton.jit
def attention_forward(
    q, k, v, bias, bits, spans, factors, draws, out, log_sums, heads, queries, keys,
    q_b, q_h, q_r, k_b, k_h, k_r, v_b, v_h, v_r, bias_b, bias_h, bias_r, mask_b, mask_h,
    SCALE: tl.constexpr, KEPT: tl.constexpr, THRESHOLD: tl.constexpr, GROUP: tl.constexpr,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr,
    HAS_BIAS: tl.constexpr, HAS_BITS: tl.constexpr, HAS_DRAWS: tl.constexpr,
):  # fmt: skip
    """`log_sums` are to base 2. A row that hides every key gives zeros, and a `log_sums` of infinity."""
    LOG2E: tl.constexpr = 1.4426950408889634
    FACTOR: tl.constexpr = LOG2E if HAS_BIAS else SCALE * LOG2E
    query_end = None if IS_EVEN else queries
    key_end = None if IS_EVEN else keys
    batch, head, block = _place(queries, heads, BLOCK, True)
    rows, pair, mask = block * BLOCK + tl.arange(0, BLOCK), batch * heads + head, batch * mask_b + head * mask_h
    query = _load(q + batch * q_b + head * q_h, rows, q_r, query_end, D, WIDTH)
    k += batch * k_b + head // GROUP * k_h
    v += batch * v_b + head // GROUP * v_h
    if HAS_DRAWS:
        factor = tl.load(factors + pair * queries + rows, _below(rows, query_end))[:, None]
    top, total = tl.full((BLOCK,), -1e9, tl.float32), tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, WIDTH), tl.float32)
    span = _span(spans, mask, block, queries, keys, BLOCK, HAS_BITS)
    for step in range(span[0], span[1]):
        columns = step * 64 + tl.arange(0, 64)
        scores = tl.dot(query, _load(k, columns, k_r, key_end, D, WIDTH).T)
        if HAS_BIAS:
            at = bias + batch * bias_b + head * bias_h + rows[:, None] * bias_r + columns[None, :]
            added = tl.load(at, _below(rows[:, None], query_end), 0.0)
            scores = scores * SCALE + added.to(tl.float32)
        scores = _hide(scores, bits, mask, rows, step, span, queries, keys, HAS_BITS)
        higher = tl.maximum(top, tl.max(scores, 1) * FACTOR)
        weights, decay = tl.exp2(scores * FACTOR - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * decay + tl.sum(weights, 1)
        if HAS_DRAWS:
            draw = tl.load(draws + pair * keys + columns, _below(columns, key_end))[None, :]
            # With a constant zero, LLVM would choose after the cast, and pack each pair of values twice.
            weights = tl.where(factor * draw >= THRESHOLD, weights, decay[:, None] * 0.0)
        result = tl.dot(weights.to(query.dtype), _load(v, columns, v_r, key_end, D, WIDTH), result * decay[:, None])
    _store(out, result * tl.where(total == 0, 0.0, 1 / (total * KEPT))[:, None], batch, head, rows, heads, queries, D)
    tl.store(
        log_sums + pair * queries + rows,
        tl.where(total == 0, float("inf"), top + tl.log2(total)),
        _below(rows, query_end),
    )


@triton.jit
def attention_query_gradient(
    q, k, v, bias, bits, spans, factors, draws, out, log_sums, g, by_query, by_score, means,
    heads, queries, keys, q_b, q_h, q_r, k_b, k_h, k_r, v_b, v_h, v_r, g_b, g_h, g_r,
    bias_b, bias_h, bias_r, mask_b, mask_h,
    SCALE: tl.constexpr, KEPT: tl.constexpr, THRESHOLD: tl.constexpr, GROUP: tl.constexpr,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr,
    HAS_BIAS: tl.constexpr, HAS_BITS: tl.constexpr, HAS_DRAWS: tl.constexpr, HAS_BY_SCORE: tl.constexpr,
):  # fmt: skip
    """`g` is the gradient of `out`. `means` and `by_score` are `KEPT` times their true values."""
    LOG2E: tl.constexpr = 1.4426950408889634
    query_end = None if IS_EVEN else queries
    key_end = None if IS_EVEN else keys
    batch, head, block = _place(queries, heads, BLOCK, True)
    rows, pair, mask = block * BLOCK + tl.arange(0, BLOCK), batch * heads + head, batch * mask_b + head * mask_h
    query = _load(q + batch * q_b + head * q_h, rows, q_r, query_end, D, WIDTH)
    gradient = _load(g + batch * g_b + head * g_h, rows, g_r, query_end, D, WIDTH)
    output = _load(out + (batch * queries * heads + head) * D, rows, heads * D, query_end, D, WIDTH)
    mean = tl.sum(output.to(tl.float32) * gradient.to(tl.float32), 1) * KEPT
    tl.store(means + pair * queries + rows, mean, _below(rows, query_end))
    log_sum = tl.load(log_sums + pair * queries + rows, _below(rows, query_end), 0.0)
    k += batch * k_b + head // GROUP * k_h
    v += batch * v_b + head // GROUP * v_h
    if HAS_DRAWS:
        factor = tl.load(factors + pair * queries + rows, _below(rows, query_end))[:, None]
    result = tl.zeros((BLOCK, WIDTH), tl.float32)
    span = _span(spans, mask, block, queries, keys, BLOCK, HAS_BITS)
    for step in range(span[0], span[1]):
        columns = step * 64 + tl.arange(0, 64)
        inside = _below(rows[:, None], query_end)
        key = _load(k, columns, k_r, key_end, D, WIDTH)
        scores = tl.dot(query, key.T)
        by_weight = tl.dot(gradient, _load(v, columns, v_r, key_end, D, WIDTH).T)
        if HAS_BIAS:
            added = tl.load(
                bias + batch * bias_b + head * bias_h + rows[:, None] * bias_r + columns[None, :], inside, 0.0
            )
            scores = scores * (SCALE * LOG2E) + (added.to(tl.float32) * LOG2E - log_sum[:, None])
        else:
            scores = scores * (SCALE * LOG2E) - log_sum[:, None]
        weights = tl.exp2(_hide(scores, bits, mask, rows, step, span, queries, keys, HAS_BITS))
        if HAS_DRAWS:
            draw = tl.load(draws + pair * keys + columns, _below(columns, key_end))[None, :]
            by_weight = tl.where(factor * draw >= THRESHOLD, by_weight, 0.0)
        slopes = (weights * (by_weight - mean[:, None])).to(query.dtype)
        if HAS_BY_SCORE:
            tl.store(
                by_score + (pair * queries + rows[:, None]) * (tl.cdiv(keys, 64) * 64) + columns[None, :],
                slopes,
                inside,
            )
        result = tl.dot(slopes, key, result)
    _store(by_query, result * (SCALE / KEPT), batch, head, rows, heads, queries, D)


@triton.jit
def attention_key_gradient(
    q, k, v, bias, bits, spans, factors, draws, log_sums, means, g, by_key, by_value,
    heads, queries, keys, q_b, q_h, q_r, k_b, k_h, k_r, v_b, v_h, v_r, g_b, g_h, g_r,
    bias_b, bias_h, bias_r, mask_b, mask_h,
    SCALE: tl.constexpr, KEPT: tl.constexpr, THRESHOLD: tl.constexpr, GROUP: tl.constexpr,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr,
    HAS_BIAS: tl.constexpr, HAS_BITS: tl.constexpr, HAS_DRAWS: tl.constexpr,
):  # fmt: skip
    """Scores and the mask are transposed here. Each head of the queries gives gradients of its own."""
    LOG2E: tl.constexpr = 1.4426950408889634
    query_end = None if IS_EVEN else queries
    key_end = None if IS_EVEN else keys
    batch, head, block = _place(keys, heads, BLOCK, False)
    rows, pair, mask = block * BLOCK + tl.arange(0, BLOCK), batch * heads + head, batch * mask_b + head * mask_h
    key = _load(k + batch * k_b + head // GROUP * k_h, rows, k_r, key_end, D, WIDTH)
    value = _load(v + batch * v_b + head // GROUP * v_h, rows, v_r, key_end, D, WIDTH)
    q += batch * q_b + head * q_h
    g += batch * g_b + head * g_h
    if HAS_DRAWS:
        draw = tl.load(draws + pair * keys + rows, _below(rows, key_end))[:, None]
    key_sum, value_sum = tl.zeros((BLOCK, WIDTH), tl.float32), tl.zeros((BLOCK, WIDTH), tl.float32)
    span = _span(spans, mask, block, keys, queries, BLOCK, HAS_BITS)
    for step in range(span[0], span[1]):
        columns = step * 64 + tl.arange(0, 64)
        query, gradient = _load(q, columns, q_r, query_end, D, WIDTH), _load(g, columns, g_r, query_end, D, WIDTH)
        log_sum = tl.load(log_sums + pair * queries + columns, _below(columns, query_end), 0.0)[None, :]
        mean = tl.load(means + pair * queries + columns, _below(columns, query_end), 0.0)[None, :]
        scores = tl.dot(key, query.T)
        by_weight = tl.dot(value, gradient.T)
        if HAS_BIAS:
            at = bias + batch * bias_b + head * bias_h + columns[None, :] * bias_r + rows[:, None]
            added = tl.load(
                at,
                _below(rows[:, None], None if IS_EVEN else tl.cdiv(keys, 64) * 64)
                & _below(columns[None, :], query_end),
                0.0,
            )
            scores = scores * (SCALE * LOG2E) + (added.to(tl.float32) * LOG2E - log_sum)
        else:
            scores = scores * (SCALE * LOG2E) - log_sum
        weights = tl.exp2(_hide(scores, bits, mask, rows, step, span, keys, queries, HAS_BITS))
        kept = weights
        if HAS_DRAWS:
            factor = tl.load(factors + pair * queries + columns, _below(columns, query_end))[None, :]
            kept = tl.where(factor * draw >= THRESHOLD, weights, 0.0)
            slopes = kept * by_weight - weights * mean
        else:
            slopes = weights * (by_weight - mean)
        value_sum = tl.dot(kept.to(key.dtype), gradient, value_sum)
        key_sum = tl.dot(slopes.to(key.dtype), query, key_sum)
    _store(by_key, key_sum * (SCALE / KEPT), batch, head, rows, heads, keys, D)
    _store(by_value, value_sum * (1 / KEPT), batch, head, rows, heads, keys, D)


@triton.jit
def attention_parts(
    q, k, v, bias, parts, tops, totals, heads, queries, keys,
    k_b, k_h, k_r, v_b, v_h, v_r, bias_b, bias_h, bias_r,
    SCALE: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, HAS_BIAS: tl.constexpr,
):  # fmt: skip
    """A few queries on one block of keys. `heads` counts those of the keys, each with `GROUP` heads of queries."""
    batch, head, block = _place(keys, heads, BLOCK, False)
    rows, columns, count = tl.arange(0, ROWS), block * BLOCK + tl.arange(0, BLOCK), GROUP * queries
    query = _load(q + (batch * heads + head) * count * D, rows, D, count, D, WIDTH)
    key = _load(k + batch * k_b + head * k_h, columns, k_r, keys, D, WIDTH)
    value = _load(v + batch * v_b + head * v_h, columns, v_r, keys, D, WIDTH)
    scores = tl.dot(query, key.T) * SCALE
    if HAS_BIAS:
        start = bias + batch * bias_b + (head * GROUP + rows // queries) * bias_h + rows % queries * bias_r
        scores += tl.load(start[:, None] + columns[None, :], (rows[:, None] < count) & (columns[None, :] < keys), 0.0)
    scores = tl.where(columns[None, :] < keys, scores, -float("inf"))
    top = tl.max(scores, 1)
    weights = tl.exp(scores - tl.where(top == -float("inf"), 0.0, top)[:, None])
    at = ((batch * heads + head) * count + rows) * tl.cdiv(keys, BLOCK) + block
    features = tl.arange(0, WIDTH)[None, :]
    result = tl.dot(weights.to(query.dtype), value)
    tl.store(parts + at[:, None] * D + features, result, (rows[:, None] < count) & (features < D))
    tl.store(tops + at, top, rows < count)
    tl.store(totals + at, tl.sum(weights, 1), rows < count)
