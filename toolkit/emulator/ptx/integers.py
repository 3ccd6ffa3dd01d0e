"""Integer arithmetic."""

import numpy as np

from toolkit.emulator.floats import Array
from toolkit.emulator.ptx.forms import INTEGERS, Form, by_element, clamp, instruction, number, ones, unpack

_WORDS = "(.u32|.s32|.u64|.s64)"
_NARROW = "(.u16|.u32|.s16|.s32)"


@instruction("T = T T", f"add{INTEGERS}", "add(.u16x2|.s16x2)", "add.sat.s32", f"sub{INTEGERS}", "sub.sat.s32")
def _add(form: Form, a: Array, b: Array) -> Array:
    def add(kind: str, a: Array, b: Array) -> Array:
        total = (np.add if form.opcode == "add" else np.subtract)(number(a, kind), number(b, kind))
        return clamp(total, kind) if "sat" in form else total

    return by_element(form.type, add, a, b)


def high_product(a: Array, b: Array, signed: bool) -> Array:
    """The upper 64 bits of the product of two uint64 arrays."""
    (a0, a1), (b0, b1) = unpack(a, 32, 2), unpack(b, 32, 2)
    first = a1 * b0 + (a0 * b0 >> 32)
    second = a0 * b1 + (first & ones(32))
    high = a1 * b1 + (first >> 32) + (second >> 32)
    return high - (a >> 63) * b - (b >> 63) * a if signed else high


def _product(form: Form, a: Array, b: Array) -> Array:
    if "hi" in form and form.width == 64:
        return high_product(a, b, form.type == "s64")
    if form.opcode.endswith("24"):
        product = (number(a << 8, form.type) >> 8) * (number(b << 8, form.type) >> 8)
        return (product >> 16 if "hi" in form else product).astype(np.uint64)
    product = number(a, form.type) * number(b, form.type)
    return (product >> form.width if "hi" in form else product).astype(np.uint64)


instruction("T = T T", f"mul(.hi|.lo){INTEGERS}", "mul24(.hi|.lo)(.u32|.s32)")(_product)
instruction("W = T T", f"mul.wide{_NARROW}")(_product)


@instruction("T = T T T", f"mad(.hi|.lo){INTEGERS}", "mad.hi.sat.s32", "mad24(.hi|.lo)(.u32|.s32)", "mad24.hi.sat.s32")
@instruction("W = T T W", f"mad.wide{_NARROW}")
def _multiply_add(form: Form, a: Array, b: Array, c: Array) -> Array:
    product = _product(form, a, b)
    return clamp(number(product, "s32") + number(c, "s32"), "s32") if "sat" in form else product + c


@instruction("T cc = T T", f"add.cc{_WORDS}", f"sub.cc{_WORDS}")
@instruction("T cc = T T cc", f"addc.cc{_WORDS}", f"subc.cc{_WORDS}")
@instruction("T = T T cc", f"addc{_WORDS}", f"subc{_WORDS}")
def _add_with_carry(form: Form, a: Array, b: Array, carry: Array | None = None) -> tuple[Array, ...]:
    # The GPU subtracts by adding the complement, so its flag is set when there is no borrow.
    subtract = form.opcode.startswith("sub")
    if subtract:
        b = ~b & ones(form.width)
    partial = (a + b) & ones(form.width)
    total = (partial + (np.uint64(subtract) if carry is None else carry)) & ones(form.width)
    return (total, (partial < a) | (total < partial))[: len(form.outputs)]


@instruction("T cc = T T T", f"mad(.hi|.lo).cc{_WORDS}")
@instruction("T cc = T T T cc", f"madc(.hi|.lo).cc{_WORDS}")
@instruction("T = T T T cc", f"madc(.hi|.lo){_WORDS}")
def _multiply_add_with_carry(form: Form, a: Array, b: Array, c: Array, carry: Array | None = None) -> tuple[Array, ...]:
    return _add_with_carry(form, _product(form, a, b) & ones(form.width), c, carry)


@instruction("T = T T T", f"sad{INTEGERS}")
def _sum_of_absolute_differences(form: Form, a: Array, b: Array, c: Array) -> Array:
    return c + np.where(number(a, form.type) < number(b, form.type), b - a, a - b)


@instruction("T = T T", f"div{INTEGERS}", f"rem{INTEGERS}")
def _divide(form: Form, a: Array, b: Array) -> Array:
    x, y = number(a, form.type), number(b, form.type)
    quotient, remainder = np.divmod(np.abs(x).astype(np.uint64), np.abs(y).astype(np.uint64))
    result, negative = (quotient, (x < 0) != (y < 0)) if form.opcode == "div" else (remainder, x < 0)
    # The manual leaves a division by zero to the machine. An H100 sets every bit.
    return np.where(b == 0, ones(64), np.where(negative, -result, result))


@instruction("T = T", "abs(.s16|.s32|.s64)", "neg(.s16|.s32|.s64)")
def _sign(form: Form, a: Array) -> Array:
    return (np.abs if form.opcode == "abs" else np.negative)(number(a, form.type))


@instruction("T = T T", f"min{INTEGERS}", "min(.u16x2|.s16x2)", "min.relu(.s16x2|.s32)")
@instruction("T = T T", f"max{INTEGERS}", "max(.u16x2|.s16x2)", "max.relu(.s16x2|.s32)")
def _extreme(form: Form, a: Array, b: Array) -> Array:
    def pick(kind: str, a: Array, b: Array) -> Array:
        picked = (np.minimum if form.opcode == "min" else np.maximum)(number(a, kind), number(b, kind))
        return np.maximum(picked, 0) if "relu" in form else picked

    return by_element(form.type, pick, a, b)


@instruction("b32 = b32 b32 b32", "dp4a(.u32|.s32)(.u32|.s32)", "dp2a(.lo|.hi)(.u32|.s32)(.u32|.s32)")
def _dot_product(form: Form, a: Array, b: Array, c: Array) -> Array:
    width = 8 if form.opcode == "dp4a" else 16
    left = [number(field, f"{form.types[0][0]}{width}") for field in unpack(a, width, 32 // width)]
    right = [number(field, f"{form.types[1][0]}8") for field in unpack(b >> 16 if "hi" in form else b, 8, len(left))]
    return sum((x.astype(np.uint64) * y.astype(np.uint64) for x, y in zip(left, right, strict=True)), c)
