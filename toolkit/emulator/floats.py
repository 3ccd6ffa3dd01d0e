"""Binary floating-point formats, and correctly rounded arithmetic on them in every IEEE rounding mode.

Bit patterns travel as uint64 arrays and values as float64 arrays, which hold every narrower format exactly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


class Exact(NamedTuple):
    """A real number: `value * 2**scale`, plus a remainder under half a float64 ULP that has the sign of `rest`."""

    value: Array
    rest: Array | None = None
    scale: Array | int = 0


@dataclass(frozen=True)
class Format:
    """A sign bit, an exponent and a mantissa. `specials` says what the format has beside finite numbers."""

    exponent_bits: int
    mantissa_bits: int
    specials: Literal["ieee", "nan", "unsigned nan", "none"] = "ieee"
    extra_bias: int = 0

    @cached_property
    def sign(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @cached_property
    def nan(self) -> int:
        """The NaN that NVIDIA's arithmetic gives, or the largest number where the format has no NaN."""
        return self.sign if self.specials == "unsigned nan" else self.sign - 1

    @cached_property
    def largest(self) -> int:
        """The bits of the largest finite number."""
        return self.sign - 1 - {"ieee": 1 << self.mantissa_bits, "nan": 1}.get(self.specials, 0)

    @cached_property
    def least_exponent(self) -> int:
        """The exponent of the smallest subnormal number."""
        return 2 - (1 << (self.exponent_bits - 1)) - self.extra_bias - self.mantissa_bits

    @cached_property
    def smallest_normal(self) -> float:
        return 2.0 ** (self.least_exponent + self.mantissa_bits)

    @cached_property
    def _values(self) -> Array:
        magnitude = np.arange(self.sign)
        exponent, mantissa = np.divmod(magnitude, 1 << self.mantissa_bits)
        mantissa += (exponent > 0) << self.mantissa_bits
        values = np.ldexp(mantissa.astype(np.float64), np.maximum(exponent - 1, 0) + self.least_exponent)
        values[self.largest + 1 :] = np.nan
        if self.specials == "ieee":
            values[self.largest + 1] = np.inf
        values = np.concatenate([values, -values])
        if self.specials == "unsigned nan":
            values[self.sign] = np.nan
        return values

    def decode(self, bits: Array) -> Array:
        """The values of bit patterns."""
        if self is F64:
            return bits.view(np.float64)
        if self is F32:
            return bits.astype(np.uint32, copy=False).view(np.float32).astype(np.float64)
        return self._values[bits.astype(np.intp) & (2 * self.sign - 1)]

    def flush(self, bits: Array) -> Array:
        """Subnormal numbers become zeros of the same sign."""
        return np.where((bits & (self.sign - 1)) >> self.mantissa_bits == 0, bits & self.sign, bits)

    def ulp(self, value: Array) -> Array:
        """The gap between neighbouring numbers of this format at `value`."""
        exponent = np.frexp(np.maximum(np.abs(value), self.smallest_normal))[1]
        return np.ldexp(1.0, exponent - 1 - self.mantissa_bits)

    def encode(self, number: Exact | Array, mode: str = "rn", saturate: bool = False) -> Array:
        """Round once: to nearest even ("rn") or away ("rna"), to zero ("rz"), down ("rm") or up ("rp").

        With `saturate`, and in formats with no infinity, what is too large becomes the largest finite number.
        """
        value, rest, scale = number if isinstance(number, Exact) else Exact(number)
        if self is F32 and mode == "rn" and rest is None and not saturate and isinstance(scale, int) and not scale:
            return np.where(np.isnan(value), self.nan, value.astype(np.float32).view(np.uint32)).astype(np.uint64)
        negative, finite = np.signbit(value), np.isfinite(value)
        fraction, exponent = np.frexp(np.where(finite, np.abs(value), 0.0))
        exponent = np.where(fraction == 0, self.least_exponent, exponent + scale)
        quantum = np.maximum(exponent - 1 - self.mantissa_bits, self.least_exponent)
        steps = np.ldexp(fraction, np.maximum(exponent - quantum, -60))
        whole = np.floor(steps)
        part = steps - whole
        binade = np.minimum(quantum - self.least_exponent, 1 << self.exponent_bits).astype(np.uint64)
        bits = whole.astype(np.uint64) + (binade << self.mantissa_bits)

        beyond = np.zeros_like(part) if rest is None else np.where(negative, -rest, rest)
        outward = np.ones_like(negative)
        if mode in ("rn", "rna"):
            tie_up = (beyond > 0) | ((beyond == 0) & ((bits & 1 == 1) | (mode == "rna")))
            bits += (part > 0.5) | ((part == 0.5) & tie_up)
        else:
            outward = {"rz": ~outward, "rm": negative, "rp": ~negative}[mode]
            bits += outward & ((part > 0) | (beyond > 0))
            bits -= ~outward & (part == 0) & (beyond < 0)

        infinity = self.largest + (self.specials == "ieee" and not saturate)
        bits = np.minimum(bits, np.where(outward, np.uint64(infinity), np.uint64(self.largest)))
        bits = np.where(finite, bits, np.uint64(infinity))
        if self.specials == "unsigned nan":
            negative = negative & (bits != 0)
        return np.where(np.isnan(value), np.uint64(self.nan), bits | negative * np.uint64(self.sign))

    def encode_stochastically(self, value: Array, random: Array, saturate: bool = False) -> Array:
        """Round away from zero where `random`, a fraction of one ULP, and the part that is cut off add up to a ULP."""
        ulp = self.ulp(value)
        steps = np.abs(value) / ulp
        whole = np.floor(steps)
        return self.encode(np.copysign((whole + (steps - whole >= 1 - random)) * ulp, value), "rn", saturate)


