"""The table of instruction forms, and the integer helpers that their semantics share.

Every register is a uint64 array with a lane per call of the asm. A function in the table takes its `Form` and the
source operands, cut to their types' widths, and returns the destination (or a tuple of them).
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from toolkit.emulator.floats import Array

WIDTHS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "ue8m0x2", "e2m1x4"), 16),
    **dict.fromkeys(("e4m3x4", "e5m2x4", "e2m3x4", "e3m2x4"), 32),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "u16x2", "s16x2"), 32),
    **{"f64": 64, "f32x2": 64, "e2m1x2": 8, "u4": 4, "s4": 4, "u2": 2, "s2": 2, "pred": 1},
}
QUAD = "{4}f32"
ROUNDINGS = ("rn", "rna", "rz", "rm", "rp")
ROUND, MAY_ROUND = "(.rn|.rz|.rm|.rp)", "[.rn|.rz|.rm|.rp]"
INTEGERS = "(.u16|.u32|.u64|.s16|.s32|.s64)"

Semantics = TypeVar("Semantics", bound=Callable[..., Any])


@dataclass(frozen=True)
class Family:
    """One line of syntax: `[.a|.b]` is an optional choice and `(.a|.b)` a required one.

    In `operands`, T is the instruction's last type, D its first, W twice the width of T, `imm` a constant, and `cc`
    the carry flag, which is not written in the text. `|pred` is an optional second destination, and
    `{4}f32` a vector of four, which the function gets as four operands.
    """

    syntax: str
    operands: str
    function: Callable[..., Any]
    blackwell: bool
    approximate: bool


@dataclass(frozen=True)
class Form:
    """One spelling of an instruction, such as `add.rz.ftz.f32`."""

    name: str
    modifiers: frozenset[str]
    types: tuple[str, ...]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    family: Family

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]

    @property
    def type(self) -> str:
        return self.types[-1]

    @property
    def width(self) -> int:
        return WIDTHS[self.type]

    @property
    def rounding(self) -> str:
        return self.choice(*ROUNDINGS) or "rn"

    def choice(self, *options: str) -> str | None:
        """Whichever of these modifiers the form has."""
        return next((option for option in options if option in self.modifiers), None)


FAMILIES: dict[str, list[Family]] = {}


def instruction(
    operands: str, *syntaxes: str, blackwell: bool = False, approximate: bool = False
) -> Callable[[Semantics], Semantics]:
    """Enter a function in the table: `@instruction("T = T T", "add.sat.s32")`."""

    def enter(function: Semantics) -> Semantics:
        for syntax in syntaxes:
            opcode = re.split(r"\W", syntax)[0]
            FAMILIES.setdefault(opcode, []).append(Family(syntax, operands, function, blackwell, approximate))
        return function

    return enter


def split_name(name: str) -> tuple[frozenset[str], tuple[str, ...]]:
    """Modifiers and types. The assembler takes modifiers in any order, even after the types."""
    words = name.split(".")[1:]
    return frozenset(word for word in words if word not in WIDTHS), tuple(word for word in words if word in WIDTHS)


def _expand(family: Family) -> Iterator[Form]:
    pieces = re.findall(r"\[.*?\]|\(.*?\)|[^\[(]+", family.syntax)
    choices = [[""] * (piece[0] == "[") + piece.strip("[]()").split("|") for piece in pieces]
    for name in map("".join, itertools.product(*choices)):
        modifiers, types = split_name(name)
        letters = {"T": types[-1], "D": types[0], "W": f"{types[-1][0]}{2 * WIDTHS[types[-1]]}"}
        outputs, inputs = (tuple(letters.get(w, w) for w in side.split()) for side in family.operands.split("="))
        yield Form(name, modifiers, types, outputs, inputs, family)


@cache
def forms_of(opcode: str) -> dict[tuple[frozenset[str], tuple[str, ...]], list[Form]]:
    """An opcode's forms by `split_name`. Forms of one name differ in their number of operands."""
    table: dict[tuple[frozenset[str], tuple[str, ...]], list[Form]] = {}
    for family in FAMILIES[opcode]:
        for form in _expand(family):
            table.setdefault((form.modifiers, form.types), []).append(form)
    return table


def all_forms() -> list[Form]:
    """Every form that the evaluator knows."""
    return [form for opcode in sorted(FAMILIES) for group in forms_of(opcode).values() for form in group]


def ones(width: int) -> np.uint64:
    """A mask of the low `width` bits."""
    return np.uint64((1 << width) - 1)


def low_bits(count: Array) -> Array:
    """A mask of the low `count` bits in each lane. NumPy defines a shift by 64 or more as 0."""
    return (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)


def number(bits: Array, kind: str) -> Array:
    """The integer in the low bits of a register: int64 for a signed type, uint64 otherwise."""
    spare = 64 - WIDTHS[kind]
    return (bits << spare).view(np.int64) >> spare if kind[0] == "s" else bits & ones(64 - spare)


def limits(kind: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    width = WIDTHS[kind]
    return (-(1 << (width - 1)), (1 << (width - 1)) - 1) if kind[0] == "s" else (0, (1 << width) - 1)


def clamp(value: Array, kind: str) -> Array:
    """Saturate int64 or uint64 values to an integer type."""
    (least, greatest), held = limits(kind), np.iinfo(value.dtype)
    return np.clip(value, max(least, held.min), min(greatest, held.max))


def unpack(bits: Array, width: int, count: int) -> list[Array]:
    """Fields of `width` bits, the lowest first."""
    return [(bits >> (width * i)) & ones(width) for i in range(count)]


def pack(fields: list[Array], width: int) -> Array:
    """The inverse of `unpack`."""
    bits = np.zeros(len(fields[0]), np.uint64)
    for i, field in enumerate(fields):
        bits |= (field.astype(np.uint64, copy=False) & ones(width)) << (width * i)
    return bits


def by_element(kind: str, function: Callable[..., Array], *operands: Array) -> Array:
    """Apply `function(element type, *elements)` to a scalar type, or to both halves of an x2 type."""
    if not kind.endswith("x2"):
        return function(kind, *operands)
    width = WIDTHS[kind] // 2
    halves = zip(*(unpack(operand, width, 2) for operand in operands), strict=True)
    return pack([function(kind[:-2], *half) for half in halves], width)
