"""`cvt`: between integers and floats, and to and from tf32 and the packed 8-, 6- and 4-bit floats."""

import numpy as np

from toolkit.emulator import floats
from toolkit.emulator.floats import BF16, F16, F32, F64, TF32, Array, Exact
from toolkit.emulator.ptx.arithmetic import FORMATS, clamped, rounded
from toolkit.emulator.ptx.forms import (
    MAY_ROUND,
    QUAD,
    ROUND,
    WIDTHS,
    Form,
    clamp,
    instruction,
    limits,
    number,
    pack,
    unpack,
)

_INTEGERS = ("u8", "u16", "u32", "u64", "s8", "s16", "s32", "s64")
_ANY_INTEGER = f"({'|'.join('.' + kind for kind in _INTEGERS)})"
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_WHOLE, _MAY_WHOLE = "(.rni|.rzi|.rmi|.rpi)", "[.rni|.rzi|.rmi|.rpi]"
_PAIRS = {"f16x2": F16, "bf16x2": BF16, "e4m3x2": floats.E4M3, "e5m2x2": floats.E5M2}
_PAIRS |= {"e2m1x2": floats.E2M1, "e2m3x2": floats.E2M3, "e3m2x2": floats.E3M2}
_FP8, _FP6_FP4 = "(.e4m3x2|.e5m2x2)", "(.e2m1x2|.e2m3x2|.e3m2x2)"
_NARROW = "(.e4m3x2|.e5m2x2|.e2m1x2|.e2m3x2|.e3m2x2)"


def _can_overflow(target: str) -> str:
    """The integer types that `.sat` is allowed from: those with a value that `target` lacks."""
    least, greatest = limits(target)
    return "|".join(f".{kind}" for kind in _INTEGERS if limits(kind)[0] < least or limits(kind)[1] > greatest)


@instruction("D = T", f"cvt{_ANY_INTEGER}{_ANY_INTEGER}", *(f"cvt.sat.{to}({_can_overflow(to)})" for to in _INTEGERS))
def _between_integers(form: Form, a: Array) -> Array:
    value = number(a, form.type)
    return clamp(value, form.types[0]) if "sat" in form else value


@instruction("D = T", f"cvt{ROUND}[.ftz][.sat].f32{_ANY_INTEGER}", f"cvt{ROUND}[.sat](.f16|.f64){_ANY_INTEGER}")
@instruction("D = T", f"cvt{ROUND}.bf16{_ANY_INTEGER}")
def _integer_to_float(form: Form, a: Array) -> Array:
    target = FORMATS[form.types[0]]
    return clamped(form, target, target.encode(floats.from_integer(number(a, form.type)), form.rounding))


def _source(form: Form, a: Array) -> Array:
    """In `cvt`, `.ftz` concerns f32 alone, and an H100 ignores it on the way to f16."""
    flushes = "ftz" in form and form.type == "f32" and form.types[0] != "f16"
    return FORMATS[form.type].decode(F32.flush(a) if flushes else a)


