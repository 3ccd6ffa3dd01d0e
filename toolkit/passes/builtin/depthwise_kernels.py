"""Triton kernels for depthwise convolutions of channels-last images.

A thread owns `VECTOR` channels of `COLUMNS` columns, and walks down a strip of rows. It keeps the whole window in
registers, so each value that it loads serves up to `KH * KW` multiply-adds. Triton cannot index a tensor's registers,
so a row is a tuple of tensors, each of them `THREADS` by `VECTOR`.
"""

# Triton reads annotations itself, and its tuples are not Python's.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _place(tiles, C: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr, IS_LARGE: tl.constexpr):
    """Each thread's image, tile of columns, and channels. No thread idles, whatever the number of channels."""
    program = tl.program_id(0).to(tl.int64) if IS_LARGE else tl.program_id(0)
    thread = program * THREADS + tl.arange(0, THREADS)[:, None]
    tile = thread // (C // VECTOR)
    return tile // tiles, tile % tiles, thread % (C // VECTOR) * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def _load_row(image, row, left, height, width, C: tl.constexpr, COUNT: tl.constexpr):
    """With zeros outside the image."""
    start = image + (row * width + left) * C
    limit = tl.where((row >= 0) & (row < height), width, 0).to(tl.uint32)
    values = ()
    for j in tl.static_range(COUNT):
        values += (tl.load(start + j * C, tl.cast(left + j, tl.uint32) < limit, 0.0),)
    return values


@triton.jit
def _load_rows(image, top, left, height, width, C: tl.constexpr, ROWS: tl.constexpr, COUNT: tl.constexpr):
    rows = ()
    for i in tl.static_range(ROWS):
        rows += (_load_row(image, top + i, left, height, width, C, COUNT),)
    return rows


@triton.jit
def _activated(x, KIND: tl.constexpr):
    """`KIND` counts from 1 through `fused_depthwise.ACTIVATIONS`. NaN stays NaN."""
    if KIND == 1:
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif KIND == 2:
        x = tl.minimum(tl.maximum(x, 0.0, tl.PropagateNan.ALL), 6.0, tl.PropagateNan.ALL)
    elif KIND == 3:
        x *= tl.minimum(tl.maximum(x * (1 / 6) + 0.5, 0.0), 1.0)
    elif KIND == 4:
        x *= tl.sigmoid(x)
    return x


@triton.jit
def _normed(rows, gain, shift, top, left, height, width, ACTIVATION: tl.constexpr):
    """The padding stays zero."""
    results = ()
    for i in tl.static_range(len(rows)):
        limit, row = tl.where((top + i >= 0) & (top + i < height), width, 0).to(tl.uint32), ()
        for j in tl.static_range(len(rows[i])):
            normed = _activated(rows[i][j].to(tl.float32) * gain + shift, ACTIVATION)
            row += (tl.where((left + j).to(tl.uint32) < limit, normed, 0.0),)
        results += (row,)
    return results


@triton.jit
def _store_row(image, values, row, left, first, end, width, C: tl.constexpr, ACTIVATION: tl.constexpr):
    """Only a row from `first` up to `end`."""
    start = image + (row * width + left) * C
    limit = tl.where((row >= first) & (row < end), width, 0)
    for j in tl.static_range(len(values)):
        tl.store(start + j * C, _activated(values[j], ACTIVATION), left + j < limit)


@triton.jit
def _widened(values):
    return [each.to(tl.float32) for each in values]


