"""Quantisers to the OCP MX formats, in which 32 neighbouring elements share a scale that is a power of two."""

from typing import Any

import torch

import toolkit as tk
from toolkit import ops

_BLOCK, _E8M0 = 32, torch.float8_e8m0fnu


def _blocks(x: Any, *shape: int) -> Any:
    if x.ndim == 0 or x.shape[-1] % _BLOCK or not x.dtype.is_floating_point:
        raise tk.ToolkitError(f"x must hold floats, in rows that are a multiple of {_BLOCK} long, and is a {x}.")
    return ops.detach(x).reshape(*x.shape[:-1], x.shape[-1] // _BLOCK, *shape)


def _scales(sizes: Any, largest_exponent: int) -> tuple[Any, Any]:
    """Each block's scale, as the specification has it, and its reciprocal. A NaN or an infinity makes both NaN."""
    top = tk.compute(sizes.shape[:-1], lambda *at: ops.reduce("max", sizes.shape[-1], lambda k: sizes[*at, k]))
    code = ops.bitcast(ops.cast(top, _E8M0, rounding="down"), torch.uint8)
    code = ops.where(code == 255, code, ops.maximum(code, largest_exponent) - largest_exponent)
    return ops.bitcast(code, _E8M0), ops.bitcast(254 - code, _E8M0).float()[..., None]


@tk.define
def quantize_mxfp8(x: Any) -> Any:
    """`x` as `float8_e4m3fn` of the same shape, and a `float8_e8m0fnu` scale for each 32 of its last dimension.

    >>> data, scales = quantize_mxfp8(x)
    """
    blocks = _blocks(x, _BLOCK)
    scales, inverse = _scales(abs(blocks), 8)
    return ops.cast(ops.clamp(blocks * inverse, -448, 448), torch.float8_e4m3fn).reshape(x.shape), scales


@tk.define
def quantize_mxfp4(x: Any) -> Any:
    """`x` as `float4_e2m1fn_x2` with rows half as long, and a `float8_e8m0fnu` scale for each 32 of its elements.

    >>> data, scales = quantize_mxfp4(x)
    """
    pairs = _blocks(x, _BLOCK // 2, 2)
    low, high = pairs[..., 0], pairs[..., 1]
    scales, inverse = _scales(ops.maximum(abs(low), abs(high)), 2)
    return ops.pack_e2m1(low * inverse, high * inverse).reshape(*x.shape[:-1], x.shape[-1] // 2), scales
