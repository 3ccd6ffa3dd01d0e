"""Reverse-mode differentiation of a program, giving another program. So a backward fuses as its forward does."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from toolkit.lowering import dtypes, inversion, ir, loops, tracing
from toolkit.lowering.contractions import Matmul, as_matmul
from toolkit.lowering.derivative_rules import RULES
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.functions import FUNCTIONS, where
from toolkit.lowering.ir import Array, Expr, Program
from toolkit.lowering.tensors import Tensor, compute, conjunction, copied, load, mapped, masked
from toolkit.lowering.values import Value, as_value, constant, convert, number_of

Seeds = Sequence[tuple[Expr, Value]]


def gradients(
    program: Program, grads: Sequence[Array | None], wanted: Sequence[Array], results: Sequence[Array | None] = ()
) -> tuple[Array, ...]:
    """The gradients for the inputs `wanted`, given the gradient of each output that has one.

    `results` may hold the outputs that `scanned_outputs` lists, which spares scanning them again.
    """
    order, depends = ir.arrays(program.outputs), set(wanted)
    for array in order:
        if any(each.data.array in depends and each.dtype.is_floating_point for each in ir.loads(array)):
            depends.add(array)
    # The gradient of each part of each array, as terms that are yet to be added.
    terms: dict[tuple[Array, int], list[Tensor]] = defaultdict(list)
    for output, grad in zip(program.outputs, grads, strict=True):
        if grad is not None and output.dtypes[0].is_floating_point:
            terms[output, 0].append(Tensor(grad))
    known = {
        (path[0][1].data.array, path[0][1].data.part): functools.partial(_from_output, result, path)
        for k, path in scanned_outputs(program).items()
        if results and (result := results[k]) is not None
    }
    for array in reversed(order):
        parts = [terms[array, part] for part in range(len(array.dtypes))]
        if array not in depends or array in wanted or not any(parts):
            continue
        readers = [functools.partial(_total, part, array.dtypes[k]) if part else None for k, part in enumerate(parts)]
        if (matmul := as_matmul(array)) is not None:
            found = _through_matmul(array, matmul, readers[0])
        else:
            seeds = _scan_seeds(array, readers, known) if array.kind == "scan" else _SEEDS[array.kind](array, readers)
            reads = backpropagate(seeds, array.axes, lambda e: e.op == "load" and e.data.array in depends)
            found = [(read, _transposed(read, value, array.axes)) for read, value in _merged(reads)]
        for read, term in found:
            terms[read.data.array, read.data.part].append(term)

    def total(source: Array) -> Array:
        dtype = source.dtypes[0]
        return compute(source.shape, lambda *index: convert(_total(terms[source, 0], dtype, index), dtype)).array

    return tuple(map(total, wanted))


def shares_work(program: Program) -> bool:
    """Whether gradients that are computed apart would each repeat a matmul, a scan or a sort."""
    return any(array.kind in ("scan", "sort") or as_matmul(array) for array in ir.arrays(program.outputs))


def scanned_outputs(program: Program) -> dict[int, list[tuple[Array, Expr]]]:
    """The outputs that hold a recurrence's result, each with the maps and loads that lead to it from the scan."""
    found, given = {}, {each.dtypes[0] for each in program.inputs if each and each.dtypes[0].itemsize > 1}
    for position, array in enumerate(program.outputs):
        path: list[tuple[Array, Expr]] = []
        while array.kind == "map" and array.data != "scan" and (link := copied(array, may_round=True)) is not None:
            path.insert(0, (array, link))
            array = link.data.array
        if array.kind != "map" or array.data != "scan" or not ir.is_true((read := array.exprs[0]).args[0]):
            continue
        # The result may be rounded as an input is. That does for sums of products, but not for a running maximum.
        steps = {expr.op for expr in ir.walk(read.data.array.data.results)} - {"slot", "const", "add", "sub"}
        path.insert(0, (array, read))
        held_as = {e.dtype for e in ir.walk(each.exprs[0] for each, _ in path) if e.dtype.is_floating_point}
        if steps == {"mul"} and read.dtype.is_floating_point and held_as <= {dtypes.wide(read.dtype), *given}:
            found[position] = path
    return found