F64, F32, F16, BF16, TF32 = Format(11, 52), Format(8, 23), Format(5, 10), Format(8, 7), Format(8, 10)
E4M3, E5M2 = Format(4, 3, "nan"), Format(5, 2)
E4M3_FNUZ, E5M2_FNUZ = Format(4, 3, "unsigned nan", 1), Format(5, 2, "unsigned nan", 1)
E2M1, E2M3, E3M2 = Format(2, 1, "none"), Format(2, 3, "none"), Format(3, 2, "none")


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's exact product, for factors near 1."""

    def halves(x: Array) -> tuple[Array, Array]:
        spread = x * (2.0**27 + 1)
        high = spread - (spread - x)
        return high, x - high

    (a1, a0), (b1, b0), product = halves(a), halves(b), a * b
    return product, ((a1 * b1 - product) + a1 * b0 + a0 * b1) + a0 * b0


def _round_to_odd(value: Array, rest: Array) -> Array:
    """A float64 that any narrower format rounds as it would round the exact `value + rest`."""
    inexact = (np.abs(rest) > 0) & (value.view(np.uint64) & 1 == 0)
    return np.where(inexact, np.nextafter(value, np.copysign(np.inf, rest)), value)


def fused_multiply_add(a: Array, b: Array, c: Array, target: Format, mode: str = "rn") -> Exact:
    """`a * b + c` for operands of the format `target`. The mode only decides the sign of an exact zero."""
    if mode == "rm":
        value, rest, scale = fused_multiply_add(-a, b, -c, target)
        return Exact(-value, None if rest is None else -rest, scale)
    if target is not F64:  # the product is exact in float64
        return Exact(_round_to_odd(*_two_sum(a * b, c)))
    (fa, ea), (fb, eb), (fc, ec) = np.frexp(a), np.frexp(b), np.frexp(c)
    scale = np.where(c == 0, ea + eb, np.where(fa * fb == 0, ec, np.maximum(ea + eb, ec)))
    # A term 200 binades below the other only breaks ties, so it need not shrink further and underflow.
    high, low = (np.ldexp(term, np.clip(ea + eb - scale, -200, 0)) for term in _two_product(fa, fb))
    tail, lowest = _two_sum(np.ldexp(fc, np.clip(ec - scale, -200, 0)), low)
    head, middle = _two_sum(high, tail)
    value, rest = _two_sum(head, _round_to_odd(*_two_sum(middle, lowest)))
    special = ~np.isfinite(value) | (value == 0)
    plain = np.where(np.isfinite(value) & (fc != 0), 0.0, fa * fb + fc)
    return Exact(np.where(special, plain, value), np.where(special, 0.0, rest), scale)


def multiply(a: Array, b: Array, target: Format) -> Exact:
    """`a * b`."""
    return fused_multiply_add(a, b, np.full_like(a, -0.0), target) if target is F64 else Exact(a * b)


def divide(a: Array, b: Array) -> Exact:
    """`a / b`."""
    (fa, ea), (fb, eb) = np.frexp(a), np.frexp(b)
    quotient = fa / fb
    high, low = _two_product(quotient, fb)
    return Exact(quotient, np.nan_to_num(((fa - high) - low) * np.sign(fb)), ea - eb)


def square_root(a: Array) -> Exact:
    """The square root of `a`."""
    fraction, exponent = np.frexp(a)
    fraction = np.ldexp(fraction, exponent & 1)
    root = np.sqrt(fraction)
    high, low = _two_product(root, root)
    return Exact(root, np.nan_to_num((fraction - high) - low), exponent >> 1)


def from_integer(number: Array) -> Exact:
    """An int64 or uint64 array, which float64 alone could not hold."""
    return Exact(*_two_sum((number >> 32).astype(np.float64) * 2.0**32, (number & 0xFFFFFFFF).astype(np.float64)))
