"""Reductions, scans, sorts and scatter-add. Each becomes an array of its own, over the outer indices that it uses."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from toolkit.lowering import contractions, dtypes, ir, tracing
from toolkit.lowering.errors import DefinitionError, current_line
from toolkit.lowering.ir import Array, Combiner, Expr, Shape
from toolkit.lowering.tensors import (
    Tensor,
    as_index,
    as_shape,
    broadcast_at,
    broadcast_shapes,
    compute,
    conjunction,
    load,
    mapped,
    outer_axes,
    over,
)
from toolkit.lowering.values import FUNCTIONS, Value, as_condition, as_tuple, as_value, common_dtype, convert, settled

REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin", "any", "all")
_COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def _element(x: Any, what: str) -> Value:
    value = settled(as_value(x))
    if value.dtype in dtypes.STORAGE_ONLY:
        raise DefinitionError(f"PyTorch has no {what} for {dtypes.name(value.dtype)}. Widen it with ops.cast first.")
    return value


def reduce(kind: str, shape: Any, element: Callable[..., Any]) -> Value:
    """Reduce `element(k, ...)` over all indices of `shape`, which is one length or several.

    `kind` is sum, prod, max, min, argmax, argmin, any or all. Integers sum as int64. Over several axes, argmax and
    argmin give the row-major position.

    >>> ops.reduce("sum", x.shape[1], lambda k: x[i, k] * x[i, k])
    """
    if not isinstance(kind, str) or kind not in REDUCTIONS:
        raise DefinitionError(f"ops.reduce has no kind {kind!r:.40}. It has {', '.join(REDUCTIONS)}.")
    axes, result = over(as_shape(shape, "The length of ops.reduce"), element)
    value = _element(result, kind)
    if kind not in ("sum", "prod", "any", "all") and any(guard_or_false(axis.data == 0) for axis in axes):
        raise DefinitionError(f"The {kind} of no elements is undefined, and this reduction has length 0.")
    if kind == "all":
        return ~reduced("any", axes, ~convert(value, torch.bool))
    if kind == "any":
        return reduced(kind, axes, convert(value, torch.bool))
    if kind == "sum" and value.dtype.is_floating_point:
        return _float_sum(axes, value, may_round=False)
    if kind in ("sum", "prod"):
        return reduced(kind, axes, value if value.dtype.is_floating_point else convert(value, torch.int64))
    if value.dtype.is_floating_point or value.dtype.itemsize >= 4:
        return reduced(kind, axes, value)
    extreme = reduced(kind, axes, convert(value, torch.int32))
    return extreme if kind.startswith("arg") else convert(extreme, value.dtype)


def _float_sum(axes: Sequence[Expr], element: Value, may_round: bool) -> Value:
    element, outside = contractions.factored(axes, element)
    return functools.reduce(operator.mul, outside, reduced("sum", axes, element, may_round=may_round))


def reduced(kind: str, axes: Sequence[Expr], value: Value, kept: Sequence[Expr] = (), may_round: bool = True) -> Value:
    """The reduction of `value` over existing `axes`. `kept` gives the other axes an order.

    A matmul rounds its result to the array's dtype, which is a wide one unless it `may_round`.
    """
    kept = kept or outer_axes([value.expr], axes)
    dtype = torch.int64 if kind.startswith("arg") else value.dtype
    if not axes:
        return convert(as_value(0), dtype) if kind.startswith("arg") else value
    held = dtype if may_round else dtypes.wide(dtype)
    array = Array("reduce", ir.lengths(kept), (held,), (*kept, *axes), (value.expr,), kind)
    return convert(load(array, [*map(Value, kept)]), dtype)


def matmul(a: Any, b: Any) -> Tensor:
    """`a @ b`, with PyTorch's rules for vectors and batches.

    >>> ops.gelu(x @ weight.T + bias)
    """
    if not all(isinstance(each, Tensor) and each.ndim for each in (a, b)):
        raise DefinitionError("@ multiplies tensors of one dimension or more, which a function under @tk.define gets.")
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise DefinitionError(f"The shapes {a.shape} and {b.shape} cannot be multiplied. Is a .T missing?")
    batch, rows = broadcast_shapes([a.shape[:-2], b.shape[:-2]]), a.shape[-2:-1]

    def element(*at: Value) -> Value:
        outer, i, j = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        axes, term = over(a.shape[-1:], lambda k: broadcast_at(a, [*outer, *i, k]) * broadcast_at(b, [*outer, k, *j]))
        is_float = term.dtype.is_floating_point
        total = _float_sum(axes, term, may_round=True) if is_float else reduced("sum", axes, convert(term, torch.int64))
        return convert(total, dtypes.promote((each.dtype, dtypes.Strength.TENSOR) for each in (a, b)))

    return compute((*batch, *rows, *b.shape[max(b.ndim - 1, 1) :]), element)


FUNCTIONS.update(matmul=matmul, mm=matmul, bmm=matmul)


def _last(x: Tensor, dim: int, function: str) -> list[int]:
    """The dimensions of `x`, with `dim` moved to the end."""
    if not -x.ndim <= dim < x.ndim:
        raise DefinitionError(f"ops.{function} got dim={dim} for a tensor of {x.ndim} dimension(s).")
    return sorted(range(x.ndim), key=lambda each: each == int(dim) % x.ndim)


def sort(x: Any, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values of the tensor `x` in order along `dim`, and their indices. It is stable, and NaN counts as largest.

    >>> values, indices = ops.sort(x, descending=True)
    """
    if not isinstance(x, Tensor):
        raise DefinitionError("ops.sort and ops.topk take a tensor. tk.compute makes one.")
    order = _last(x, dim, "sort")
    axes, key = over(x.shape, lambda *index: _element(x[index], "sort"))
    key = key if key.dtype.is_floating_point or key.dtype.itemsize >= 4 else convert(key, torch.int32)
    values, indices = ordered([axes[d] for d in order], key, bool(descending))
    return compute(
        x.shape, lambda *i: (convert(values[[i[d] for d in order]], x.dtype), indices[[i[d] for d in order]])
    )


