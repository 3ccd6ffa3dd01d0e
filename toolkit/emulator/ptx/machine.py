"""Run a parsed program on all lanes at once."""

import numpy as np

from toolkit.emulator.floats import Array
from toolkit.emulator.ptx.forms import QUAD, WIDTHS, number, ones, pack, unpack
from toolkit.emulator.ptx.parser import Negated, Operand, PtxProgram, PtxRegister, Vector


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
