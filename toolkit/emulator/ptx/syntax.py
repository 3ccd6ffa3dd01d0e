"""The text of inline PTX as tokens, and its constant expressions."""

import operator
import re
import struct
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from toolkit.errors import ToolkitError

MAX_CHARACTERS, MAX_DEPTH = 200_000, 64

_TOKEN = re.compile(
    r"""(?P<space>\s+|//[^\n]*|/\*.*?\*/)
      | (?P<unclosed>/\*)
      | (?P<operand>\$\d+|\$\{\d+\})
      | (?P<number>0[xXbBfFdD]\w*|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w*)
      | (?P<word>(?:[A-Za-z_%.]|\$\$)(?:[\w.]|::|\$\$|\$\{:uid\})*)
      | (?P<mark><<|>>|[-+*/%~!&|^(){}\[\]<>,;:@])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_INTEGER = re.compile(r"(?:0[xX](?P<x>[\da-fA-F]{1,16})|0[bB](?P<b>[01]{1,64})|(?P<o>0[0-7]{0,22})|([1-9]\d{0,19}))U?")


class PtxError(ToolkitError):
    """Inline PTX is malformed, does not fit its operands, or lies outside what the evaluator covers."""


class Token(NamedTuple):
    kind: str
    text: str
    line: int


class Single(NamedTuple):
    """A `0f` literal, which keeps its exact bits."""

    bits: int


Constant = int | float | Single


def _quotient(a: int | float, b: int | float) -> int | float:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


# Binary operators by how tightly they bind, as in C.
_OPERATORS: dict[str, tuple[int, Callable[..., int | float]]] = {
    **{"|": (1, operator.or_), "^": (2, operator.xor), "&": (3, operator.and_)},
    **{"<<": (4, lambda a, b: a << (b & 63)), ">>": (4, lambda a, b: a >> (b & 63))},
    **{"+": (5, operator.add), "-": (5, operator.sub), "*": (6, operator.mul), "/": (6, _quotient)},
}
_PREFIXES: dict[str, Callable[..., int | float]] = {"-": operator.neg, "+": operator.pos, "~": operator.invert}


class Tokens:
    """A cursor over the text. Its errors quote the line."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise PtxError(f"The PTX has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it.")
        self.lines = text.split("\n")
        self.items: list[Token] = []
        self.at = position = 0
        line = 1
        while position < len(text):
            match = _TOKEN.match(text, position)
            if match is None:
                self.fail(f"{text[position]!r} cannot stand here", line)
            if match.lastgroup == "unclosed":
                self.fail("this comment never ends. Close it with */", line)
            if match.lastgroup != "space":
                self.items.append(Token(match.lastgroup or "", match[0], line))
            position, line = match.end(), line + match[0].count("\n")
        self.items.append(Token("end", "", self.items[-1].line if self.items else 1))

    def fail(self, problem: str, line: int | None = None) -> NoReturn:
        line = line or self.items[max(self.at - 1, 0)].line
        raise PtxError(f"PTX line {line}: {problem:.600}.\n    {self.lines[line - 1].strip():.120}")

    @property
    def next(self) -> Token:
        return self.items[self.at]

    def take(self) -> Token:
        token = self.next
        self.at += token.kind != "end"
        return token

    def accept(self, text: str) -> bool:
        return self.next.text == text and bool(self.take())

    def missing(self, wanted: str) -> NoReturn:
        self.fail(f"expected {wanted}, but found {f'{self.next.text!r:.40}' if self.next.text else 'the end'}")

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.missing(repr(text))

    def word(self, wanted: str) -> str:
        return self.take().text if self.next.kind == "word" else self.missing(wanted)

    def constant(self, binding: int = 1, depth: int = 0) -> Constant:
        """A literal, or an expression such as `(0xF0 & 0xCC) | 0xAA`."""
        if depth > MAX_DEPTH:
            self.fail(f"this expression is nested more than {MAX_DEPTH} deep")
        if self.next.text in _PREFIXES:
            value = self._apply(_PREFIXES[self.take().text], self.constant(7, depth + 1))
        elif self.accept("("):
            value = self.constant(1, depth + 1)
            self.expect(")")
        else:
            value = self._literal(self.take().text) if self.next.kind == "number" else self.missing("an operand")
        while self.next.text in _OPERATORS and _OPERATORS[self.next.text][0] >= binding:
            level, function = _OPERATORS[self.take().text]
            value = self._apply(function, value, self.constant(level + 1, depth + 1))
        return value

    def _apply(self, function: Callable[..., int | float], *values: Constant) -> Constant:
        if any(isinstance(value, Single) for value in values):
            self.fail("a 0f literal cannot be part of an expression. Write the bits of the result")
        try:
            result = function(*values)
        except (TypeError, ArithmeticError):
            self.fail("this constant expression has no value")
        return result if isinstance(result, float) or -(2**63) <= result < 2**64 else result % 2**64

    def _literal(self, text: str) -> Constant:
        if match := _INTEGER.fullmatch(text):
            value = int(match[match.lastindex or 0], {"x": 16, "b": 2, "o": 8}.get(match.lastgroup or "", 10))
            return value if value < 2**64 else self.fail(f"{text} does not fit in 64 bits")
        if re.fullmatch(r"0[fF][\da-fA-F]{8}", text):
            return Single(int(text[2:], 16))
        if re.fullmatch(r"0[dD][\da-fA-F]{16}", text):
            return struct.unpack(">d", bytes.fromhex(text[2:]))[0]
        if re.fullmatch(r"(\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+", text):
            return float(text)
        self.fail(f"{text:.40} is not a number. Write 10, 0xA, 1.0, 0f and 8 hex digits, or 0d and 16")
