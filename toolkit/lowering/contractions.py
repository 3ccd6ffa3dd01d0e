"""Sums of products that are matmuls. They stay reductions in the IR, of one form: a load times a load."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch.fx.experimental.symbolic_shapes import statically_known_true

from toolkit.lowering import ir
from toolkit.lowering.ir import Array, Expr, Shape
from toolkit.lowering.tensors import copied, load, mapped, reads_all
from toolkit.lowering.values import Value

FEW_ROWS = 4  # up to here a reduction is as fast, and what computes its operands fuses into it
_SHORTEST_SUM = 16  # that a tensor core takes


class Matmul(NamedTuple):
    """`left[*batch, *rows, *inner] * right[*batch, *inner, *columns]`, summed over `inner`, in any order of indices."""

    left: Expr
    right: Expr
    batch: list[Expr]
    rows: list[Expr]
    inner: list[Expr]
    columns: list[Expr]

    def operands(self) -> list[tuple[Expr, list[int], Shape]]:
        """Each load, and the permutation and then the shape that make its array a matrix or a batch of them."""
        found = []
        for read, groups in ((self.left, [self.rows, self.inner]), (self.right, [self.inner, self.columns])):
            groups = [self.batch] * bool(self.batch) + groups
            order = [read.args[1:].index(axis) for group in groups for axis in group]
            found.append((read, order, tuple(math.prod(ir.lengths(group)) for group in groups)))
        return found

    def result(self, array: Array) -> tuple[Shape, list[int]]:
        """The shape and then the permutation that make the matrix product the array."""
        axes = [*self.batch, *self.rows, *self.columns]
        return ir.lengths(axes), [axes.index(axis) for axis in array.axes[: len(axes)]]


def at_most(axes: Iterable[Expr], count: int) -> bool:
    """Whether these axes are known to span no more than `count` points."""
    return statically_known_true(math.prod(ir.lengths(ir.in_order(axes))) <= count)


def _is_large(left: frozenset[Expr], right: frozenset[Expr], inner: Iterable[Expr]) -> bool:
    return not (at_most(left - right, FEW_ROWS) or at_most(right - left, FEW_ROWS) or at_most(inner, _SHORTEST_SUM - 1))


def as_matmul(array: Array) -> Matmul | None:
    """The matmul that an array is, if it has that form and is large enough for tensor cores."""
    if array.kind != "reduce" or array.data != "sum" or (product := array.exprs[0]).op != "mul" or product.scope:
        return None
    kept, inner = array.axes[: len(array.shape)], array.axes[len(array.shape) :]
    if not product.dtype.is_floating_point or not all(reads_all(a) and a.free >= set(inner) for a in product.args):
        return None
    left, right = product.args
    if not _is_large(left.free, right.free, inner) or not product.free >= set(kept):
        return None
    if next(axis for axis in kept if (axis in left.free) != (axis in right.free)) in right.free:
        left, right = right, left  # so that the result needs no transpose
    batch, rows, columns = (
        [axis for axis in kept if axis in group]
        for group in (left.free & right.free, left.free - right.free, right.free - left.free)
    )
    return Matmul(left, right, batch, rows, list(inner), columns)


def factored(inner: Sequence[Expr], element: Value) -> tuple[Value, list[Value]]:
    """An element of a sum in the form of a matmul, if it can take that, and the factors that move out of the sum."""
    if not element.dtype.is_floating_point or element.expr.scope:
        return element, []
    products = ir.walk([element.expr], lambda expr: expr.args if expr.op == "mul" else ())
    uses = [arg for expr in products if expr.op == "mul" for arg in expr.args]
    factors = [each for each in uses if each.op != "mul"]
    if any(uses.count(each) > 1 for each in uses if each.op == "mul"):
        return element, []  # a product that is used twice would be counted once
    spans = {each: each.free - set(inner) for each in factors if each.free & set(inner)}
    sides = list(dict.fromkeys(span for span in spans.values() if not any(span < other for other in spans.values())))
    if len(sides) != 2 or not _is_large(sides[0], sides[1], inner):
        return element, []
    groups = [[each for each in factors if each in spans and (spans[each] <= sides[0]) == first] for first in (1, 0)]
    left, right = (_operand(group, ir.in_order([*side, *inner])) for group, side in zip(groups, sides, strict=True))
    return left * right, [Value(each) for each in factors if each not in spans]


def _operand(factors: Sequence[Expr], axes: Sequence[Expr]) -> Value:
    """A load of the product of `factors`, from the array that lies behind any transposes."""
    value = functools.reduce(operator.mul, map(Value, factors))
    if not (reads_all(value.expr) and value.expr.free == set(axes)):
        return mapped(axes, value)[tuple(map(Value, axes))]
    while (view := value.expr.data.array).kind == "map" and (read := copied(view)) and read.dtype == value.dtype:
        at = [Value(value.expr.args[1 + view.axes.index(axis)]) for axis in read.args[1:]]
        value = load(read.data.array, at, read.data.part)
    return value
