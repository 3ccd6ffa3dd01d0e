"""4-bit integers: unpacking them four at a time in one register, and a linear layer with such weights."""

import math
from typing import Any

import torch
import torch.nn.functional as F

import toolkit as tk
from toolkit import ops

# bfloat16 0x4300 is 128 with a unit in the last place of 1, so putting n in its low bits gives 128 + n.
_NIBBLES_TO_BFLOAT16 = """
.reg .b32 low, high, one, bias;
mov.b32 one, 0x3F803F80;
mov.b32 bias, 0xC300C300;                          // -128, twice
prmt.b32 low, $2, 0, 0x4140;                       // bytes 0 and 1, a 16-bit lane each
prmt.b32 high, $2, 0, 0x4342;                      // bytes 2 and 3
lop3.b32 low, low, 0x000F000F, 0x43004300, 0xEA;   // (a & b) | c
lop3.b32 high, high, 0x000F000F, 0x43004300, 0xEA;
fma.rn.bf16x2 $0, low, one, bias;
fma.rn.bf16x2 $1, high, one, bias;
"""


def _reference(packed: torch.Tensor, zero_point: int = 8) -> torch.Tensor:
    nibbles = torch.stack([packed & 15, (packed >> 4) & 15], -1).flatten(-2)
    return nibbles.to(torch.bfloat16) - zero_point


@tk.define(reference=_reference)
def unpack_int4(packed: Any, zero_point: int = 8) -> Any:
    """Bytes of shape `(..., n)` as bfloat16 of shape `(..., 2 * n)`: each nibble less `zero_point`, the low one first.

    >>> weights = unpack_int4(packed) * scales
    """
    if packed.ndim == 0 or packed.dtype not in (torch.uint8, torch.int8):
        raise tk.ToolkitError(f"packed must be uint8 or int8, with at least one dimension, not {packed}.")

    def element(*index: Any) -> Any:
        byte = packed[*index[:-1], index[-1] // 2]
        nibble = ops.where(index[-1] % 2 == 0, byte, byte >> 4)
        number = ops.asm(_NIBBLES_TO_BFLOAT16, nibble, dtype=torch.bfloat16, pack=4, reference=lambda x: x & 15)
        return number - zero_point

    return tk.compute((*packed.shape[:-1], 2 * packed.shape[-1]), element)


def quantize_int4(weight: torch.Tensor, group_size: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """A weight of shape `(out, in)` for `int4_linear`: int32 `(out, in / 8)`, and scales `(out, in / group_size)`.

    Nibble `n` of a group's word `w` holds its element `n * group_size / 8 + w`, plus 8. So neighbouring threads, which
    take neighbouring words, also read neighbouring activations.

    >>> packed, scales = quantize_int4(layer.weight)
    """
    if weight.ndim != 2 or group_size < 8 or group_size % 8 or weight.shape[1] % group_size:
        raise tk.ToolkitError(
            f"Rows of a weight of shape {tuple(weight.shape)} do not split into groups of {group_size}. "
            "Pass a matrix, and a group_size that divides its rows and is a multiple of 8."
        )
    groups = weight.detach().float().unflatten(1, (-1, 8, group_size // 8))
    scales = (groups.abs().amax((2, 3), keepdim=True) / 7).to(weight.dtype)
    codes = (groups / scales).nan_to_num(0).round().clamp(-8, 7).long() + 8
    shifts = torch.arange(0, 32, 4, device=weight.device)[:, None]
    return (codes << shifts).sum(2).flatten(1).int(), scales.flatten(1)


def _int4_linear(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    words = packed.unflatten(1, (scales.shape[1], 1, -1))
    codes = (words >> torch.arange(0, 32, 4, device=x.device)[:, None]) & 15
    return F.linear(x, ((codes - 8) * scales[..., None, None]).flatten(1))


def _nibble(word: Any, n: Any) -> Any:
    """Nibble `n` less 8, with no conversion: half of the word goes into the float32 2**23, whose last place is 1."""
    n, two_to_23 = ops.cast(n, torch.int32), 150 << 23
    half, shift = (word >> (n & 4) * 4) & 0xFFFF | two_to_23, (n & 3) * 4
    unit = 1 / (1 << shift)
    return ops.bitcast(half & (15 << shift | two_to_23), torch.float32) * unit - (2**23 * unit + 8)


@tk.define(reference=_int4_linear)
def int4_linear(x: Any, packed: Any, scales: Any) -> torch.Tensor:
    """`x @ weight.T`, for a weight from `quantize_int4`. For few rows it is one kernel, which reads the 4 bits.

    >>> int4_linear(x, *quantize_int4(weight)) + bias
    """
    is_pair = packed.dtype == torch.int32 and packed.ndim == scales.ndim == 2 and packed.shape[0] == scales.shape[0]
    if not is_pair or x.shape[-1:] != (8 * packed.shape[1],) or packed.shape[1] % scales.shape[1]:
        raise tk.ToolkitError(f"x is a {x}, which does not fit {packed} and {scales}. Make those with quantize_int4.")
    outputs, groups = scales.shape
    words = packed.shape[1] // groups
    if math.prod(x.shape[:-1]) > 4:
        codes = packed.reshape(outputs, groups, words)
        weight = tk.compute(
            (outputs, groups, 8, words),
            lambda j, g, n, w: _nibble(codes[j, g, w], n) * scales[j, g],
            x.dtype,
        )
        return x @ weight.reshape(outputs, x.shape[-1]).T
    parts = x.reshape(*x.shape[:-1], groups, 8, words)

    def term(row: Any, j: Any, g: Any, w: Any) -> Any:
        return scales[j, g] * sum(parts[*row, g, n, w] * _nibble(packed[j, g * words + w], n) for n in range(8))

    def element(*at: Any) -> Any:
        return ops.reduce("sum", (groups, words), lambda g, w: term(at[:-1], at[-1], g, w))

    return tk.compute((*x.shape[:-1], outputs), element, x.dtype)
