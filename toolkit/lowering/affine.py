"""Integer expressions of the IR as affine forms in bounded variables, one case of their branches at a time.

A quotient and a remainder become two more variables, which an equation ties to the dividend.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from toolkit.lowering.ir import Expr, Size, walk
from toolkit.lowering.ranges import ORDERINGS, conjuncts
from toolkit.lowering.values import Value, as_value

MAX_OPERATIONS = 200  # in an index; forms are found by recursion
_MAX_MASK_BITS = 32


class NotAffine(Exception):
    """An index depends on data, or on its axes in a way that affine forms cannot describe."""


class Branch(Exception):
    """An index depends on `choice`, which the case at hand has not decided."""

    def __init__(self, choice: Expr) -> None:
        self.choice = choice


@dataclass(eq=False)
class Variable:
    """An integer from `low` to `high`, inclusive. It is an unknown until it has a `value`."""

    low: Size
    high: Size
    value: Value | None = None

    @property
    def count(self) -> Size:
        return self.high - self.low + 1


@dataclass(frozen=True, eq=False)
class Affine:
    """`offset`, plus each variable times its coefficient. Both may be symbolic sizes."""

    terms: dict[Variable, Size] = field(default_factory=dict)
    offset: Size = 0

    def __add__(self, other: Any) -> "Affine":
        if not isinstance(other, Affine):
            return Affine(self.terms, self.offset + other)
        sums = {v: self.terms.get(v, 0) + other.terms.get(v, 0) for v in self.terms | other.terms}
        return Affine({v: c for v, c in sums.items() if not statically_known_true(c == 0)}, self.offset + other.offset)

    def __sub__(self, other: Any) -> "Affine":
        return self + other * -1

    def __mul__(self, factor: Size) -> "Affine":
        if guard_or_false(factor == 0):
            return Affine()
        return Affine({v: c * factor for v, c in self.terms.items()}, self.offset * factor)

    def bounds(self) -> tuple[Size, Size]:
        """The least and the greatest value."""
        low = high = self.offset
        for variable, coefficient in self.terms.items():
            ends = (variable.low, variable.high)[:: sign(coefficient)]
            low, high = low + coefficient * ends[0], high + coefficient * ends[1]
        return low, high

    def substituted(self, forms: dict[Variable, "Affine"]) -> "Affine":
        """This form with some variables replaced, also inside their replacements."""
        result = Affine({}, self.offset)
        for variable, coefficient in self.terms.items():
            result += (forms[variable].substituted(forms) if variable in forms else of(variable)) * coefficient
        return result

    def value(self) -> Value:
        """This form in the IR. All its variables must have values."""
        result = as_value(self.offset)
        for variable, coefficient in self.terms.items():
            result = result + variable.value * coefficient
        return result


def of(variable: Variable) -> Affine:
    """The form that is just this variable."""
    return Affine({variable: 1})


def sign(number: Size) -> int:
    """1 or -1."""
    if guard_or_false(number >= 0):
        return 1
    if guard_or_false(number < 0):
        return -1
    raise NotAffine


class BranchCase:
    """The indices of one load, where `mask` holds and each branch in them goes as `choices` says."""

    def __init__(self, axes: Sequence[Expr], mask: Expr, choices: dict[Expr, bool]) -> None:
        self.axes = {axis: Variable(0, axis.data - 1) for axis in axes}
        self.equations: list[Affine] = []  # each is zero
        self.remainders: list[Variable] = []
        self.splits: dict[Variable, Affine] = {}  # an axis in terms of its quotient and remainder
        self._choices = choices
        self._forms: dict[Expr, Affine] = {axis: of(variable) for axis, variable in self.axes.items()}
        self._divisions: list[tuple[Affine, Size, Affine, Affine]] = []
        for condition in conjuncts(mask):
            self._narrow(condition, True)
        # The choices that the ranges of the axes do not express.
        self.conditions: list[Value] = []
        for choice, holds in choices.items():
            test = _condition_of(choice)
            if not self._narrow(test.expr, holds):
                self.conditions.append(test if holds else ~test)

    def _narrow(self, condition: Expr, holds: bool) -> bool:
        """Narrow an axis to where a comparison holds, or fails. The result says whether that was possible."""
        if condition.op not in ORDERINGS or len(condition.free) != 1 or not all(map(_is_sum, condition.args)):
            return False
        if not condition.free <= self.axes.keys():
            return False
        direction, margin = ORDERINGS[condition.op]
        try:
            slack = (self.form(condition.args[1]) - self.form(condition.args[0])) * direction - margin
        except NotAffine:
            return False
        slack = slack if holds else slack * -1 - 1
        if len(slack.terms) != 1:
            return False
        [(variable, coefficient)] = slack.terms.items()
        if sign(coefficient) > 0:
            low = -(slack.offset // coefficient)
            variable.low = low if sign(low - variable.low) > 0 else variable.low
        else:
            high = slack.offset // -coefficient
            variable.high = high if sign(variable.high - high) > 0 else variable.high
        return True

    def form(self, expr: Expr) -> Affine:
        """The form of an int64 expression."""
        if expr not in self._forms:
            if expr.dtype != torch.int64:
                raise NotAffine
            form = self._forms[expr] = self._derive(expr)
            if any(isinstance(bound, int) and abs(bound) >= 2**62 for bound in form.bounds()):
                raise NotAffine  # it may wrap around, as a hash does
        return self._forms[expr]

    def _derive(self, expr: Expr) -> Affine:
        args = expr.args
        match expr.op:
            case "const":
                return Affine({}, expr.data)
            case "add":
                return self.form(args[0]) + self.form(args[1])
            case "sub":
                return self.form(args[0]) - self.form(args[1])
            case "neg":
                return self.form(args[0]) * -1
            case "mul":
                form, number = self._with_number(args)
                return form * number
            case "where" if expr.data in ("floor_divide", "remainder"):
                dividend, divisor = _operands_of_division(args[2])
                return self._divided(self.form(dividend), self._number(divisor))[expr.data == "remainder"]
            case "trunc_divide" | "trunc_remainder":
                dividend, divisor = _operands_of_division(expr)
                if sign(self.form(dividend).bounds()[0]) > 0:
                    return self._divided(self.form(dividend), self._number(divisor))[expr.op == "trunc_remainder"]
            case "where" | "masked":
                return self.form(args[1 if self._chosen(args[0]) else 2])
            case "minimum" | "maximum":
                return self.form(args[0 if self._chosen(expr) else 1])
            case "abs":
                return self.form(args[0]) * (1 if self._chosen(expr) else -1)
            case "cast":
                return Affine({}, int(self._chosen(args[0]))) if args[0].dtype == torch.bool else self.form(args[0])
            case "bitwise_left_shift":
                return self.form(args[0]) * 2 ** self._number(args[1])
            case "bitwise_right_shift":
                return self._divided(self.form(args[0]), 2 ** self._number(args[1]))[0]
            case "bitwise_and" | "bitwise_or" | "bitwise_xor":
                form, mask = self._with_number(args)
                common = self._bits(form, mask)
                if expr.op == "bitwise_and":
                    return common
                return form + mask - common * (2 if expr.op == "bitwise_xor" else 1)
        raise NotAffine

    def _chosen(self, choice: Expr) -> bool:
        if choice not in self._choices:
            raise Branch(choice)
        return self._choices[choice]

    def _number(self, expr: Expr) -> Size:
        if (form := self.form(expr)).terms:
            raise NotAffine
        return form.offset

    def _with_number(self, operands: Sequence[Expr]) -> tuple[Affine, Size]:
        a, b = operands if self.form(operands[0]).terms else operands[::-1]
        return self.form(a), self._number(b)

    def _bits(self, form: Affine, mask: Size) -> Affine:
        """`form & mask`. Each run of ones in the mask is the difference of two remainders."""
        mask = int(mask)
        if mask < 0:
            return form - self._bits(form, ~mask)
        if mask.bit_length() > _MAX_MASK_BITS:
            raise NotAffine
        result, rest, weight = Affine(), form, 1
        while mask:
            ones = mask & 1
            run = (~mask & (mask + 1)) if ones else (mask & -mask)  # 2 ** the length of the lowest run of equal bits
            rest, digit = self._divided(rest, run)
            result, mask, weight = result + digit * (weight * ones), mask // run, weight * run
        return result

    def _divided(self, dividend: Affine, divisor: Size) -> tuple[Affine, Affine]:
        """The floor quotient and the remainder."""
        if not guard_or_false(divisor > 0):
            raise NotAffine
        if not dividend.terms:
            return Affine({}, dividend.offset // divisor), Affine({}, dividend.offset % divisor)
        for known, by, *results in self._divisions:
            difference = known - dividend
            if not difference.terms and all(statically_known_true(n == 0) for n in (difference.offset, by - divisor)):
                return results[0], results[1]
        low, high = dividend.bounds()
        quotient, remainder = Variable(low // divisor, high // divisor), Variable(0, divisor - 1)
        if isinstance(divisor, torch.SymInt):  # as in j % (n // 2), whose quotient is 0 or 1 for every even n
            quotient.low = _small(quotient.low)
            quotient.high = _small(quotient.high)
        self.remainders.append(remainder)
        self._divisions.append((dividend, divisor, of(quotient), of(remainder)))
        whole = of(quotient) * divisor + of(remainder)
        [(variable, coefficient), *others] = dividend.terms.items()
        is_alone = not others and all(statically_known_true(n == 0) for n in (coefficient - 1, dividend.offset))
        if is_alone and variable not in self.splits:
            self.splits[variable] = whole
        else:
            self.equations.append(dividend - whole)
        return of(quotient), of(remainder)


def _small(number: Size) -> Size:
    return next((small for small in (0, 1, -1) if guard_or_false(number == small)), number)


def _is_sum(expr: Expr) -> bool:
    steps = walk([expr])
    return len(steps) <= MAX_OPERATIONS and all(e.op in ("axis", "const", "add", "sub", "neg", "mul") for e in steps)


def _condition_of(choice: Expr) -> Value:
    """Where a branch takes its first operand."""
    if choice.dtype == torch.bool:
        return Value(choice)
    a, b = Value(choice.args[0]), 0 if choice.op == "abs" else Value(choice.args[1])
    return a <= b if choice.op == "minimum" else a >= b


def _operands_of_division(truncated: Expr) -> tuple[Expr, Expr]:
    """The operands that `functions._truncated` got, without what it adds to keep a CPU from trapping."""
    dividend, divisor = (truncated.args[2] if truncated.op == "where" else truncated).args
    return dividend, divisor.args[2].args[1] if divisor.op == "where" else divisor
