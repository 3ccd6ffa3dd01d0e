"""The gradient of a load as a gather: each element finds the points of the loop that read it, so no atomics are needed.

For each case of the indices, `affine` gives equations in bounded integers. An equation whose terms do not overlap is
read off as the digits of a mixed-radix number. Unknowns that are left over, as the tap of a convolution is, are summed.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from toolkit.lowering import ir, loops
from toolkit.lowering.affine import MAX_OPERATIONS, Affine, Branch, BranchCase, NotAffine, Variable, of, sign
from toolkit.lowering.functions import where
from toolkit.lowering.ir import Expr, Size
from toolkit.lowering.tensors import Tensor, conjunction, mapped, masked
from toolkit.lowering.values import Value, constant, primitive

_MAX_CASES = 16
_MAX_WORK = 8  # how many times the elements of a scatter and its fill a gather may visit


def gathered(read: Expr, grad: Value, axes: Sequence[Expr]) -> Tensor | None:
    """The sum of `grad` over the points of `axes` that read each element, or None if only a scatter can find them."""
    (mask, *indices), shape = read.args, read.data.array.shape
    used = [axis for axis in axes if any(axis in index.free for index in indices)]
    if any(guard_or_false(size == 0) for size in (*shape, *ir.lengths(axes))):
        return None
    if len(ir.walk(indices)) > MAX_OPERATIONS:
        return None
    grad = loops.reduced("sum", [axis for axis in axes if axis not in used], grad)
    at = [ir.axis(size) for size in shape]
    try:
        terms = [_contribution(case, forms, grad, at) for case, forms in _cases(used, mask, indices)]
    except NotAffine:
        return None
    return mapped(at, functools.reduce(operator.add, terms) if terms else constant(0, grad.dtype, grad.expr.strength))


def _cases(axes: Sequence[Expr], mask: Expr, indices: Sequence[Expr]) -> list[tuple[BranchCase, list[Affine]]]:
    """Each way in which the branches of the indices can go, with the forms that the indices then have."""
    found = []
    pending: list[dict[Expr, bool]] = [{}]
    for choices in pending:
        if len(pending) > 2 * _MAX_CASES:
            raise NotAffine
        case = BranchCase(axes, mask, choices)
        if any(guard_or_false(variable.count <= 0) for variable in case.axes.values()):
            continue
        try:
            found.append((case, [case.form(index) for index in indices]))
        except Branch as branch:
            pending += [{**choices, branch.choice: holds} for holds in (True, False)]
    return found


def _contribution(case: BranchCase, forms: Sequence[Affine], grad: Value, at: Sequence[Expr]) -> Value:
    """What the points of one case add to the element at `at`."""
    equations, bounded = list(case.equations), [*case.axes.values(), *case.remainders]
    for form, position in zip(forms, at, strict=True):
        if not guard_or_false(form.bounds()[0] >= 0):  # a negative index counts from the end
            bounded.append(wraps := Variable(0, 1))
            form += of(wraps) * position.data
        equations.append(form - of(Variable(0, position.data - 1, Value(position))))
    solution = _Solution(case.splits, equations, bounded)
    point = tuple(solution.of(variable).value() for variable in case.axes.values())
    if case.conditions:
        grad = where(conjunction(condition.expr for condition in case.conditions), grad, 0)
    source = mapped([*case.axes], grad)
    if not solution.summed:
        return _where_all(solution.conditions, lambda: source[point])
    # Other conditions stay outside the sum, so that a sum which only one element gets is computed once.
    inside = [*(index.expr for index in point), *(c for c in solution.conditions if c.free & set(solution.summed))]
    loop = frozenset(solution.summed).union(*(expr.free for expr in inside))
    if not guard_or_false(_points(loop) <= _MAX_WORK * (_points(at) + _points(case.axes))):
        raise NotAffine
    inner = [condition for condition in solution.conditions if condition.free <= loop]
    outer = [condition for condition in solution.conditions if not condition.free <= loop]
    total = loops.reduced("sum", solution.summed, _where_all(inner, lambda: source[point]))
    return where(conjunction(outer), total, 0) if outer else total


def _points(axes: Iterable[Expr]) -> Size:
    return math.prod(ir.lengths(ir.in_order(axes)))


def _where_all(conditions: Sequence[Expr], body: Callable[[], Value]) -> Value:
    return masked(conjunction(conditions), body, 0) if conditions else body()


class _Solution:
    """All solutions of `equations` with `bounded` in range: one for each index of `summed` where `conditions` hold."""

    def __init__(self, known: dict[Variable, Affine], equations: list[Affine], bounded: Sequence[Variable]) -> None:
        self._forms = dict(known)
        self.summed: list[Expr] = []
        self.conditions: list[Expr] = []
        while True:
            equations = [each for each in equations if not self._solve(each.substituted(self._forms))]
            forms = [*(each.substituted(self._forms) for each in equations), *map(self.of, bounded)]
            if any(_digits(form) is not None for form in forms[: len(equations)]):
                continue
            if not (unknowns := [variable for form in forms for variable in form.terms if variable.value is None]):
                break
            self._sum_over(functools.reduce(lambda a, b: b if guard_or_false(b.count < a.count) else a, unknowns))
        for variable in bounded:
            self._require(self.of(variable), variable.low, variable.high)

    def of(self, variable: Variable) -> Affine:
        """The variable, in terms of the element's position and of the summed axes."""
        return of(variable).substituted(self._forms)

    def _sum_over(self, variable: Variable) -> None:
        self._forms[variable] = Affine({}, variable.low)
        if not guard_or_false(variable.count == 1):
            self.summed.append(ir.axis(variable.count))
            self._forms[variable] += of(Variable(0, variable.count - 1, Value(self.summed[-1])))

    def _solve(self, equation: Affine) -> bool:
        """Find the unknowns of `equation`, if it has only one solution."""
        if (digits := _digits(equation)) is None:
            return False
        rest = Affine(dict(digits)) - equation
        for place, (variable, coefficient) in enumerate(digits):
            low, direction = Affine(dict(digits[place + 1 :])).bounds()[0], sign(coefficient)
            quotient, remainder = _divided(rest - low, coefficient * direction)
            self._forms[variable], rest = quotient * direction, remainder + low
        self._require(rest, 0, 0)
        return True

    def _require(self, form: Affine, low: Size, high: Size) -> None:
        least, most = form.bounds()
        if not statically_known_true(least >= low):
            self.conditions.append((form.value() >= low).expr)
        if not statically_known_true(most <= high):
            self.conditions.append((form.value() <= high).expr)


def _digits(equation: Affine) -> list[tuple[Variable, Size]] | None:
    """The unknowns, most significant first, if each one's coefficient exceeds the spread of all that follow it."""
    terms = {variable: c for variable, c in equation.terms.items() if variable.value is None}
    digits = []
    while terms:
        for variable, coefficient in terms.items():
            low, high = Affine({other: c for other, c in terms.items() if other is not variable}).bounds()
            if guard_or_false(high - low < coefficient * sign(coefficient)):
                break
        else:
            return None
        digits.append((variable, terms.pop(variable)))
    return digits


def _divided(dividend: Affine, divisor: Size) -> tuple[Affine, Affine]:
    """The floor quotient and remainder of a known form. It is shifted to start at zero, as Inductor's indices must."""
    if statically_known_true(divisor == 1):
        return dividend, Affine()
    low, high = dividend.bounds()
    shifted, top = (dividend - low + low % divisor).value(), high - low + low % divisor
    quotient = Variable(0, top // divisor, primitive("trunc_divide", shifted, divisor))
    remainder = Variable(0, divisor - 1, primitive("trunc_remainder", shifted, divisor))
    return of(quotient) + low // divisor, of(remainder)