def topk(x: Any, k: int, dim: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The first `k` of `ops.sort`, from the largest down. Of equal values, the earlier one comes first.

    >>> scores, experts = ops.topk(logits, 2)
    """
    values, indices = sort(x, dim, largest)
    if as_shape(k, "The k of ops.topk")[0] > x.shape[dim]:
        raise DefinitionError(f"ops.topk cannot take {k} of {x.shape[dim]} elements. Lower k.")
    first = (*[slice(None)] * (int(dim) % x.ndim), slice(k))
    return values[first], indices[first]


def ordered(axes: Sequence[Expr], key: Value, descending: bool) -> list[Tensor]:
    """The sort of `key` along the last of the existing `axes`."""
    outer = outer_axes([key.expr], axes)
    domain = (*outer, *axes)
    array = Array("sort", ir.lengths(domain), (key.dtype, torch.int64), domain, (key.expr,), descending)
    return [Tensor(array, part, outer) for part in range(2)]


def scan(combine: Any, x: Any, dim: int = -1, reverse: bool = False) -> Any:
    """The inclusive scan of the tensor `x` along `dim`. `combine(earlier, later)` must be associative.

    `combine` may also be sum, prod, max or min. If `x` is a tuple of tensors of one shape, `combine` takes two
    tuples and returns one.

    >>> ops.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, x), dim=1)[1]
    """
    several = isinstance(x, (tuple, list))
    parts = as_tuple(x)
    if not parts or not all(isinstance(part, Tensor) and part.ndim for part in parts):
        raise DefinitionError("ops.scan(combine, x, dim) scans a tensor, or a tuple of them. tk.compute makes one.")
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise DefinitionError(f"ops.scan needs tensors of one shape, not {' and '.join(str(p.shape) for p in parts)}.")
    order = _last(parts[0], dim, "scan")

    def flipped(index: Sequence[Value]) -> list[Value]:
        return [shape[d] - 1 - i if reverse and d == order[-1] else i for d, i in enumerate(index)]

    axes, values = over(shape, lambda *index: [_element(part[flipped(index)], "scan") for part in parts])
    if isinstance(combine, str):
        if combine not in _COMBINERS or several:
            raise DefinitionError(f"ops.scan takes a function, or for one tensor one of {', '.join(_COMBINERS)}.")
        if combine in ("sum", "prod") and not values[0].dtype.is_floating_point:
            values = [convert(values[0], torch.int64)]
        combine = FUNCTIONS[_COMBINERS[combine]]
    results = scanned(combine if several else lambda a, b: (combine(a[0], b[0]),), [axes[d] for d in order], values)
    tensors = compute(shape, lambda *index: [result[[flipped(index)[d] for d in order]] for result in results])
    tensors = tuple(Tensor(replace(each.array, data="scan"), 0, each.outer) for each in tensors)
    return tensors if several else tensors[0]


def scanned(combine: Callable[..., Any], axes: Sequence[Expr], values: Sequence[Value]) -> list[Tensor]:
    """The scan of `values` along the last of the existing `axes`."""
    earlier, later = ([Value(Expr("slot", (), value.dtype)) for value in values] for _ in range(2))
    with tracing.under(()):
        returned = combine(tuple(earlier), tuple(later))
        if not isinstance(returned, (tuple, list)) or len(returned) != len(values):
            raise DefinitionError(f"The combiner must return a tuple of {len(values)}, one for each tensor scanned.")
        results = [as_value(result) for result in returned]
        for result, slot in zip(results, earlier, strict=True):
            if common_dtype([result, slot]) != slot.dtype:
                raise DefinitionError(
                    f"The combiner turns {dtypes.name(slot.dtype)} into {dtypes.name(result.dtype)}. "
                    "Convert the tensor with ops.cast before the scan."
                )
        results = [convert(result, slot.dtype) for result, slot in zip(results, earlier, strict=True)]
    combiner = Combiner(*(tuple(value.expr for value in group) for group in (earlier, later, results)))
    if any(expr.op in ("axis", "load") for expr in ir.walk(combiner.results)):
        raise DefinitionError(
            "A scan's combiner works on its two arguments alone. Scan other tensors along in a tuple."
        )
    exprs = tuple(value.expr for value in values)
    outer = outer_axes(exprs, axes)
    domain = (*outer, *axes)
    array = Array("scan", ir.lengths(domain), tuple(value.dtype for value in values), domain, exprs, combiner)
    return [Tensor(array, part, outer) for part in range(len(values))]


def combined(combiner: Combiner, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
    """Apply a combiner."""
    slots = zip((*combiner.earlier, *combiner.later), (*earlier, *later), strict=True)
    return [*map(Value, ir.rewrite(combiner.results, {slot: value.expr for slot, value in slots}))]


def doubling_steps(array: Array) -> list[list[Array]]:
    """A scan as maps, for where there is no scan instruction: step k combines elements that are 2**k apart."""
    *index, position = map(Value, array.axes)
    with tracing.under(()):
        steps, distance = [[mapped(array.axes, Value(expr)).array for expr in array.exprs]], 1
        while distance < array.shape[-1]:
            later = [load(part, [*index, position]) for part in steps[-1]]
            earlier = [load(part, [*index, FUNCTIONS["maximum"](position - distance, 0)]) for part in steps[-1]]
            pairs = zip(combined(array.data, earlier, later), later, strict=True)
            steps.append([mapped(array.axes, FUNCTIONS["where"](position >= distance, *pair)).array for pair in pairs])
            distance *= 2
    return steps


def scatter_add(
    shape: Any, source: Any, element: Callable[..., Any], where: Callable[..., Any] | None = None
) -> Tensor:
    """A tensor of zeros of `shape`, to which each index of the shape `source` adds one value.

    `element(i, ...)` returns `(index, value)`. Where `where(i, ...)` is false, nothing is read or added.

    >>> ops.scatter_add((bins,), ids.shape, lambda i: (ids[i], weights[i]))
    """
    target = as_shape(shape, "The shape of ops.scatter_add")

    def entry(*at: Value) -> tuple[Value, list[Value], Value]:
        conditions = tracing.scope()
        if where is not None:
            conditions += (as_condition(where(*at), "scatter_add").expr,)
        with tracing.under(conditions):
            pair = element(*at)
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise DefinitionError("The function of ops.scatter_add must return (index, value).")
            index = as_tuple(pair[0])
            if len(index) != len(target):
                raise DefinitionError(f"The result has {len(target)} dimension(s), but the index has {len(index)}.")
            return conjunction(conditions), [as_index(i) for i in index], _element(pair[1], "scatter_add")

    axes, (mask, index, value) = over(as_shape(source, "The source shape of ops.scatter_add"), entry)
    return scattered(target, axes, mask, index, convert(value, torch.int64) if value.dtype == torch.bool else value)


def scattered(shape: Shape, axes: Sequence[Expr], mask: Value, index: Sequence[Value], value: Value) -> Tensor:
    """The scatter-add of `value` over existing `axes`."""
    outer = outer_axes([each.expr for each in (mask, value, *index)], axes)
    exprs = (mask.expr, value.expr, *outer, *(i.expr for i in index))
    full_shape = (*ir.lengths(outer), *shape)
    array = Array(
        "scatter", full_shape, (value.dtype,), (*outer, *axes), exprs, current_line(), "the result of scatter_add"
    )
    return Tensor(array, 0, outer)