@triton.jit
def _repeated(value, COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def _correlate(sums, values, taps, STRIDE: tl.constexpr, DILATION: tl.constexpr, SHIFT: tl.constexpr, UP: tl.constexpr):
    """`sums[j] + values[(j * STRIDE + k * DILATION - SHIFT) / UP] * taps[k]`, over each k with a whole quotient."""
    values, results = _widened(values), ()
    for j in tl.static_range(len(sums)):
        total = sums[j]
        for k in tl.static_range((SHIFT + j * STRIDE) % UP, len(taps), UP):
            total = tl.fma(values[(j * STRIDE + k * DILATION - SHIFT) // UP], taps[k], total)
        results += (total,)
    return results


@triton.jit
def depthwise_window(
    x, weight, bias, norm, out, images, height, width, out_height, out_width, strip,
    C: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    DOWN: tl.constexpr, UP: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    HAS_BIAS: tl.constexpr, HAS_NORM: tl.constexpr,
    COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr, IS_LARGE: tl.constexpr,
):  # fmt: skip
    """`out[o] = bias + sum(weight[k] * x[(o * DOWN + k - P) / UP])` along both axes, over the whole quotients.

    `DOWN` is the stride of a convolution, and `UP` that of a transposed one. A step reads `DOWN` rows and ends `UP`.
    With a `norm`, x is first scaled and shifted by its two rows, and goes through the activation `BEFORE`.
    """
    SPAN: tl.constexpr = ((COLUMNS - 1) * DOWN + KW - 1 - PW % UP) // UP + 1
    LAG: tl.constexpr = (UP + KH - 2 - PH % UP) // UP // DOWN  # the steps from a row's first term to its last
    image, tile, channel = _place(tl.cdiv(out_width, COLUMNS), C, VECTOR, THREADS, IS_LARGE)
    x += image * height * width * C + channel
    out += image * out_height * out_width * C + channel
    left, out_left = tile * (COLUMNS * DOWN // UP) - PW // UP, tile * COLUMNS
    rows, out_rows = tl.where(image < images, height, 0), tl.where(image < images, out_height, 0)
    first = tl.program_id(1).to(image.dtype) * strip
    last = tl.minimum(first + strip, tl.cdiv(out_height, UP))

    taps = ()
    for i in tl.static_range(KH):
        taps += (_widened(_load_row(weight + channel + i * KW * C, 0, 0, 1, KW, C, KW)),)
    start = tl.load(bias + channel).to(tl.float32) if HAS_BIAS else tl.zeros((THREADS, VECTOR), tl.float32)
    if HAS_NORM:
        gain, shift = tl.load(norm + channel), tl.load(norm + C + channel)
    fresh = _repeated(_repeated(start, COLUMNS), UP)
    pending = _repeated(fresh[0], LAG * UP)

    # Steps that would read only padding are left out.
    begin = tl.maximum(first, PH // UP // DOWN)
    end = tl.minimum(last + LAG, tl.maximum(last, tl.cdiv(height + PH // UP, DOWN)))
    # Rows are loaded a step ahead, for too few warps fit on an SM to hide the wait.
    ahead = _load_rows(x, begin * DOWN - PH // UP, left, rows, width, C, DOWN, SPAN)
    for step in range(begin, end):
        values = ahead
        ahead = _load_rows(x, (step + 1) * DOWN - PH // UP, left, rows, width, C, DOWN, SPAN)
        if HAS_NORM:
            values = _normed(values, gain, shift, step * DOWN - PH // UP, left, rows, width, BEFORE)
        begun, sums = pending + fresh, ()
        for n in tl.static_range((LAG + 1) * UP):
            total = begun[n]
            for i in tl.static_range(DOWN):
                if (LAG * DOWN + i) * UP + PH % UP - n * DOWN >= 0 and (LAG * DOWN + i) * UP + PH % UP - n * DOWN < KH:
                    total = _correlate(
                        total, values[i], taps[(LAG * DOWN + i) * UP + PH % UP - n * DOWN], DOWN, 1, PW % UP, UP
                    )
            sums += (total,)
        for n in tl.static_range(UP):
            _store_row(out, sums[n], (step - LAG) * UP + n, out_left, first * UP, out_rows, out_width, C, AFTER)
        pending = sums[UP:]
    for row in range((end - LAG) * UP, last * UP):
        _store_row(out, pending[0], row, out_left, first * UP, out_rows, out_width, C, AFTER)
        pending = pending[1:] + pending[:1]


@triton.jit
def depthwise_weight_sums(
    x, gradient, out, images, height, width, out_height, out_width, strip, groups,
    C: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr, DOWN: tl.constexpr,
    COLUMNS: tl.constexpr, VECTOR: tl.constexpr, THREADS: tl.constexpr, IS_LARGE: tl.constexpr,
):  # fmt: skip
    """Parts of the weight's gradient: a window for each strip, group of images and tile of columns."""
    SPAN: tl.constexpr = (COLUMNS - 1) * DOWN + KW
    LAG: tl.constexpr = (KH - 1) // DOWN
    tiles = tl.cdiv(out_width, COLUMNS)
    group, tile, channel = _place(tiles, C, VECTOR, THREADS, IS_LARGE)
    left, out_left = tile * (COLUMNS * DOWN) - PW, tile * COLUMNS
    begin = tl.program_id(1).to(group.dtype) * strip + PH // DOWN
    end = tl.minimum(begin + strip, tl.cdiv(height + PH, DOWN))

    sums = _repeated(_repeated(tl.zeros((THREADS, VECTOR), tl.float32), KW), KH)
    for base in range(0, images, groups):
        image = base + group
        rows, out_rows = tl.where(image < images, height, 0), tl.where(image < images, out_height, 0)
        pixels = x + (image * height * width * C + channel)
        slopes = gradient + (image * out_height * out_width * C + channel)
        earlier = [
            _widened(each) for each in _load_rows(slopes, begin - LAG, out_left, out_rows, out_width, C, LAG, COLUMNS)
        ]
        ahead = _load_rows(pixels, begin * DOWN - PH, left, rows, width, C, DOWN, SPAN)
        newer = _load_row(slopes, begin, out_left, out_rows, out_width, C, COLUMNS)
        for step in range(begin, end):
            values, newest = ahead, newer
            ahead = _load_rows(pixels, (step + 1) * DOWN - PH, left, rows, width, C, DOWN, SPAN)
            newer = _load_row(slopes, step + 1, out_left, out_rows, out_width, C, COLUMNS)
            recent, updated = earlier + (_widened(newest),), ()
            for i in tl.static_range(KH):
                updated += (_correlate(sums[i], values[i % DOWN], recent[LAG - i // DOWN], 1, DOWN, 0, 1),)
            sums, earlier = updated, recent[1:]
    out += ((tl.program_id(1) * groups + group) * tiles + tile) * (KH * KW * C) + channel
    for i in tl.static_range(KH):
        _store_row(out + i * KW * C, sums[i], 0, 0, 0, tl.where(group < groups, 1, 0), KW, C, 0)
