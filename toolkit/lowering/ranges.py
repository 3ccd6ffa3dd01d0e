"""Which integer expressions are plain index formulas, and which of those are in range for certain.

A formula that is in range needs no check and no indirection, so Inductor can vectorise its load.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch

from toolkit._seam.inductor.lowering import sizes
from toolkit.lowering import dtypes, ir
from toolkit.lowering.ir import Expr

# a < b says that b - a - 1 is not negative, and so on: (the sign of b - a, the margin).
ORDERINGS = {"lt": (1, 1), "le": (1, 0), "gt": (-1, 1), "ge": (-1, 0)}
_MAX_FACTS = 12


class Formulas:
    """The sympy forms of one array's integer expressions, in a symbol for each of its axes."""

    def __init__(self, array: ir.Array) -> None:
        self.symbols = [sympy.Dummy(integer=True, nonnegative=True) for _ in array.axes]
        self._last = {s: sympy.sympify(axis.data) - 1 for s, axis in zip(self.symbols, array.axes, strict=True)}
        self._known: dict[Expr, sympy.Expr] = dict(zip(array.axes, self.symbols, strict=True))
        # Inductor evaluates an element many times over, and each proof is slow.
        for name in ("_in_range", "is_covered", "is_small"):
            setattr(self, name, functools.cache(getattr(self, name)))
        for expr in ir.walk(array.exprs):
            if expr not in self._known and expr.dtype == torch.int64 and (formula := self._derive(expr)) is not None:
                self._known[expr] = formula

    def of(self, expr: Expr) -> sympy.Expr | None:
        """The formula that `expr` is, if it is one."""
        return self._known.get(expr)

    def _derive(self, expr: Expr) -> sympy.Expr | None:
        if expr.op == "const":
            return sympy.sympify(expr.data)
        if expr.op == "where":
            decided = self.decide(expr.args[0])
            return None if decided is None else self.of(expr.args[1 if decided else 2])
        operands = expr.args[1:] if expr.op == "divisor" else expr.args
        if not operands or not all(arg in self._known for arg in operands):
            return None
        a, b = self._known[operands[0]], self._known[operands[-1]]
        match expr.op:
            case "add" | "sub" | "mul" | "neg":
                formula = {"add": a + b, "sub": a - b, "mul": a * b, "neg": -a}[expr.op]
                # Hash-like arithmetic wraps around and grows without end. It is no index.
                return formula if sympy.count_ops(formula) < 24 and _largest_number(formula) < 2**31 else None
            case "minimum" | "maximum":
                return sizes.Min(a, b) if expr.op == "minimum" else sizes.Max(a, b)
            case "divisor" if self.never_negative(a - 1):
                return a
            case "trunc_divide" | "trunc_remainder" if self._is_size(b):
                if self.never_negative(a) and self.never_negative(b - 1):
                    return sizes.FloorDiv(a, b) if expr.op == "trunc_divide" else sizes.ModularIndexing(a, 1, b)
        return None

    def decide(self, condition: Expr) -> bool | None:
        """What a condition is at every index, if it is the same at all."""
        if condition.op == "const":
            return bool(condition.data)
        if condition.op == "where":
            decided = self.decide(condition.args[0])
            return None if decided is None else self.decide(condition.args[1 if decided else 2])
        if condition.op == "eq" and (difference := self._difference(condition)) is not None:
            return False if self.never_negative(difference - 1) or self.never_negative(-difference - 1) else None
        if (slack := self._slack(condition)) is not None:
            return True if self.never_negative(slack) else False if self.never_negative(-slack - 1) else None
        return None

    def _difference(self, comparison: Expr) -> sympy.Expr | None:
        a, b = map(self.of, comparison.args)
        return None if a is None or b is None else b - a

    def _slack(self, condition: Expr) -> sympy.Expr | None:
        """What is not negative exactly where `condition` holds."""
        if condition.op not in ORDERINGS or (difference := self._difference(condition)) is None:
            return None
        sign, margin = ORDERINGS[condition.op]
        return sign * difference - margin

    def _facts(self, mask: Expr) -> list[sympy.Expr]:
        return [slack for slack in map(self._slack, conjuncts(mask)) if slack is not None]

    def address(self, indices: Sequence[Expr], shape: ir.Shape, mask: Expr, safe: Sequence[bool] | None) -> list[Any]:
        """For each index its formula, if that is in range wherever `mask` holds, and otherwise None.

        `safe` marks the indices that need no proof. It is None for a store, whose mask cannot be counted on.
        """
        trusted = None if safe is None else mask
        return [
            self.of(index) if safe and safe[dim] else self._in_range(index, sympy.sympify(size), trusted)
            for dim, (index, size) in enumerate(zip(indices, shape, strict=True))
        ]

    def _in_range(self, index: Expr, size: sympy.Expr, mask: Expr | None) -> sympy.Expr | None:
        if (formula := self.of(index)) is None:
            return None
        facts, room = self._facts(mask) if mask else [], size - 1 - formula
        return formula if self.never_negative(formula, facts) and self.never_negative(room, facts) else None

    def is_covered(self, index: Expr, size: sympy.Expr, mask: Expr) -> bool:
        """Whether `mask` keeps an index that depends on data in range, as `0 <= start <= at < end <= size` does."""
        unknowns: dict[Expr, sympy.Symbol] = {}

        def linear(expr: Expr) -> sympy.Expr:
            while expr.op == "cast" and expr.dtype == torch.int64 and expr.args[0].dtype in dtypes.INTEGERS:
                expr = expr.args[0]
            if expr.op == "const" or self.of(expr) is not None:
                return sympy.sympify(expr.data) if expr.op == "const" else self.of(expr)
            if expr is index and expr.op == "add":  # any other sum might have overflowed
                return linear(expr.args[0]) + linear(expr.args[1])
            return unknowns.setdefault(expr, sympy.Dummy(integer=True))

        at, facts = linear(index), []
        parts = list(unknowns.values())
        for condition in conjuncts(mask)[:_MAX_FACTS]:
            if condition.op in ORDERINGS and condition.args[0].dtype in dtypes.INTEGERS:
                sign, margin = ORDERINGS[condition.op]
                uses_index = index in condition.args
                facts.append((sign * (linear(condition.args[1]) - linear(condition.args[0])) - margin, uses_index))

        def follows(goal: sympy.Expr, usable: list[sympy.Expr]) -> bool:
            rests = (goal - sum(some) for count in range(3) for some in itertools.combinations(usable, count))
            return any(not rest.free_symbols & set(unknowns.values()) and self.never_negative(rest) for rest in rests)

        every, about_parts = [fact for fact, _ in facts], [fact for fact, uses_index in facts if not uses_index]
        is_sum = index.op == "add"
        cannot_overflow = all(
            follows(part, about_parts) and follows(size - part, about_parts) for part in parts * is_sum
        )
        return cannot_overflow and follows(at, every) and follows(size - 1 - at, every)

    def never_negative(self, formula: sympy.Expr, facts: Iterable[sympy.Expr] = ()) -> bool:
        """Whether `formula` is at least 0 wherever all `facts` are."""
        lows = (self._extreme(formula - fact, upper=False) for fact in (0, *facts))
        return any(low is not None and sizes.is_known(sympy.Ge(low, 0)) for low in lows)

    def is_small(self, expr: Expr) -> bool:
        """Whether `expr` is a formula that Inductor's 32-bit index arithmetic is sure to hold."""
        if (formula := self.of(expr)) is None:
            return False
        is_short = formula.is_Symbol or (formula.is_Add and len(formula.args) == 2 and _largest_number(formula) < 2**16)
        if is_short and all(term.is_Atom for term in formula.args):
            return True
        return self.never_negative(formula + 2**30) and self.never_negative(2**30 - formula)

    def _is_size(self, formula: sympy.Expr) -> bool:
        return not formula.free_symbols & self._last.keys()

    def _extreme(self, formula: sympy.Expr, upper: bool) -> sympy.Expr | None:
        """A bound on `formula` over all indices, in terms of sizes alone."""
        formula = sympy.expand_mul(formula, deep=False)
        if self._is_size(formula):
            return formula
        if formula in self._last:
            return self._last[formula] if upper else sympy.S.Zero
        if isinstance(formula, sizes.ModularIndexing):
            return formula.args[2] - 1 if upper else sympy.S.Zero
        if isinstance(formula, sizes.FloorDiv):
            top = self._extreme(formula.args[0], upper)
            return None if top is None else sizes.FloorDiv(top, formula.args[1])
        if formula.is_Mul:
            scale, rest = formula.as_independent(*self._last, as_Add=False)
            grows = sizes.is_known(sympy.Ge(scale, 0))
            if rest.is_Mul or not (grows or sizes.is_known(sympy.Le(scale, 0))):
                return None
            bound = self._extreme(rest, upper == grows)
            return None if bound is None else scale * bound
        if formula.is_Add or isinstance(formula, (sizes.Min, sizes.Max)):
            bounds = [self._extreme(arg, upper) for arg in formula.args]
            return None if any(bound is None for bound in bounds) else formula.func(*bounds)
        return None


def conjuncts(mask: Expr) -> list[Expr]:
    """The conditions that `mask` is the conjunction of."""
    if mask.op == "check":
        return conjuncts(mask.args[1])
    return [each for arg in mask.args for each in conjuncts(arg)] if mask.op == "bitwise_and" else [mask]


def _largest_number(formula: sympy.Expr) -> int:
    return max((abs(number) for number in formula.atoms(sympy.Integer)), default=0)
