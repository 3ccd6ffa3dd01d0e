"""Correctly rounded floating-point arithmetic in f16, bf16, f32, f64 and their packed pairs."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from toolkit.emulator import floats
from toolkit.emulator.floats import BF16, F16, F32, F64, Array, Exact, Format
from toolkit.emulator.ptx.forms import MAY_ROUND, ROUND, Form, by_element, instruction

FORMATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}
HALVES, BRAINS = "(.f16|.f16x2)", "(.bf16|.bf16x2)"
QUIET_64, INVALID_64 = np.uint64(1 << 51), np.uint64(0xFFF8 << 48)


def flushed(form: Form, kind: str, bits: Array) -> Array:
    """An operand as the instruction reads it."""
    return FORMATS[kind].flush(bits) if "ftz" in form else bits


def read(form: Form, kind: str, bits: Array) -> Array:
    """The value of an operand."""
    return FORMATS[kind].decode(flushed(form, kind, bits))


def clamped(form: Form, target: Format, bits: Array) -> Array:
    """Apply `.sat`, which clamps to [0, 1] and makes NaN 0, or `.relu`, which keeps NaN."""
    if "sat" in form:
        value = target.decode(bits)
        return target.encode(np.where(value > 0, np.minimum(value, 1), 0.0))
    if "relu" in form:
        return np.where(bits & target.sign != 0, np.uint64(0), bits)
    return bits


def rounded(form: Form, target: Format, number: Exact) -> Array:
    """Round a result, and under `.ftz` flush it if it is subnormal."""
    bits = target.encode(number, form.rounding)
    if "ftz" not in form:
        return bits
    # The GPU rounds as if the exponent had no lower limit, and flushes what is then still too small.
    doubled = target.encode(number._replace(scale=number.scale + 1), form.rounding)
    return np.where(np.abs(target.decode(doubled)) < 2 * target.smallest_normal, bits & target.sign, bits)


def with_payload(result: Array, *operands: Array) -> Array:
    """f64 keeps the payload of a NaN operand, the first of these that is one. Narrower types do not."""
    nan = np.full_like(result, INVALID_64)
    for operand in reversed(operands):
        nan = np.where(np.isnan(F64.decode(operand)), operand | QUIET_64, nan)
    return np.where(np.isnan(F64.decode(result)), nan, result)


def _apply(form: Form, operation: Callable[..., Exact], operands: tuple[Array, ...], nans: tuple[int, ...]) -> Array:
    def element(kind: str, *bits: Array) -> Array:
        target = FORMATS[kind]
        result = clamped(form, target, rounded(form, target, operation(target, *(read(form, kind, b) for b in bits))))
        return with_payload(result, *(bits[i] for i in nans)) if target is F64 else result

    return by_element(form.type, element, *operands)


def _basic(opcode: str) -> tuple[str, ...]:
    tails = f"{MAY_ROUND}[.ftz][.sat].f32", f"{MAY_ROUND}.f64", f"[.rn][.ftz][.sat]{HALVES}", f"[.rn]{BRAINS}"
    return tuple(opcode + tail for tail in tails)


@instruction("T = T T", *_basic("add"), *_basic("sub"))
@instruction("T = T T", f"add{MAY_ROUND}[.ftz].f32x2", f"sub{MAY_ROUND}[.ftz].f32x2", blackwell=True)
def _add(form: Form, *operands: Array) -> Array:
    def add(target: Format, a: Array, b: Array) -> Exact:
        return floats.fused_multiply_add(a, np.ones_like(a), b if form.opcode == "add" else -b, target, form.rounding)

    return _apply(form, add, operands, (1, 0))


@instruction("T = T T", *_basic("mul"))
@instruction("T = T T", f"mul{MAY_ROUND}[.ftz].f32x2", blackwell=True)
def _multiply(form: Form, *operands: Array) -> Array:
    return _apply(form, lambda target, a, b: floats.multiply(a, b, target), operands, (1, 0))


@instruction("T = T T T", f"fma{ROUND}[.ftz][.sat].f32", f"fma{ROUND}.f64")
@instruction("T = T T T", f"mad{ROUND}[.ftz][.sat].f32", f"mad{ROUND}.f64")
@instruction("T = T T T", f"fma.rn[.ftz][.sat|.relu]{HALVES}", f"fma.rn[.relu]{BRAINS}")
@instruction("T = T T T", f"fma{ROUND}[.ftz].f32x2", blackwell=True)
def _fused_multiply_add(form: Form, *operands: Array) -> Array:
    def fuse(target: Format, a: Array, b: Array, c: Array) -> Exact:
        return floats.fused_multiply_add(a, b, c, target, form.rounding)

    return _apply(form, fuse, operands, (1, 2, 0))


@instruction(
    "D = T D", f"add{MAY_ROUND}[.sat].f32(.f16|.bf16)", f"sub{MAY_ROUND}[.sat].f32(.f16|.bf16)", blackwell=True
)
@instruction("D = T T D", f"fma{ROUND}[.sat].f32(.f16|.bf16)", blackwell=True)
def _mixed_precision(form: Form, *operands: Array) -> Array:
    """The 16-bit operands are widened, which is exact, and the result is rounded once."""
    factors, addend = [read(form, form.type, bits) for bits in operands[:-1]], F32.decode(operands[-1])
    a, b = factors if form.opcode == "fma" else (factors[0], np.ones_like(addend))
    result = floats.fused_multiply_add(a, b, -addend if form.opcode == "sub" else addend, F32, form.rounding)
    return clamped(form, F32, rounded(form, F32, result))


@instruction("T = T T", f"div{ROUND}[.ftz].f32", f"div{ROUND}.f64")
def _divide(form: Form, *operands: Array) -> Array:
    return _apply(form, lambda _, a, b: floats.divide(a, b), operands, (0, 1))


@instruction("T = T", f"rcp{ROUND}[.ftz].f32", f"rcp{ROUND}.f64")
def _reciprocal(form: Form, *operands: Array) -> Array:
    return _apply(form, lambda _, a: floats.divide(np.ones_like(a), a), operands, (0,))


@instruction("T = T", f"sqrt{ROUND}[.ftz].f32", f"sqrt{ROUND}.f64")
def _square_root(form: Form, *operands: Array) -> Array:
    return _apply(form, lambda _, a: floats.square_root(a), operands, (0,))


@instruction("T = T", "abs[.ftz](.f32|.f16|.f16x2)", "abs(.f64|.bf16|.bf16x2)")
@instruction("T = T", "neg[.ftz](.f32|.f16|.f16x2)", "neg(.f64|.bf16|.bf16x2)")
def _sign(form: Form, *operands: Array) -> Array:
    return _apply(form, lambda _, a: Exact(np.abs(a) if form.opcode == "abs" else -a), operands, (0,))


@instruction("T = T T", "copysign(.f32|.f64)")
def _copy_sign(form: Form, a: Array, b: Array) -> Array:
    sign = FORMATS[form.type].sign
    return a & sign | b & (sign - 1)


def _extremes(opcode: str) -> tuple[str, ...]:
    tails = "[.ftz][.NaN][.xorsign.abs](.f32|.f16|.f16x2)", f"[.NaN][.xorsign.abs]{BRAINS}", ".f64"
    return tuple(opcode + tail for tail in tails)


@instruction("T = T T", *_extremes("min"), *_extremes("max"))
@instruction("T = T T T", "min[.ftz][.NaN][.abs].f32", "max[.ftz][.NaN][.abs].f32", blackwell=True)
def _extreme(form: Form, *operands: Array) -> Array:
    def pick(kind: str, a: Array, b: Array) -> Array:
        target, a, b = FORMATS[kind], flushed(form, kind, a), flushed(form, kind, b)
        sign = (a ^ b) & target.sign if "xorsign" in form else np.uint64(0)
        if "abs" in form:
            a, b = a & (target.sign - 1), b & (target.sign - 1)
        x, y = target.decode(a), target.decode(b)
        less = (x < y) | ((x == y) & np.signbit(x))  # -0 is less than +0
        picked = np.where(np.isnan(y) | (~np.isnan(x) & (less == (form.opcode == "min"))), a, b)
        nan = (np.logical_or if "NaN" in form else np.logical_and)(np.isnan(x), np.isnan(y))
        result = np.where(nan, np.uint64(target.nan), picked | sign)
        return with_payload(result, b, a) if target is F64 else result

    return reduce(lambda a, b: by_element(form.type, pick, a, b), operands)
