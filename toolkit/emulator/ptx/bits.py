"""Moves, logic, shifts and bit fields."""

import numpy as np

from toolkit.emulator.floats import Array
from toolkit.emulator.ptx.forms import INTEGERS, Form, instruction, low_bits, number, ones, pack, unpack

_BITS = "(.b16|.b32|.b64)"
_WORDS = "(.u32|.u64|.s32|.s64)"
LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

# For each value of the selector's low two bits, the bytes that a named mode of prmt picks, one a hex digit.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@instruction("T = T", f"mov{_BITS}", f"mov{INTEGERS}", "mov(.pred|.f32|.f64)")
def _move(form: Form, a: Array) -> Array:
    return a


@instruction("T = T T", *(f"{opcode}(.pred|.b16|.b32|.b64)" for opcode in LOGIC))
def _logic(form: Form, a: Array, b: Array) -> Array:
    return LOGIC[form.opcode](a, b)


@instruction("T = T", "not(.pred|.b16|.b32|.b64)", f"cnot{_BITS}")
def _not(form: Form, a: Array) -> Array:
    return ~a if form.opcode == "not" else a == 0


@instruction("T = T T T imm", "lop3.b32")
def _truth_table(form: Form, a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros_like(a)
    for row in range(8):
        result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) & -((table >> row) & 1)
    return result


@instruction("T |pred = T T T imm pred", "lop3(.or|.and).b32")
def _truth_table_and_test(form: Form, a: Array, b: Array, c: Array, table: Array, q: Array) -> tuple[Array, Array]:
    result = _truth_table(form, a, b, c, table) & ones(32)
    return result, LOGIC["or" if "or" in form else "and"](result != 0, q != 0)


@instruction("T = T u32", f"shl{_BITS}", f"shr{_BITS}", f"shr{INTEGERS}")
def _shift(form: Form, a: Array, count: Array) -> Array:
    value = number(a, form.type)
    return a << count if form.opcode == "shl" else value >> count.astype(value.dtype)


@instruction("T = T T u32", "shf(.l|.r)(.clamp|.wrap).b32")
def _funnel_shift(form: Form, low: Array, high: Array, count: Array) -> Array:
    both, count = pack([low, high], 32), np.minimum(count, 32) if "clamp" in form else count & 31
    return both << count >> 32 if "l" in form else both >> count


@instruction("T = T T T", f"prmt.b32[{'|'.join('.' + mode for mode in _PERMUTATIONS)}]")
def _permute(form: Form, a: Array, b: Array, selector: Array) -> Array:
    if mode := form.choice(*_PERMUTATIONS):
        selector = np.array(_PERMUTATIONS[mode], np.uint64)[selector & 3]
    both, picked = pack([a, b], 32), []
    for digit in unpack(selector, 4, 4):
        byte = (both >> (digit & 7) * 8) & 0xFF
        picked.append(np.where(digit & 8, (byte >> 7) * 0xFF, byte))
    return pack(picked, 8)


def population(a: Array) -> Array:
    """The number of set bits in each uint64."""
    return np.unpackbits(np.ascontiguousarray(a).view(np.uint8)).reshape(-1, 64).sum(1, dtype=np.uint64)


def bit_length(a: Array) -> Array:
    """One more than the position of the highest set bit in each uint64."""
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | (a >> shift)
    return population(a)


@instruction("u32 = T", "popc(.b32|.b64)", "clz(.b32|.b64)")
def _count(form: Form, a: Array) -> Array:
    return population(a) if form.opcode == "popc" else form.width - bit_length(a)


@instruction("u32 = T", f"bfind[.shiftamt]{_WORDS}")
def _highest_bit(form: Form, a: Array) -> Array:
    length = bit_length(np.where(number(a, form.type) < 0, ~a & ones(form.width), a))
    return np.where(length == 0, ones(32), form.width - length if "shiftamt" in form else length - 1)


@instruction("T = T u32 s32", "fns.b32")
def _nth_set_bit(form: Form, mask: Array, base: Array, offset: Array) -> Array:
    start, steps = base.astype(np.int64), number(offset, "s32")
    found, seen = np.full(len(mask), -1), np.zeros_like(steps)
    for distance in range(32):
        position = start + np.sign(steps) * distance
        hit = (position >= 0) & (position < 32) & ((mask >> position.astype(np.uint64)) & 1 == 1)
        seen += hit
        found = np.where(hit & (seen == np.maximum(np.abs(steps), 1)), position, found)
    # The manual leaves a base past 31 undefined. These are an H100's answers to that, and to the least offset.
    return np.select([steps == -(2**31), start > 31], [0, -1], found)


@instruction("T = T", "brev(.b32|.b64)")
def _reverse(form: Form, a: Array) -> Array:
    return pack(unpack(a, 1, form.width)[::-1], 1)


def _field(form: Form, start: Array, length: Array) -> tuple[Array, Array]:
    # The manual cuts both to 8 bits. The GPU does so for 32-bit types only.
    return (start & 0xFF, length & 0xFF) if form.width == 32 else (start, length)


@instruction("T = T u32 u32", f"bfe{_WORDS}")
def _extract(form: Form, a: Array, start: Array, length: Array) -> Array:
    start, length = _field(form, start, length)
    value = number(a, form.type)
    field = (value >> start.astype(value.dtype)).astype(np.uint64) & low_bits(length)
    if form.type[0] == "u":
        return field
    negative = (length != 0) & ((field >> (np.minimum(length, 64) - 1)) & 1 == 1)
    return np.where(negative, field | ~low_bits(length), field)


@instruction("T = T T u32 u32", "bfi(.b32|.b64)")
def _insert(form: Form, a: Array, b: Array, start: Array, length: Array) -> Array:
    start, length = _field(form, start, length)
    mask = low_bits(length) << start
    return (a << start) & mask | b & ~mask


def _position(form: Form, count: Array) -> Array:
    return np.minimum(count, 32) if "clamp" in form else count & 31


@instruction("T = T u32", "szext(.clamp|.wrap)(.u32|.s32)")
def _extend(form: Form, a: Array, length: Array) -> Array:
    return _extract(form, a, np.zeros_like(a), _position(form, length))


@instruction("T = u32 u32", "bmsk(.clamp|.wrap).b32")
def _mask(form: Form, start: Array, length: Array) -> Array:
    return low_bits(_position(form, length)) << _position(form, start)
