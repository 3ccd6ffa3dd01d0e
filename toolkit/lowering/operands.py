"""Matching tensors to the registers of inline assembly, by the rules of Triton's `inline_asm_elementwise`."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from toolkit.lowering import asm_text, dtypes
from toolkit.lowering.asm_call import AsmCall
from toolkit.lowering.asm_text import WIDTHS, Register
from toolkit.lowering.errors import DefinitionError
from toolkit.memory import BITS

MAX_PACK = 16
_FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
_PAIRS = {"f16x2": torch.float16, "bf16x2": torch.bfloat16}
_INTEGERS = {f"{sign}{8 * size}": dtype for size, dtype in BITS.items() for sign in "su" if size > 1}


class AsmSpec(NamedTuple):
    """Inline assembly as the user gave it, checked as far as it can be without the operands."""

    text: str
    constraints: str | None
    outputs: tuple[torch.dtype, ...] | None
    pack: int
    is_pure: bool
    amd: bool

    @classmethod
    def parse(cls, asm: str, constraints: str | None, dtype: object, pack: int, is_pure: bool) -> "AsmSpec":
        amd = isinstance(asm, str) and asm_text.is_amd(asm, constraints)
        text = asm_text.normalised(asm, amd)
        if type(pack) is not int or not 1 <= pack <= MAX_PACK or pack & (pack - 1):
            raise DefinitionError(f"pack is {pack!r:.20}. It must be a power of two up to {MAX_PACK}.")
        declared = dtype if isinstance(dtype, (tuple, list)) and dtype else (dtype,)
        outputs = None if dtype is None else tuple(dtypes.checked(each, "dtype") for each in declared)
        if constraints is not None:
            count, needed = len(asm_text.registers(constraints)), asm_text.operand_count(text)
            if needed > count:
                raise DefinitionError(
                    f"The assembly uses ${needed - 1}, but the constraints {constraints!r} declare {count} operand(s). "
                    "Operands count from $0, outputs first."
                )
            constraints = "".join(constraints.split())
        return cls(text, constraints, outputs, pack, bool(is_pure), amd)

    @property
    def registers(self) -> list[Register] | None:
        return None if self.constraints is None else asm_text.registers(self.constraints)

    @property
    def output_count(self) -> int:
        """Without `dtype`, there is one output, or with no packing one for each output register."""
        if self.outputs is not None:
            return len(self.outputs)
        return sum(register.is_output for register in self.registers) if self.registers and self.pack == 1 else 1

    @property
    def most_inputs(self) -> int:
        """How many inputs there are if each takes one register. One is needed in any case, for the shape."""
        if self.registers is not None:
            return max(sum(not register.is_output for register in self.registers), 1)
        return max(asm_text.operand_count(self.text) - self.output_count, 1)


def layout(dtype: torch.dtype, pack: int) -> tuple[int, int]:
    """How many registers hold `pack` elements, and the bits of each. Narrow elements share a register."""
    together = min(max(4 // dtype.itemsize, 1), pack)
    return pack // together, 8 * dtype.itemsize * together


def bind(spec: AsmSpec, inputs: Sequence[torch.dtype], common: torch.dtype) -> tuple[AsmCall, tuple[torch.dtype, ...]]:
    """The call for inputs of these dtypes, and the dtypes of its results. `common` is what the inputs promote to."""
    allocator, results, output_error = _RegisterAllocator(spec), [], None
    for position in range(spec.output_count):
        results.append(spec.outputs[position] if spec.outputs else allocator.default_output(common))
        taken = len(allocator.entries)
        try:
            allocator.take(results[-1], f"output {position + 1}", is_output=True)
        except DefinitionError as error:
            if spec.outputs or spec.pack > 1:
                raise
            # The output has its dtype from the inputs, so one of them is the likelier cause.
            output_error, allocator.entries[taken:] = output_error or error, [""]
    for position, dtype in enumerate(inputs):
        allocator.take(dtype, f"input {position + 1}", is_output=False)
    if output_error is not None:
        raise output_error
    allocator.finish(len(inputs))
    clobbers = [entry for entry in (spec.constraints or "").split(",") if entry.startswith("~")]
    held_outputs, held_inputs = tuple(allocator.held[: len(results)]), tuple(allocator.held[len(results) :])
    constraints = ",".join([*allocator.entries, *clobbers])
    return AsmCall(spec.text, constraints, held_inputs, held_outputs, spec.pack, spec.is_pure), tuple(results)


class _RegisterAllocator:
    """Assigns the registers, outputs first."""

    def __init__(self, spec: AsmSpec) -> None:
        self.spec, self.given = spec, spec.registers
        self.entries: list[str] = []
        self.held: list[torch.dtype] = []

    def _next(self) -> tuple[Register | None, asm_text.Use]:
        at = len(self.entries)
        use = asm_text.Use("", "") if self.spec.amd else asm_text.sole_use(self.spec.text, at)
        return self.given[at] if self.given and at < len(self.given) else None, use

    def default_output(self, common: torch.dtype) -> torch.dtype:
        register, use = self._next()
        if use.opcode.startswith("cvt."):  # a conversion says what it gives
            converted = {**_FLOATS, **_INTEGERS, **(_PAIRS if self.spec.pack > 1 else {})}.get(use.type)
            if converted is not None:
                return converted
        if register is not None and register.letter in "fd" and not common.is_floating_point:
            return torch.float32 if register.letter == "f" else torch.float64
        return common

    def take(self, dtype: torch.dtype, role: str, is_output: bool) -> None:
        (register, use), pack = self._next(), self.spec.pack
        subject = f"{role} (operand ${len(self.entries)}) is {dtypes.name(dtype)}"
        letter = register.letter if register else None
        if dtype in dtypes.HALVES and (letter == "f" or (use.type == "f32" and letter != "h")):
            dtype = torch.float32  # by value: float32 instructions serve the narrow floats too
        count, bits = layout(dtype, pack)
        expected = _FLOATS.get(use.type) or (_PAIRS.get(use.type) if dtype in dtypes.HALVES else None)
        if dtype.is_floating_point and expected not in (None, dtype) and (dtype.itemsize >= expected.itemsize):
            _refuse(
                f"{subject}, but `{use.opcode}` takes {use.type}.", f"Convert it to {dtypes.name(expected)}.", is_output
            )
        if dtype == torch.bool or (bits < 16 and not self.spec.amd):
            fix = "Convert it to int32" + ("." if dtype == torch.bool else ", or use pack=4.")
            _refuse(f"{subject}, and no register holds {bits} bits.", fix, is_output)
        for _ in range(count):
            self.entries.append(self._entry(dtype, bits, subject, is_output))
        self.held.append(dtype)

    def _entry(self, dtype: torch.dtype, bits: int, subject: str, is_output: bool) -> str:
        register, _ = self._next()
        natural = "v" if self.spec.amd else {16: "h", 32: "r", 64: "l"}[bits]
        natural = natural if self.spec.amd else {torch.float32: "f", torch.float64: "d"}.get(dtype, natural)
        if self.given is None or (register is None and not is_output and all(each.is_output for each in self.given)):
            return "=" * is_output + natural
        count, pack = layout(dtype, self.spec.pack)[0], self.spec.pack
        needs = f"With pack={pack} it takes {count} register(s) of {bits} bits, written {'=' * is_output + natural!r}."
        if register is None or register.is_output != is_output:
            kind = "output" if is_output else "input"
            _refuse(f"{subject}, but {self.spec.constraints!r} has no {kind} register there.", needs, False)
        if WIDTHS.get(register.letter, bits) != bits:
            problem = f"{subject}, but its constraint {register.text!r} is {WIDTHS[register.letter]} bits wide. {needs}"
            _refuse(problem, "Change the constraint and the instruction, or convert the tensor.", is_output)
        if register.letter in "fd" and not dtype.is_floating_point:
            problem = f"{subject}, but {register.text!r} is a float register."
            _refuse(problem, f"Convert the tensor, or write {natural!r} to take its bits.", is_output)
        return register.text

    def finish(self, inputs: int) -> None:
        needed = len(self.given) if self.given else asm_text.operand_count(self.spec.text)
        if needed > len(self.entries):
            source = f"{self.spec.constraints!r} declares" if self.given else "The assembly uses"
            raise DefinitionError(
                f"{source} ${needed - 1}, but with pack={self.spec.pack} the outputs and {inputs} input(s) fill only "
                f"$0 to ${len(self.entries) - 1}. Pass more inputs, or give dtype= a tuple for more outputs."
            )


def _refuse(problem: str, fix: str, is_output: bool) -> NoReturn:
    raise DefinitionError(f"{problem} {fix}{' dtype= sets the type of an output.' if is_output else ''}")