def truncate(whole: Array, kind: str, from_f64: bool) -> Array:
    """Whole float64 values as an integer type, saturated. NaN is 0, or the top bit where either type has 64 bits."""
    least, greatest = limits(kind)
    inside = (whole >= least) & (whole < float(greatest + 1))
    value = np.where(inside, whole, 0).astype(np.int64 if least else np.uint64)
    nan = (least or greatest // 2 + 1) if from_f64 or WIDTHS[kind] == 64 else 0
    return np.select(
        [inside, whole < 0, whole > 0], [value, *np.array([least, greatest], value.dtype)], value.dtype.type(nan)
    )


@instruction("D = T", f"cvt{_WHOLE}[.ftz][.sat]{_ANY_INTEGER}.f32", f"cvt{_WHOLE}[.sat]{_ANY_INTEGER}(.f16|.f64)")
@instruction("D = T", f"cvt{_WHOLE}{_ANY_INTEGER}.bf16")
def _float_to_integer(form: Form, a: Array) -> Array:
    whole = _TO_WHOLE[form.choice(*_TO_WHOLE) or ""](_source(form, a))
    return truncate(whole, form.types[0], form.type == "f64")


@instruction("D = T", f"cvt{_MAY_WHOLE}[.ftz][.sat].f32.f32", f"cvt{_MAY_WHOLE}[.sat](.f16.f16|.f64.f64)")
@instruction("D = T", f"cvt{_MAY_WHOLE}.bf16.bf16", f"cvt{MAY_ROUND}(.bf16.f16|.f16.bf16|.f64.bf16)")
@instruction("D = T", "cvt[.ftz][.sat](.f32.f16|.f64.f32)", "cvt[.sat].f64.f16", f"cvt{MAY_ROUND}[.ftz].f32.bf16")
@instruction("D = T", f"cvt{ROUND}[.ftz][.sat](.f16.f32|.f32.f64)", f"cvt{ROUND}[.sat].f16.f64")
@instruction("D = T", f"cvt{ROUND}[.ftz].bf16.f32", f"cvt{ROUND}.bf16.f64")
def _between_floats(form: Form, a: Array) -> Array:
    target, source, value = FORMATS[form.types[0]], FORMATS[form.type], _source(form, a)
    if target is source and form.width > 16 and not form.modifiers:
        return a
    if target is F32 and source is BF16 and "ftz" not in form:
        return a << 16
    if source is F32 and "ftz" in form:  # flushing is a multiplication, which drops a NaN's payload
        a = np.where(np.isnan(value), np.uint64(F32.nan), a)
    if whole := form.choice(*_TO_WHOLE):
        value = _TO_WHOLE[whole](value)
    bits = rounded(form, target, Exact(value)) if target is F32 else target.encode(value, form.rounding)
    if F64 in (target, source):  # these keep the sign of a NaN, and as much of its payload as fits
        payload = a << (64 - source.mantissa_bits) >> (64 - target.mantissa_bits)
        quiet = target.largest + 1 | 1 << (target.mantissa_bits - 1)
        bits = np.where(np.isnan(value), (a & source.sign != 0) * np.uint64(target.sign) | quiet | payload, bits)
    return clamped(form, target, bits)


def _narrowed(form: Form, target: floats.Format, value: Array) -> Array:
    return clamped(form, target, target.encode(value, form.rounding, saturate="satfinite" in form))


@instruction("D = T", "cvt(.rn|.rz)(.relu|.satfinite|.relu.satfinite)(.f16|.bf16).f32")
def _to_half(form: Form, a: Array) -> Array:
    return _narrowed(form, FORMATS[form.types[0]], F32.decode(a))


@instruction("D = T", "cvt.rna[.satfinite].tf32.f32")
def _to_tf32_ties_away(form: Form, a: Array) -> Array:
    """The GPU does this in integer arithmetic, so a NaN with a low payload comes out as infinity or a number."""
    bits = np.where(np.isfinite(F32.decode(a)), a + 0x1000, a) >> 13 << 13
    return np.where(np.isfinite(F32.decode(bits)), bits, bits - 0x2000) if "satfinite" in form else bits


@instruction("D = T", "cvt(.rn|.rz)[.relu].tf32.f32")
@instruction("D = T", "cvt(.rn|.rz).satfinite[.relu].tf32.f32", blackwell=True)
def _to_tf32(form: Form, a: Array) -> Array:
    return _narrowed(form, TF32, F32.decode(a)) << 13


@instruction("D = T T", "cvt(.rn|.rz)[.relu][.satfinite](.f16x2|.bf16x2).f32", f"cvt.rn.satfinite[.relu]{_FP8}.f32")
@instruction("D = T T", f"cvt.rn.satfinite[.relu]{_FP6_FP4}.f32", blackwell=True)
def _to_pair(form: Form, upper: Array, lower: Array) -> Array:
    kind = form.types[0]
    return pack([_narrowed(form, _PAIRS[kind], F32.decode(half)) for half in (lower, upper)], WIDTHS[kind] // 2)


@instruction("D = T", f"cvt.rn.satfinite[.relu]{_FP8}.f16x2", f"cvt.rn[.relu].f16x2{_FP8}")
@instruction("D = T", f"cvt.rn[.relu].f16x2{_FP6_FP4}", f"cvt.rn.satfinite[.relu]{_FP6_FP4}.f16x2", blackwell=True)
@instruction("D = T", f"cvt.rn.satfinite[.relu]{_NARROW}.bf16x2", blackwell=True)
@instruction("D = T", f"cvt.rn[.relu][.satfinite].bf16x2{_NARROW}", blackwell=True)
@instruction("D = T b16", f"cvt.rn[.relu][.satfinite].scaled::n2::ue8m0.bf16x2{_NARROW}", blackwell=True)
def _between_pairs(form: Form, a: Array, scales: Array | None = None) -> Array:
    kind, values = form.types[0], [_PAIRS[form.type].decode(half) for half in unpack(a, form.width // 2, 2)]
    if scales is not None:
        values = [value * scale for value, scale in zip(values, _scale_values(scales), strict=True)]
    return pack([_narrowed(form, _PAIRS[kind], value) for value in values], WIDTHS[kind] // 2)


def _stochastic(form: Form, values: list[Array], random: list[Array]) -> Array:
    """`values` and their `random` fractions of a ULP start with the one that goes in the lowest bits."""
    kind = form.types[0]
    target, saturate = _PAIRS[kind.replace("x4", "x2")], "satfinite" in form
    fields = [target.encode_stochastically(F32.decode(v), r, saturate) for v, r in zip(values, random, strict=True)]
    return pack([clamped(form, target, field) for field in fields], WIDTHS[kind] // len(values))


@instruction("D = T T b32", "cvt.rs[.relu][.satfinite](.f16x2|.bf16x2).f32", blackwell=True)
def _to_pair_stochastically(form: Form, upper: Array, lower: Array, rbits: Array) -> Array:
    """f16 takes the low 13 bits of each half of `rbits`."""
    count = 1 << (F32.mantissa_bits - _PAIRS[form.types[0]].mantissa_bits)
    return _stochastic(form, [lower, upper], [half % count / count for half in unpack(rbits, 16, 2)])


@instruction(f"D = {QUAD} b32", f"cvt.rs[.relu].satfinite{_NARROW.replace('x2', 'x4')}.f32", blackwell=True)
def _to_quad_stochastically(form: Form, a: Array, b: Array, e: Array, f: Array, rbits: Array) -> Array:
    """The manual says which 16 bits two values share. Public probes of sm_100 show that one reverses them."""
    if form.types[0] == "e2m1x4":
        quarters = unpack(rbits, 8, 4)
        shared = [pack(quarters[0::2], 8), pack(quarters[1::2], 8)]
    else:
        shared = unpack(rbits, 16, 2)
    random = [bits / 2**16 for half in shared for bits in (half, pack(unpack(half, 1, 16)[::-1], 1))]
    return _stochastic(form, [f, e, b, a], random)


def _scale_values(pair: Array) -> list[Array]:
    return [np.where(half == 255, np.nan, np.exp2(half - 127.0)) for half in unpack(pair, 8, 2)]


@instruction("D = T T", "cvt(.rz|.rp)[.satfinite].ue8m0x2.f32", blackwell=True)
@instruction("D = T", "cvt(.rz|.rp)[.satfinite].ue8m0x2.bf16x2", blackwell=True)
def _to_scales(form: Form, a: Array, b: Array | None = None) -> Array:
    def scale(value: Array) -> Array:
        fraction, exponent = np.frexp(np.maximum(np.abs(value), 2.0**-127))
        biased = np.where(np.isinf(value), 255, exponent + 126 + ((fraction > 0.5) & ("rp" in form)))
        return np.where(np.isnan(value), 255, np.minimum(biased, 254 if "satfinite" in form else 255))

    values = map(BF16.decode, unpack(a, 16, 2)) if b is None else map(F32.decode, (b, a))
    return pack([scale(value) for value in values], 8)


@instruction("D = T", "cvt.rn.bf16x2.ue8m0x2", blackwell=True)
def _from_scales(form: Form, a: Array) -> Array:
    return pack([BF16.encode(value) for value in _scale_values(a)], 16)


@instruction("b32 = s32 s32", "cvt.pack.sat(.u16|.s16).s32")
@instruction("b32 = s32 s32 b32", "cvt.pack.sat(.u8|.s8|.u4|.s4|.u2|.s2).s32.b32")
def _pack_integers(form: Form, upper: Array, lower: Array, rest: Array | None = None) -> Array:
    kind = form.types[0]
    pair = pack([clamp(number(half, "s32"), kind) for half in (lower, upper)], WIDTHS[kind])
    return pair if rest is None else pair | rest << (2 * WIDTHS[kind])