def _from_output(output: Array, path: Sequence[tuple[Array, Expr]], index: Sequence[Value]) -> Value:
    """An element of a scan, read from an output. Each index on the path is an axis or its mirror image."""
    for array, read in path:
        pairs = [(next(iter(own.free)), own, at) for own, at in zip(read.args[1:], index, strict=True)]
        at = {axis: Value(ir.rewrite([own], {axis: value.expr})[0]) for axis, own, value in pairs}
        index = [at.get(axis, as_value(0)) for axis in array.axes]
    return convert(load(output, index), path[0][1].dtype)


def _through_matmul(array: Array, matmul: Matmul, grad: Any) -> list[tuple[Expr, Tensor]]:
    """Each operand's gradient is a matmul too, in the same dtype."""
    kept = array.axes[: len(array.shape)]
    index = tuple(map(Value, kept))
    incoming = mapped(kept, convert(grad(index), array.exprs[0].dtype))[index]
    found = []
    for read, other, over in ((matmul.left, matmul.right, matmul.columns), (matmul.right, matmul.left, matmul.rows)):
        own = read.args[1:]
        found.append((read, mapped(own, loops.reduced("sum", over, incoming * Value(other), own))))
    return found


def _total(terms: list[Tensor], dtype: Any, index: Sequence[Any]) -> Value:
    values = [convert(term[tuple(index)], dtypes.wide(dtype)) for term in terms]
    return functools.reduce(operator.add, values) if values else constant(0, dtypes.wide(dtype), dtypes.Strength.TENSOR)


def backpropagate(seeds: Seeds, axes: Sequence[Expr], is_leaf: Callable[[Expr], bool]) -> dict[Expr, Value]:
    """The gradient of each leaf, given those of some expressions over `axes`."""
    order, active, domain = ir.walk(expr for expr, _ in seeds), set(), set(axes)
    for expr in order:
        follows = expr.op != "load" and any(arg in active for arg in expr.args)
        if (expr.dtype.is_floating_point or expr.op == "asm") and (is_leaf(expr) or follows):
            active.add(expr)
    grads: dict[Expr, Value] = {}
    of_items: dict[Expr, list[tuple[Expr, Value]]] = defaultdict(list)

    def add(expr: Expr, term: Any, scope: Sequence[Expr] = ()) -> None:
        if term is not None and expr in active:
            term = convert(as_value(term), dtypes.wide(expr.dtype))
            # What was computed under a mask may be NaN where the mask is false, and zero times NaN is NaN.
            if left := [condition for condition in scope if condition not in expr.scope]:
                term = where(conjunction(left), term, 0)
            grads[expr] = grads[expr] + term if expr in grads else term

    for expr, grad in seeds:
        add(expr, grad)
    leaves = {}
    for expr in reversed(order):
        if expr not in grads and expr not in of_items:
            continue
        scope = tuple(condition for condition in expr.scope if condition.free <= domain)
        with tracing.under(scope):
            if is_leaf(expr):
                leaves[expr] = grads[expr]
            elif expr.op == "item":
                of_items[expr.args[0]].append((expr, grads[expr]))
            else:
                terms = _through_asm(expr, of_items[expr]) if expr.op == "asm" else _through(expr, grads[expr])
                for arg, term in zip(expr.args, terms, strict=False):
                    add(arg, term, scope)
    return leaves


def _through(expr: Expr, grad: Value) -> Sequence[Any]:
    if expr.op == "cast":
        return (grad,)
    if expr.op == "custom":
        return (None, *expr.data(grad, *map(Value, expr.args[1:])))
    return RULES[expr.op](grad, *(convert(Value(each), dtypes.wide(each.dtype)) for each in (expr, *expr.args)))


def _through_asm(expr: Expr, items: list[tuple[Expr, Value]]) -> Sequence[Any]:
    if expr.data.expansion is None:
        lacks = "a reference written with toolkit.ops" if expr.data.reference else "reference="
        raise DefinitionError(f"Inline assembly has no gradient without {lacks}. Give it one, or a backward.")
    slots, results = expr.data.expansion
    reference = backpropagate([(results[item.data], grad) for item, grad in items], slots, lambda e: e in slots)
    # Where the formula needs the reference's result it takes the assembly's, so the backward is as fast.
    known = {results[item.data]: item for item, _ in items} | dict(zip(slots, expr.args, strict=True))
    return [Value(ir.rewrite([reference[slot].expr], known)[0]) if slot in reference else None for slot in slots]


