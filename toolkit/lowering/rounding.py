"""Casts that no backend has: stochastic rounding, and the scales and 4-bit floats of the OCP MX formats."""

import math
from typing import Any

import torch

from toolkit.lowering import dtypes, randomness, tracing
from toolkit.lowering.dtypes import E2M1_PAIR, E8M0, Strength
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.tensors import elementwise
from toolkit.lowering.values import FUNCTIONS as F
from toolkit.lowering.values import Value, as_value, convert, node

# What is added to a float32's bits before its mantissa is dropped, and the bits up to which the result is 2**-127.
_TO_E8M0 = {"nearest": (1 << 22, (3 << 21) - 1), "up": ((1 << 23) - 1, 1 << 22), "down": (0, 0)}


def rounded_cast(x: Value, dtype: torch.dtype, rounding: str) -> Value:
    """`x` as `dtype`, really rounded."""
    modes = [*_TO_E8M0] if dtype == E8M0 else ["nearest"] + ["stochastic"] * (dtype != torch.bool)
    if rounding not in modes:
        raise DefinitionError(f"A cast to {dtypes.name(dtype)} rounds {' or '.join(modes)}, not {rounding!r:.20}.")
    x = _from_e8m0(x) if x.dtype == E8M0 else x
    if dtype == E8M0:
        return _to_e8m0(x, rounding)
    if rounding == "stochastic":
        # For every dtype, since the op's schema has a seed for all or for none.
        random = randomness.bits(16 if dtype == torch.bfloat16 else 32)
        if x.dtype.is_floating_point and (dtype.itemsize < 4 or not dtype.is_floating_point):
            x = node("custom", [_stochastic(convert(x, torch.float32), dtype, random), x], torch.float32, _unchanged)
    return convert(x, dtype, rounds=True)


def _unchanged(grad: Value, x: Value) -> tuple[Value]:
    return (grad,)


def _bits(x: Value) -> Value:
    return F["bitcast"](convert(x, torch.float32), torch.int32)


def _in_steps(size: Value, mantissa: int, smallest_normal: float) -> tuple[Value, Value]:
    """A float32 that is not negative, counted in steps between its neighbours in a narrower format, and that step."""
    exponent = F["clamp"](_bits(size) >> 23, 127 + int(math.log2(smallest_normal)), 254) - mantissa
    return size * F["bitcast"]((254 - exponent) << 23, torch.float32), F["bitcast"](exponent << 23, torch.float32)


def _stochastic(x: Value, dtype: torch.dtype, random: Value) -> Value:
    """One of the two nearest values of `dtype`, such that the mean is `x`."""
    if dtype == torch.bfloat16:  # it is the upper half of a float32
        upper = (_bits(x) + convert(random, torch.int32)) & -0x10000
        return F["where"](x != x, x, F["bitcast"](upper, torch.float32))
    noise = convert(random >> 8, torch.int32)
    steps, step = abs(x), as_value(1)
    if dtype.is_floating_point:
        steps, step = _in_steps(steps, -int(math.log2(torch.finfo(dtype).eps)), torch.finfo(dtype).smallest_normal)
    below = F["floor"](steps)
    return F["copysign"](F["where"](noise * 2.0**-24 < steps - below, below + 1, below) * step, x)


def _to_e8m0(x: Value, rounding: str) -> Value:
    added, tiny = _TO_E8M0[rounding]
    size = F["minimum"](_bits(x) & 0x7FFFFFFF, 0x7F800000)
    code = (size + added) >> 23
    if rounding == "up":
        code = F["where"](size < 0x7F800000, F["minimum"](code, 254), code)
    return F["bitcast"](convert(F["where"](size <= tiny, 0, code) if tiny else code, torch.uint8), E8M0)


def _from_e8m0(x: Value) -> Value:
    code = convert(F["bitcast"](x, torch.uint8), torch.int32)
    return F["bitcast"](F["where"]((code == 0) | (code == 255), (code << 23) | (1 << 22), code << 23), torch.float32)


def pack_e2m1(low: Any, high: Any, rounding: str = "nearest") -> Any:
    """Two values as one `torch.float4_e2m1fn_x2`. Ties go to even, what is beyond 6 saturates, and NaN gives zero.

    >>> ops.pack_e2m1(x[..., 0::2], x[..., 1::2])
    """
    tracing.scope()
    if rounding not in ("nearest", "stochastic"):
        raise DefinitionError(f"ops.pack_e2m1 rounds nearest or stochastic, not {rounding!r:.20}.")

    def code(x: Any) -> Value:
        x = node("cast", [convert(as_value(x), torch.float32)], torch.float32, False, Strength.TENSOR)
        steps, step = _in_steps(F["where"](x != x, 0, F["minimum"](abs(x), 6)), 1, 1.0)
        whole = F["round"](steps) if rounding == "nearest" else _stochastic(steps, torch.int32, randomness.bits())
        size = convert(whole, torch.int32) + 2 * ((_bits(step) >> 23) - 126)
        return size | F["where"]((_bits(x) < 0) & (x == x), 8, 0)

    return elementwise(
        lambda a, b: F["bitcast"](convert(code(a) | (code(b) << 4), torch.uint8), E2M1_PAIR), [low, high]
    )


def unpack_e2m1(pair: Any) -> Any:
    """The two float32 values of a `torch.float4_e2m1fn_x2` or of a byte, the low nibble first.

    >>> low, high = ops.unpack_e2m1(packed[i, j])
    """

    def value(code: Value) -> Value:
        size = code & 7
        bits = F["where"](size < 2, size * (126 << 23), (size + 252) << 22)
        return F["copysign"](F["bitcast"](bits, torch.float32), F["where"](code & 8 == 0, 1.0, -1.0))

    def both(pair: Any) -> tuple[Value, Value]:
        byte = convert(F["bitcast"](pair, torch.uint8), torch.int32)
        return value(byte), value(byte >> 4)

    return elementwise(both, [pair])
