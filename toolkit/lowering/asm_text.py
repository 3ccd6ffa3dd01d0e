"""Reading inline assembly: its operands, its constraints, and the types that its instructions give the operands."""

import itertools
import re
from typing import NamedTuple

from toolkit.lowering.errors import DefinitionError

MAX_CHARACTERS = 100_000
WIDTHS = {"h": 16, "r": 32, "f": 32, "l": 64, "d": 64}
AMD_CLASSES = "vsa"

OPERAND = re.compile(r"\$\$|\$(\d+)|\$\{(\d+)(?::\w+)?\}")
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INSTRUCTION = re.compile(r"[\s{}]*(?:@!?\S+\s+)?([a-z][\w.:]*)\s+(.*)", re.DOTALL)
_TYPE = re.compile(r"b?f16(?:x2)?|f32|f64|tf32|[bsu]\d+|e\dm\dx\d|pred")


class Register(NamedTuple):
    """One entry of the constraints. `letter` is its class; `text` is as it was written."""

    text: str
    letter: str
    is_output: bool


def is_amd(asm: str, constraints: str | None) -> bool:
    """Whether this is AMDGCN and not PTX."""
    if constraints is not None:
        return any(register.letter in AMD_CLASSES for register in registers(constraints))
    return re.match(r"\s*(v|s|ds)_\w+\s", asm) is not None


def normalised(asm: str, amd: bool) -> str:
    """The text with no comments, fit to be pasted into generated code. PTX ends up on one line."""
    if not isinstance(asm, str) or len(asm) > MAX_CHARACTERS:
        raise DefinitionError(f"asm must be a string of at most {MAX_CHARACTERS:,} characters.")
    text = _COMMENT.sub(lambda match: match[1] or " ", asm)
    lines = [" ".join((line.partition(";")[0] if amd else line).split()) for line in text.splitlines()]
    text = ("\n" if amd else " ").join(filter(None, lines))
    if stray := re.search(r"""[^\n -~]|['\\]|"{3}""" + ('|"' if amd else ""), text):
        raise DefinitionError(
            f"The assembly has {stray[0]!r} outside a comment, which no instruction takes. Remove it."
        )
    if not text:
        raise DefinitionError("The assembly is empty. Write an instruction, such as 'tanh.approx.f32 $0, $1;'.")
    if "$" in OPERAND.sub("", text):
        raise DefinitionError("The assembly has a $ that names no operand. Operands are $0, $1, ...; $$ is a plain $.")
    # The text is pasted once an element, so what it declares needs a scope.
    return f"{{ {text} }}" if not amd and re.search(r"\.reg\b|\w:\s", text) and not _is_one_block(text) else text


def _is_one_block(text: str) -> bool:
    *inside, last = itertools.accumulate((character == "{") - (character == "}") for character in text)
    return all(inside) and last == 0


def operand_count(text: str) -> int:
    """One more than the highest operand that the text names."""
    return max((int(match[1] or match[2]) + 1 for match in OPERAND.finditer(text) if match[0] != "$$"), default=0)


def registers(constraints: str) -> list[Register]:
    """The operands that `constraints` declares, outputs first. Clobbers are left out."""
    if not isinstance(constraints, str):
        raise DefinitionError(f"constraints must be a string such as '=f,f', not {constraints!r:.40}.")
    found: list[Register] = []
    for entry in "".join(constraints.split()).split(","):
        if entry.isdecimal() and int(entry) < len(found) and found[int(entry)].is_output:
            found.append(Register(entry, found[int(entry)].letter, False))
        elif match := re.fullmatch(rf"(=&?)?([{''.join(WIDTHS)}{AMD_CLASSES}])", entry):
            found.append(Register(entry, match[2], bool(match[1])))
        elif not re.fullmatch(r"~\{\w+\}", entry):
            raise DefinitionError(
                f"The constraint {entry!r:.20} is unknown. Use h for 16 bits, r or f for 32, and l or d for 64, "
                "with = before an output, as in '=f,f'."
            )
    flags = [register.is_output for register in found]
    if not any(flags) or flags != sorted(flags, reverse=True):
        raise DefinitionError(f"The constraints {constraints!r:.60} must start with the outputs, each marked with =.")
    return found


class Use(NamedTuple):
    """An instruction that names an operand, and the PTX type that it gives it."""

    opcode: str
    type: str


def sole_use(text: str, operand: int) -> Use:
    """How the text uses `$operand`. The type is empty unless every instruction that names it plainly gives it one."""
    found = []
    for statement in text.split(";"):
        if (match := _INSTRUCTION.match(statement)) is None:
            continue
        opcode, parts = match[1], re.sub(r"\{[^}]*\}", lambda m: m[0].replace(",", " "), match[2]).split(",")
        types = [suffix for suffix in opcode.split(".")[1:] if _TYPE.fullmatch(suffix)]
        for position, part in enumerate(parts):
            if re.search(rf"\$\{{?{operand}\b", part):
                is_plain = part.strip() == f"${operand}" and opcode.split(".")[0] not in ("ld", "st", "atom", "red")
                if opcode.startswith(("cvt.", "set.")) and len(types) == 2 and is_plain:
                    found.append(Use(opcode, types[min(position, 1)]))
                else:
                    found.append(Use(opcode, types[0] if is_plain and len(types) == 1 else ""))
    return found[0] if len({use.type for use in found}) == 1 else Use("", "")