def _merged(reads: dict[Expr, Value]) -> list[tuple[Expr, Value]]:
    """One gradient for the loads of one element, as in x[i] * x[i]."""
    groups: dict[Any, list[Expr]] = defaultdict(list)
    for read in reads:
        at = tuple(arg.data if arg.op == "const" and isinstance(arg.data, int) else arg for arg in read.args)
        groups[read.data.array, read.data.part, read.scope, at].append(read)
    return [(group[0], functools.reduce(operator.add, (reads[read] for read in group))) for group in groups.values()]


def _transposed(read: Expr, grad: Value, axes: Sequence[Expr]) -> Tensor:
    """A load's gradient, as a tensor of the shape that it loaded from."""
    (array, _, safe, _), (mask, *indices) = read.data, read.args
    if scope := [condition for condition in read.scope if condition.free <= set(axes)]:
        grad = where(conjunction(scope), grad, 0)
    own = [index for index in indices if index.op == "axis"]
    if len(set(own)) == len(own) and all(i.op == "axis" or known for i, known in zip(indices, safe, strict=True)):
        # No element is read from two places, so no atomics are needed.
        dense = mapped(own, loops.reduced("sum", [axis for axis in axes if axis not in own], grad))
        return compute(array.shape, lambda *at: _element_of(dense, indices, at, array.shape))
    if (gather := inversion.gathered(read, grad, axes)) is not None:
        return gather
    used = frozenset().union(*(each.free for each in read.args))
    grad = loops.reduced("sum", [axis for axis in axes if axis not in used], grad)
    kept = [axis for axis in axes if axis in used]
    return loops.scattered(array.shape, kept, Value(mask), [*map(Value, indices)], grad)


def _element_of(dense: Tensor, indices: Sequence[Expr], at: Sequence[Value], shape: ir.Shape) -> Value:
    conditions = []
    for index, position, size in zip(indices, at, shape, strict=True):
        if index.op == "const" and not guard_or_false(size == 1):
            conditions.append((position == Value(index)).expr)
        elif index.op == "axis" and not guard_or_false(size <= index.data):
            conditions.append((position < index.data).expr)
    own = tuple(position for index, position in zip(indices, at, strict=True) if index.op == "axis")
    return masked(conjunction(conditions), lambda: dense[own], 0) if conditions else dense[own]


def _map_seeds(array: Array, grads: Sequence[Any]) -> Seeds:
    return [(array.exprs[0], grads[0]([*map(Value, array.axes)]))]


def _reshape_seeds(array: Array, grads: Sequence[Any]) -> Seeds:
    grad = compute(array.shape, lambda *at: grads[0](at)).reshape(ir.lengths(array.axes))
    return [(array.exprs[0], grad[tuple(map(Value, array.axes))])]


def _reduce_seeds(array: Array, grads: Sequence[Any]) -> Seeds:
    kept, over = [*map(Value, array.axes[: len(array.shape)])], array.axes[len(array.shape) :]
    grad, element = grads[0](kept), Value(array.exprs[0])
    if array.data in ("max", "min"):  # ties share the gradient, as in torch.amax
        wins = element == load(array, kept)
        grad = where(wins, grad / loops.reduced("sum", over, convert(wins, grad.dtype)), 0)
    elif array.data == "prod":
        is_zero = element == 0
        zeros = loops.reduced("sum", over, convert(is_zero, grad.dtype))
        nonzero = where(is_zero, 1, element)
        # The sum of the zeros is zero, but has the gradient that a second derivative needs.
        others = loops.reduced("sum", over, where(is_zero, element, 0)) - where(is_zero, element, 0)
        rest = zeros - convert(is_zero, grad.dtype)
        grad = grad * loops.reduced("prod", over, nonzero) / nonzero * where(rest == 0, 1, where(rest == 1, others, 0))
    return [(element.expr, grad)]


