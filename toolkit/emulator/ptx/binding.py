"""How Triton's `inline_asm_elementwise` hands tensors to the asm: constraints, packing and operand order."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from toolkit.emulator.floats import Array
from toolkit.emulator.ptx.forms import QUAD, WIDTHS, number, ones, pack, unpack
from toolkit.emulator.ptx.parser import Negated, Operand, PtxProgram, PtxRegister, Vector, parse
from toolkit.emulator.ptx.syntax import PtxError

MAX_PACK = 64
_LANES_AT_ONCE = 1 << 15  # keeps the temporaries in the processor's cache
_LETTERS = {"b": "pred", "c": "b16", "h": "b16", "r": "b32", "f": "b32", "l": "b64", "N": "b64", "d": "b64"}


def run(program: PtxProgram, registers: dict[PtxRegister, Array], lanes: int, skew: float, unwritten: int) -> None:
    """Update `registers`. A lane that a predicate skips in a new register holds the bits of `unwritten`."""

    def read(operand: Operand, width: int) -> Array:
        if isinstance(operand, PtxRegister):
            return registers[operand] if operand.width == width else registers[operand] & ones(width)
        if isinstance(operand, Negated):
            return registers[operand.register] ^ 1
        if isinstance(operand, Vector):
            width //= len(operand.items)
            return pack([read(item, width) for item in operand.items], width)
        return np.full(lanes, operand, np.uint64)

    def write(operand: Operand, kind: str, bits: Array, active: Array | None) -> None:
        if isinstance(operand, Vector):
            width = WIDTHS[kind] // len(operand.items)
            for item, field in zip(operand.items, unpack(bits, width, len(operand.items)), strict=True):
                write(item, f"b{width}", field, active)
        elif isinstance(operand, PtxRegister):
            if operand.width > WIDTHS.get(kind, 1):
                bits = number(bits, kind).astype(np.uint64)
            if active is not None:
                bits = np.where(active, bits, registers.get(operand, np.uint64(unwritten)))
            registers[operand] = bits & ones(operand.width)

    for form, guard, outputs, inputs in program.statements:
        sources = []
        for operand, kind in zip(inputs, form.inputs, strict=True):
            if kind == QUAD and isinstance(operand, Vector):
                sources += [read(item, 32) for item in operand.items]
            else:
                sources.append(read(operand, WIDTHS.get(kind, 64)))
        results = form.family.function(form, *sources, **({"skew": skew} if form.family.approximate else {}))
        active = None if guard is None else read(guard, 1) != 0
        results = results if isinstance(results, tuple) else (results,)
        for operand, kind, bits in zip(outputs, form.outputs, results, strict=True):
            write(operand, kind, bits.astype(np.uint64, copy=False), active)


class Element(NamedTuple):
    """The element type of one tensor."""

    name: str
    bits: int
    floating: bool

    def per_register(self, pack: int) -> int:
        """Elements narrower than 32 bits share a register, the first in the lowest bits."""
        return min(max(32 // self.bits, 1), pack)

    @property
    def storage(self) -> str:
        return f"u{max(self.bits // 8, 1)}"


class Assembly(NamedTuple):
    """A parsed asm, with the registers of each tensor."""

    program: PtxProgram
    outputs: tuple[tuple[PtxRegister, ...], ...]
    inputs: tuple[tuple[PtxRegister, ...], ...]


def _registers(constraints: str) -> tuple[list[PtxRegister], int]:
    registers: list[PtxRegister] = []
    outputs = 0
    for item in (item.strip() for item in constraints.split(",")):
        if re.fullmatch(r"~\{\w+\}", item):
            continue
        if re.fullmatch(r"[0-9]{1,3}", item) and int(item) < outputs:  # an input tied to an output's register
            registers.append(registers[int(item)])
            continue
        match = re.fullmatch(rf"(=&?)?([{''.join(_LETTERS)}])", item)
        if match is None or (match[1] and outputs < len(registers)):
            raise PtxError(
                f"Cannot use the constraint {item!r:.20} in {constraints!r:.80}. List the outputs (=r) and then the "
                "inputs (r), each with h for 16 bits, r or f for 32, l or d for 64, or b for a predicate."
            )
        outputs += bool(match[1])
        registers.append(PtxRegister(f"${len(registers)}", _LETTERS[match[2]]))
    return registers, outputs


def _share(
    registers: list[PtxRegister], elements: Sequence[Element], pack: int, role: str
) -> list[tuple[PtxRegister, ...]]:
    counts = [pack // element.per_register(pack) for element in elements]
    if sum(counts) != len(registers):
        raise PtxError(
            f"The constraints list {len(registers)} {role} registers, but with pack={pack} the {role}s "
            f"({', '.join(element.name for element in elements):.200}) take {sum(counts)}. Elements narrower than "
            "32 bits share a register."
        )
    shares, remaining = [], iter(registers)
    for element, count in zip(elements, counts, strict=True):
        shares.append(tuple(next(remaining) for _ in range(count)))
        bits = element.bits * element.per_register(pack)
        for register in shares[-1]:
            widened = register.width > bits == element.bits and not (element.floating and bits > 8)
            if register.width != bits and not widened:
                raise PtxError(
                    f"{register.name} has {register.width} bits, but with pack={pack} it gets {bits} bits of "
                    f"{element.name}. Convert the tensor, or use h for 16 bits, r or f for 32, and l or d for 64."
                )
    return shares


@lru_cache(maxsize=256)
def assemble(
    asm: str, constraints: str, inputs: tuple[Element, ...], outputs: tuple[Element, ...], pack: int
) -> Assembly:
    """Parse the text, and check it against the constraints and the tensors' types."""
    if not 1 <= pack <= MAX_PACK or any(pack % element.per_register(pack) for element in inputs + outputs):
        raise PtxError(f"pack={pack} does not fill whole registers. Use a power of two from 1 to {MAX_PACK}.")
    if not outputs:
        raise PtxError("Inline PTX needs at least one output. Give its dtype.")
    registers, count = _registers(constraints)
    written = _share(registers[:count], outputs, pack, "output")
    read = _share(registers[count:], inputs, pack, "input")
    with np.errstate(all="ignore"):
        program = parse(asm, tuple(registers), frozenset(registers[count:]), count)
    return Assembly(program, tuple(written), tuple(read))


