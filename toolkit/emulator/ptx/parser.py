"""Inline PTX to a list of checked statements, with every name resolved to a register."""

import difflib
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from toolkit.emulator.floats import F32
from toolkit.emulator.ptx.forms import FAMILIES, QUAD, WIDTHS, Form, forms_of, split_name
from toolkit.emulator.ptx.syntax import MAX_DEPTH, Constant, Single, Tokens

_REFUSED = {
    "a memory instruction": "ld ldu st atom red cp prefetch prefetchu cvta isspacep mapa multimem ldmatrix stmatrix "
    "tex tld4 txq suld sust sured suq alloca discard applypriority createpolicy tensormap",
    "a warp-level instruction": "shfl vote match redux activemask elect mma wmma wgmma movmatrix tcgen05",
    "control flow": "bra brx call ret exit trap brkpt",
    "synchronisation": "bar barrier membar fence mbarrier nanosleep griddepcontrol",
    "a video instruction": "vmad vshl vshr "
    + " ".join(f"v{op}{n}" for op in ("add", "sub", "avrg", "absdiff", "min", "max", "set") for n in ("", 2, 4)),
}
_SPECIAL = re.compile(
    r"%(n?tid|laneid|n?warpid|n?ctaid|n?smid|gridid|n?cluster\w*|lanemask_\w+|clock\w*|globaltimer\w*)(\.[xyz])?"
)
_DECLARABLE = {f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)} | {"f16", "f16x2", "f32", "f64", "pred"}


@dataclass(frozen=True, eq=False)
class PtxRegister:
    """A declared register, or one of the asm's operands. Two of one name in different blocks are distinct."""

    name: str
    kind: str

    @property
    def width(self) -> int:
        return WIDTHS[self.kind]


class Negated(NamedTuple):
    register: PtxRegister


class Vector(NamedTuple):
    """`{a, b}`, lowest bits first. None stands for `_`."""

    items: tuple[PtxRegister | Constant | None, ...]


class _Series(NamedTuple):
    """`.reg .b32 t<4>` declares t0 to t3."""

    kind: str
    size: int


Operand = PtxRegister | Negated | Vector | Constant | None
CARRY = PtxRegister("the carry flag", "pred")


class Statement(NamedTuple):
    """One instruction. Its constants have become bit patterns."""

    form: Form
    guard: PtxRegister | Negated | None
    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]


class PtxProgram(NamedTuple):
    statements: tuple[Statement, ...]
    partly_written: bool  # whether some register is first written under a predicate


def parse(text: str, operands: tuple[PtxRegister, ...], preset: frozenset[PtxRegister], outputs: int) -> PtxProgram:
    """Parse the asm whose `$i` is `operands[i]`. Those in `preset` have a value at the start."""
    parser = _Parser(text, operands, preset)
    parser.block(0)
    if parser.tokens.next.kind != "end":
        parser.tokens.fail("this } closes no block", parser.tokens.next.line)
    for register in operands[:outputs]:
        if register not in parser.written:
            parser.tokens.fail(f"the output {register.name} is never written. Outputs are numbered before inputs")
    return PtxProgram(tuple(parser.statements), parser.partly_written)