def _scatter_seeds(array: Array, grads: Sequence[Any]) -> Seeds:
    mask, value, *indices = array.exprs
    index = [*map(Value, indices)]
    return [(value, grads[0](index) if ir.is_true(mask) else masked(Value(mask), lambda: grads[0](index), 0))]


def _sort_seeds(array: Array, grads: Sequence[Any]) -> Seeds:
    """Sorting the indices finds where each element went, so the gradient is a gather."""
    index = tuple(map(Value, array.axes))
    places = loops.ordered(array.axes, convert(load(array, index, 1), torch.int32), False)[1]
    return [(array.exprs[0], grads[0]([*index[:-1], places[index]]))]


def _scan_seeds(array: Array, grads: Sequence[Any], known: Mapping[tuple[Array, int], Any]) -> Seeds:
    """With y[t] = f(y[t-1], x[t]), the adjoint a[t] = g[t] + (df/dy at t+1)' a[t+1] is itself a scan, backwards."""
    *outer, t = map(Value, array.axes)
    combiner, last = array.data, array.shape[-1] - 1
    floats = [k for k, dtype in enumerate(array.dtypes) if dtype.is_floating_point]
    live = [k for k in floats if grads[k]]  # the parts with an adjoint: those that are used, and what they come from
    for k in live:
        live += [j for j in floats if j not in live and combiner.earlier[j] in combiner.results[k].free]
    results = [known.get((array, k), functools.partial(load, array, part=k)) for k in range(len(array.dtypes))]
    sources = [mapped(array.axes, Value(expr)) for expr in array.exprs]

    def pulled_back(cotangents: Sequence[Any], slots: Sequence[Expr], before: Value, at: Value) -> dict[int, Value]:
        seeds = [(combiner.results[k], each) for k, each in zip(live, cotangents, strict=True) if each is not None]
        found = backpropagate(seeds, (*combiner.earlier, *combiner.later), lambda expr: expr in slots)
        point = {slot: results[k]([*outer, before]).expr for k, slot in enumerate(combiner.earlier)}
        point |= {slot: source[(*outer, at)].expr for slot, source in zip(combiner.later, sources, strict=True)}
        terms = [found.get(slots[k], constant(0, dtypes.wide(array.dtypes[k]))) for k in floats]
        return dict(zip(floats, map(Value, ir.rewrite([term.expr for term in terms], point)), strict=True))

    size, now = len(live), last - t
    units = [[as_value(1.0) if j == k else None for j in range(size)] for k in range(size)]
    columns = [pulled_back(unit, combiner.earlier, now, FUNCTIONS["minimum"](now + 1, last)) for unit in units]
    incoming = [grads[k]([*outer, now]) if grads[k] else _total([], array.dtypes[k], ()) for k in live]
    if size == 1 and number_of(columns[0][live[0]]) == 1:
        adjoints = loops.scanned(lambda a, b: (a[0] + b[0],), array.axes, incoming)
    else:
        dtype = max((value.dtype for value in incoming), key=lambda each: each.itemsize)
        matrix = [where(t == 0, 0, columns[k][j]) for j in live for k in range(size)]
        adjoints = loops.scanned(_compose_affine, array.axes, [convert(value, dtype) for value in incoming + matrix])
    adjoint = [each[(*outer, now)] for each in adjoints[:size]]
    later = pulled_back(adjoint, combiner.later, FUNCTIONS["maximum"](t - 1, 0), t)
    return [(array.exprs[k], where(t == 0, adjoint[live.index(k)] if k in live else 0, later[k])) for k in floats]


def _compose_affine(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    """v -> M v + b, twice over. Each map is b, then M by rows."""
    size = math.isqrt(len(first))
    rows = [second[size * (j + 1) : size * (j + 2)] for j in range(size)]

    def dot(row: Sequence[Value], column: Sequence[Value]) -> Value:
        return functools.reduce(operator.add, map(operator.mul, row, column))

    offset = [dot(row, first[:size]) + second[j] for j, row in enumerate(rows)]
    return offset + [dot(row, first[size + k :: size]) for row in rows for k in range(size)]


_SEEDS = {
    "map": _map_seeds,
    "reshape": _reshape_seeds,
    "reduce": _reduce_seeds,
    "scatter": _scatter_seeds,
    "sort": _sort_seeds,
}