def _pass(assembly: Assembly, words: list[tuple[Array, int]], lanes: int, skew: float, junk: int) -> list[Array]:
    registers = {}
    for share, (columns, bits) in zip(assembly.inputs, words, strict=True):
        for column, register in enumerate(share):
            registers[register] = columns[:, column].astype(np.uint64)
            if register.width > bits:
                registers[register] |= np.uint64(junk) & ~ones(bits) & ones(register.width)
    run(assembly.program, registers, lanes, skew, junk)
    return [np.stack([registers[register] for register in share], 1) for share in assembly.outputs]


def execute(
    asm: str,
    constraints: str,
    inputs: Sequence[tuple[Array, Element]],
    outputs: Sequence[Element],
    pack: int,
    count: int,
    skew: float = 0.0,
) -> list[Array]:
    """Run the asm on flat arrays of `count` elements. The results are unsigned arrays that hold the outputs' bits."""
    assembly = assemble(asm, constraints, tuple(element for _, element in inputs), tuple(outputs), pack)
    if pack > 1 and any(element.bits == 1 for element in (*outputs, *(element for _, element in inputs))):
        raise PtxError("The evaluator does not pack bool elements. Use pack=1, or convert them to uint8.")
    lanes, words = -(-count // pack), []
    for array, element in inputs:
        padded = np.zeros(lanes * pack, element.storage)
        padded[:count] = array.view(element.storage)
        share = element.per_register(pack)
        words.append((padded.view(f"u{padded.itemsize * share}").reshape(lanes, pack // share), element.bits * share))
    widened = any(share[0].width > bits for share, (_, bits) in zip(assembly.inputs, words, strict=True))

    def results(part: slice, junk: int) -> list[Array]:
        columns = [(word[part], bits) for word, bits in words]
        raw = _pass(assembly, columns, part.stop - part.start, skew, junk)
        sizes = [element.bits * element.per_register(pack) for element in outputs]
        return [(a & ones(bits)).astype(f"u{max(bits // 8, 1)}").ravel() for a, bits in zip(raw, sizes, strict=True)]

    parts = []
    with np.errstate(all="ignore"):
        for start in range(0, max(lanes, 1), _LANES_AT_ONCE):
            part = slice(start, min(start + _LANES_AT_ONCE, lanes))
            parts.append(results(part, 0))
            # Bits that the GPU leaves undefined must not reach an output: a second run sets them the other way.
            if (widened or assembly.program.partly_written) and not all(
                map(np.array_equal, parts[-1], results(part, 2**64 - 1))
            ):
                raise PtxError(_undefined(widened, assembly.program.partly_written))
    columns = zip(*parts, strict=True)
    return [np.concatenate(c).view(element.storage)[:count] for c, element in zip(columns, outputs, strict=True)]


def _undefined(widened: bool, partly_written: bool) -> str:
    causes = {
        "the upper bits of an input that is narrower than its register (mask them, or widen the tensor)": widened,
        "a register that is only written under a predicate (give it a value first)": partly_written,
    }
    cause = ", or ".join(text for text, possible in causes.items() if possible)
    return f"The result of this PTX depends on bits that a GPU leaves undefined: {cause}."