class _Parser:
    def __init__(self, text: str, operands: tuple[PtxRegister, ...], preset: frozenset[PtxRegister]) -> None:
        self.tokens, self.operands, self.written = Tokens(text), operands, set(preset)
        self.fail = self.tokens.fail
        self.scopes: list[dict[str, PtxRegister | Vector | _Series]] = []
        self.statements: list[Statement] = []
        self.partly_written = False

    def block(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.fail(f"blocks are nested more than {MAX_DEPTH} deep")
        self.scopes.append({})
        while self.tokens.next.text not in ("}", ""):
            if self.tokens.accept("{"):
                self.block(depth + 1)
                self.tokens.expect("}")
            elif self.tokens.next.text.split(".")[:2] == ["", "reg"]:
                self._declaration()
            else:
                self._instruction()
        self.scopes.pop()

    def _declaration(self) -> None:
        words = ""
        while self.tokens.next.kind == "word" and self.tokens.next.text.startswith("."):
            words += self.tokens.take().text
        *shape, kind = words.split(".")[2:] or [""]
        if kind not in _DECLARABLE or shape not in ([], ["v2"], ["v4"]):
            self.fail(f"cannot declare {words:.40}. Use .pred, .b8 to .b64, .u or .s of those, .f16(x2), .f32 or .f64")
        while True:
            name, scope = self.tokens.word("a register name"), self.scopes[-1]
            if "." in name or name in ("_", "%"):
                self.fail(f"{name:.40} cannot name a register")
            declared: PtxRegister | Vector | _Series = PtxRegister(name, kind)
            if shape:
                declared = Vector(tuple(PtxRegister(f"{name}.{axis}", kind) for axis in "xyzw"[: int(shape[0][1])]))
            elif self.tokens.accept("<"):
                count = self.tokens.constant()
                self.tokens.expect(">")
                name, declared = f"{name}<>", _Series(kind, count if isinstance(count, int) else 0)
            if name in scope:
                self.fail(f"{name:.40} is declared twice in one block")
            scope[name] = declared
            if not self.tokens.accept(","):
                return self.tokens.expect(";")

    def _lookup(self, word: str) -> PtxRegister | Vector:
        name, _, axis = word.partition(".")
        numbered = re.fullmatch(r"(.*\D)(0|[1-9]\d{0,8})", name)
        for scope in reversed(self.scopes):
            series = scope.get(f"{numbered[1]}<>") if numbered else None
            if name not in scope and numbered and isinstance(series, _Series) and int(numbered[2]) < series.size:
                scope[name] = PtxRegister(name, series.kind)
            found = scope.get(name)
            if isinstance(found, (PtxRegister, Vector)) and name == word:
                return found
            if isinstance(found, Vector) and axis in [*"xyzw"[: len(found.items)], *"rgba"[: len(found.items)]]:
                item = found.items["xyzwrgba".index(axis) % 4]
                assert isinstance(item, PtxRegister)
                return item
        if _SPECIAL.fullmatch(word):
            self.fail(f"the special register {word} depends on the thread, so the evaluator refuses it")
        hint = f"Operands are written ${word[1:]:.9}" if re.fullmatch(r"%\d+", word) else "Declare it with .reg"
        self.fail(f"{word:.40} is not declared here. {hint}")

    def _operand(self) -> Operand:
        token = self.tokens.next
        if token.kind == "operand":
            digits = self.tokens.take().text.strip("${}")
            if len(digits) > 6 or int(digits) >= len(self.operands):
                self.fail(f"there is no ${digits:.9}: the constraints give $0 to ${len(self.operands) - 1}")
            return self.operands[int(digits)]
        if token.kind == "word":
            return None if self.tokens.take().text == "_" else self._lookup(token.text)
        if self.tokens.accept("!"):
            return Negated(self._predicate())
        if not self.tokens.accept("{"):
            return self.tokens.constant()
        items: list[PtxRegister | Constant | None] = []
        while not items or self.tokens.accept(","):
            item = self.tokens.missing("a register") if self.tokens.next.text == "{" else self._operand()
            items.append(self.fail("a vector holds registers") if isinstance(item, (Vector, Negated)) else item)
        self.tokens.expect("}")
        return Vector(tuple(items))

    def _predicate(self) -> PtxRegister:
        found = self._operand() if self.tokens.next.kind in ("word", "operand") else None
        if not isinstance(found, PtxRegister) or found.kind != "pred":
            self.fail("expected a predicate. Declare one with .reg .pred")
        return found

    def _forms(self, name: str) -> list[Form]:
        opcode = name.partition(".")[0]
        if self.tokens.next.text == ":":
            self.fail(f"{name:.40} is a label, and the evaluator refuses control flow. Use a predicate or selp")
        for what, opcodes in _REFUSED.items():
            if opcode in opcodes.split():
                self.fail(f"{name:.60} is {what}, which the evaluator refuses. Give reference=, or run it on a GPU")
        if opcode not in FAMILIES:
            close = "".join(f". Did you mean {word}" for word in difflib.get_close_matches(opcode, FAMILIES, 1))
            self.fail(f"{name:.60} is not an instruction that the evaluator knows{close}")
        modifiers, types = key = split_name(name)
        table = forms_of(opcode)
        if key not in table or len(modifiers) + len(types) != name.count("."):
            alike = [group[0].name for (_, kinds), group in table.items() if kinds == types]
            close = ", ".join(difflib.get_close_matches(name[:60], alike or [g[0].name for g in table.values()], 3, 0))
            self.fail(f"{name:.60} is not a form of {opcode} that the evaluator knows. The nearest are {close}")
        return table[key]

    def _instruction(self) -> None:
        guard: PtxRegister | Negated | None = None
        if self.tokens.accept("@"):
            guard = Negated(self._predicate()) if self.tokens.accept("!") else self._predicate()
            self._source(guard, "pred", None)
        name = self.tokens.word("an instruction")
        forms = self._forms(name)
        outputs, inputs = [self._operand()], []
        if outputs == [None] and len(forms[0].outputs) == 1 and forms[0].outputs != ("pred",):
            self.fail(f"{name} cannot discard its result")
        if self.tokens.accept("|"):
            outputs.append(self._operand())
        while self.tokens.accept(","):
            inputs.append(self._operand())
        self.tokens.expect(";")

        counts = [sum(kind != "cc" for kind in form.inputs) for form in forms]
        if len(inputs) not in counts:
            self.fail(f"{name} takes {counts[0] + 1} operands, not {len(inputs) + 1}")
        form = forms[counts.index(len(inputs))]
        if len(outputs) == 2 and "|pred" not in form.outputs:
            self.fail(f"{name} has one destination")
        inputs += [CARRY] * ("cc" in form.inputs)
        outputs += [CARRY if kind == "cc" else None for kind in form.outputs[len(outputs) :]]
        sources = tuple(self._source(item, kind, form) for item, kind in zip(inputs, form.inputs, strict=True))
        for item, kind in zip(outputs, form.outputs, strict=True):
            self._destination(item, kind.lstrip("|"), form, guard is not None)
        self.statements.append(Statement(form, guard, tuple(outputs), sources))

    def _element(self, vector: Vector, kind: str, form: Form | None) -> str:
        count = len(vector.items)
        if kind == QUAD:
            return "f32"
        if not form or form.opcode != "mov" or kind[0] != "b" or count not in (1, 2, 4) or WIDTHS[kind] < 8 * count:
            self.fail("only mov.b16, mov.b32 and mov.b64 take a vector, of 2 or 4 registers of 8 bits or more")
        return f"b{WIDTHS[kind] // count}"

    def _fit(self, register: PtxRegister, kind: str, form: Form | None) -> None:
        if register is CARRY:
            return
        name, declared = form.name if form else "a guard", register.kind
        if kind == "imm":
            self.fail(f"{name} needs a constant in place of {register.name}")
        # Alone among these instructions, cvt may keep a value in a wider register, unless a newer type takes part.
        loose = form and form.opcode == "cvt" and all(re.fullmatch(r"[usf]\d+|f16x2", each) for each in form.types)
        loose = loose and (declared[0] == "b" or kind[0] in "us")
        if register.width < WIDTHS[kind] or (register.width > WIDTHS[kind] and not loose):
            self.fail(f"{name} needs {WIDTHS[kind]} bits (.{kind}) in {register.name}, which has {register.width}")
        untyped = "b" in (declared[0], kind.rstrip("123468"))
        if not (untyped or declared[0] == kind[0] or {declared[0], kind[0]} == {"s", "u"}):
            self.fail(f"{name} cannot use the .{declared} register {register.name} as .{kind}. Declare it as .b")

    def _source(self, operand: Operand, kind: str, form: Form | None) -> Operand:
        if operand is None:
            self.fail("_ can only be a destination")
        if kind == QUAD and not (isinstance(operand, Vector) and len(operand.items) == 4):
            self.fail("this conversion takes its four values as a vector. Write {a, b, c, d}")
        if isinstance(operand, Vector):
            element = self._element(operand, kind, form)
            return Vector(tuple(self._source(item, element, form) for item in operand.items))  # type: ignore[misc]
        if not isinstance(operand, (PtxRegister, Negated)):
            return self._bits(operand, kind)
        register = operand.register if isinstance(operand, Negated) else operand
        self._fit(register, kind, form)
        if register not in self.written:
            self.fail(f"{register.name} is read before it is written")
        return operand

    def _bits(self, value: Constant, kind: str) -> int:
        if isinstance(value, int) and re.fullmatch(r"[bus]\d+|imm|pred", kind):
            return int(value != 0) if kind == "pred" else value % 2 ** WIDTHS.get(kind, 64)
        if isinstance(value, Single) and kind in ("f32", "b32", "f64"):
            return value.bits  # the assembler does not convert it for .f64: these become the low 32 bits
        if isinstance(value, float) and kind in ("f32", "f64", "b64"):
            return int((F32.encode(np.array([value])) if kind == "f32" else np.array([value]).view(np.uint64))[0])
        advice = "Write 1.0 or 0f3F800000, not 1" if kind in ("f32", "f64") else "Move its bits into a register first"
        self.fail(f"this constant cannot be a .{kind} operand. {advice}")

    def _destination(self, operand: Operand, kind: str, form: Form, guarded: bool) -> None:
        if isinstance(operand, Vector):
            element = self._element(operand, kind, form)
            for item in operand.items:
                self._destination(item, element, form, guarded)
        elif isinstance(operand, PtxRegister):
            self._fit(operand, kind, form)
            self.partly_written |= guarded and operand not in self.written
            self.written.add(operand)
        elif operand is not None:
            self.fail(f"the destination of {form.name} must be a register")
