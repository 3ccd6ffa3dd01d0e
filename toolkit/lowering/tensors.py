"""Tensors inside a definition: indexing, `compute`, broadcasting and masks."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from toolkit.lowering import dtypes, ir, tracing, values
from toolkit.lowering.dtypes import Strength
from toolkit.lowering.errors import DefinitionError, current_line
from toolkit.lowering.ir import Array, Expr, Read, Shape, Size
from toolkit.lowering.values import Traced, Value, as_value, constant, convert, node, number_of, select, settled


class Tensor(Traced):
    """A tensor inside a definition. It has `.shape`, `.ndim` and `.dtype`, and is indexed as in NumPy."""

    def __init__(self, array: Array, part: int = 0, outer: Sequence[Expr] = ()) -> None:
        # An array that was built inside an element function has that function's indices as leading dimensions.
        self.array, self.part, self.outer = array, part, tuple(outer)
        self.shape: Shape = array.shape[len(self.outer) :]
        self.ndim, self.dtype = len(self.shape), array.dtypes[part]

    def __repr__(self) -> str:
        return f"<traced {dtypes.name(self.dtype)} tensor of shape {self.shape}>"

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Size:
        return functools.reduce(operator.mul, self.shape, 1)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> NoReturn:
        raise DefinitionError("A tensor cannot be looped over. Use ops.reduce, or index it in a loop over a range.")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise DefinitionError("A definition cannot assign to a tensor in place. Use tk.compute or ops.scatter_add.")

    def __getitem__(self, index: Any) -> Any:
        indices = values.as_tuple(index)
        count = sum(each is not None and each is not ... for each in indices)
        note = f"{self.array.label} has {self.ndim} dimension(s), and is indexed with {count}."
        if count > self.ndim or sum(each is ... for each in indices) > 1:
            raise DefinitionError(f"{note} Give at most one index a dimension, and one `...`.")
        if count == len(indices) == self.ndim and not any(isinstance(each, slice) for each in indices):
            return elementwise(lambda *at: load(self.array, [*map(Value, self.outer), *at], self.part), indices)
        result = _sliced(self, indices, self.ndim - count)
        result.note = f" {note}" * (count < self.ndim)
        return result

    @property
    def T(self) -> "Tensor":
        """The tensor with its dimensions in reverse."""
        return compute(self.shape[::-1], lambda *at: self[at[::-1]])

    @property
    def mT(self) -> "Tensor":
        """The tensor with its last two dimensions swapped."""
        return compute((*self.shape[:-2], *self.shape[:-3:-1]), lambda *at: self[*at[:-2], *at[:-3:-1]])

    def reshape(self, *shape: Any) -> "Tensor":
        """The same elements, in row-major order, in another shape. One length may be -1."""
        given = values.as_tuple(shape[0]) if len(shape) == 1 else shape
        is_open = [isinstance(size, int) and size == -1 for size in given]
        sizes = as_shape([1 if flag else size for size, flag in zip(given, is_open, strict=True)], "The new shape")
        if sum(is_open) == 1 and (known := math.prod(sizes)) != 0:
            sizes = tuple(self.numel() // known if flag else size for size, flag in zip(sizes, is_open, strict=True))
        if sum(is_open) > 1 or math.prod(sizes) != self.numel():
            raise DefinitionError(f"A tensor of shape {self.shape} cannot be reshaped to {given}.")
        copy = compute(self.shape, lambda *at: self[at])
        array = replace(copy.array, kind="reshape", shape=(*ir.lengths(copy.outer), *sizes))
        return Tensor(array, 0, copy.outer)


def _span(part: slice, size: Size) -> tuple[Size, Size, Size]:
    """The first index of a slice, its step and its length."""
    bounds = (part.start, part.stop, 1 if part.step is None else part.step)
    if not all(each is None or isinstance(each, (int, torch.SymInt)) for each in bounds):
        raise DefinitionError(
            "A slice is made of Python integers and sizes. "
            "For a window that moves with an index, write tk.compute(length, lambda k: x[start + k])."
        )
    if (step := bounds[2]) == 0:
        raise DefinitionError("A slice cannot have a step of zero.")
    sign, low, high = (1, 0, size) if step > 0 else (-1, -1, size - 1)

    def clamped(at: Size, default: Size) -> Size:
        at = default if at is None else at + size if at < 0 else at
        return low if at < low else high if at > high else at

    first, last = map(clamped, bounds[:2], (low, high)[::sign])
    distance = (last - first) * sign
    return first, step, (distance + step * sign - 1) // (step * sign) if distance > 0 else 0


def _sliced(tensor: Tensor, indices: Sequence[Any], missing: int) -> Tensor:
    """As in NumPy, the dimensions of index tensors stand in their place, or first if a slice lies between them."""
    picks = [k for k, each in enumerate(indices) if not (each is None or each is ... or isinstance(each, slice))]
    picked = broadcast_shapes([indices[k].shape for k in picks if isinstance(indices[k], Tensor)])
    place = picks[0] if picks and picks[-1] - picks[0] < len(picks) else 0
    shape: list[Size] = []
    sources: list[Callable[[Sequence[Value]], Any]] = []  # each of the tensor's indices, from those of the result
    for k, index in enumerate(indices if any(each is ... for each in indices) else (*indices, ...)):
        if k == place:
            where, shape = slice(len(shape), len(shape) + len(picked)), [*shape, *picked]
        for each in [slice(None)] * missing if index is ... else [index]:
            if isinstance(each, slice):
                first, step, length = _span(each, tensor.shape[len(sources)])
                sources.append(functools.partial(_stepped, first, step, len(shape)))
                shape.append(length)
            elif each is None:
                shape.append(1)
            else:
                sources.append(functools.partial(lambda pick, where, at: broadcast_at(pick, at[where]), each, where))
    return compute(shape, lambda *at: tensor[tuple(source(at) for source in sources)])


def _stepped(first: Size, step: Size, dim: int, at: Sequence[Value]) -> Value:
    return at[dim] if statically_known_true(first == 0) and step == 1 else first + step * at[dim]


def conjunction(conditions: Iterable[Expr]) -> Value:
    """The mask that holds where all `conditions` do."""
    parts = [Value(condition) for condition in conditions]
    return functools.reduce(operator.and_, parts) if parts else constant(True, torch.bool)


def as_index(x: Any) -> Value:
    """`x` as an int64 index."""
    value = as_value(x)
    if dtypes.category(value.dtype) != 1:
        raise DefinitionError(f"An index must be an integer, not {dtypes.name(value.dtype)}. Use // or ops.cast.")
    return convert(value, torch.int64)


def load(array: Array, indices: Sequence[Any], part: int = 0) -> Value:
    """One element. It is not read where an enclosing `ops.masked` is false."""
    at, safe = [as_index(index) for index in indices], []
    for dim, (index, size) in enumerate(zip(at, array.shape, strict=True)):
        if (number := number_of(index)) is not None and guard_or_false(size >= max(number + 1, -number)):
            at[dim] = constant(number if number >= 0 else size + number, torch.int64)
            safe.append(True)
        else:
            # Under a mask an axis may well be longer than the tensor, and a guard would only cause recompiles.
            holds = statically_known_true if tracing.scope() else guard_or_false
            safe.append(index.expr.op == "axis" and holds(index.expr.data <= size))
    # A load that is in range anyway takes only masks that do not make it vary along more axes.
    own = frozenset().union(*(index.expr.free for index in at))
    mask = conjunction(condition for condition in tracing.scope() if not all(safe) or condition.free <= own)
    strength = Strength.TENSOR if array.shape else Strength.ZERO_DIM
    return node("load", [mask, *at], array.dtypes[part], Read(array, part, tuple(safe), current_line()), strength)


def as_shape(shape: Any, what: str) -> Shape:
    """A length, or a sequence of them, as a tuple."""
    sizes = []
    for size in values.as_tuple(shape):
        if isinstance(size, Traced):
            raise DefinitionError(
                f"{what} cannot depend on a tensor's values or on an index. "
                "Use an upper bound, and ops.masked for the part beyond the real length."
            )
        if not isinstance(size, torch.SymInt):
            if not hasattr(size, "__index__"):
                raise DefinitionError(f"{what} must be made of integers, and has {size!r:.40}.")
            size = operator.index(size)
        if guard_or_false(size < 0):
            raise DefinitionError(f"{what} has the negative length {size}.")
        sizes.append(size)
    return tuple(sizes)


def over(shape: Shape, element: Callable[..., Any]) -> tuple[tuple[Expr, ...], Any]:
    """New axes of these lengths, and what `element` gives for them."""
    tracing.scope()
    if not callable(element):
        raise DefinitionError(f"A function of the indices is needed, such as `lambda i: x[i]`, not {element!r:.50}.")
    axes = tuple(map(ir.axis, shape))
    try:
        inspect.signature(element).bind(*axes)
    except TypeError:
        raise DefinitionError(
            f"The shape has {len(axes)} dimension(s), but its function takes {inspect.signature(element)}. "
            "It gets one index a dimension; `*index` takes any number."
        ) from None
    except ValueError:
        pass  # a builtin, whose signature is unknown
    with tracing.inside(axes):
        return axes, element(*map(Value, axes))


def outer_axes(exprs: Iterable[Expr], own: Sequence[Expr]) -> tuple[Expr, ...]:
    """The indices of enclosing element functions that `exprs` use."""
    outer = ir.in_order(frozenset().union(*(expr.free for expr in exprs)) - set(own))
    if any(each.op == "slot" for each in outer):
        raise DefinitionError("A scan's combiner works on its two arguments alone. It cannot hold a loop or a tensor.")
    return tuple(outer)


def mapped(axes: Sequence[Expr], value: Value) -> Tensor:
    """The tensor whose element at `axes` is `value`."""
    outer = outer_axes([value.expr], axes)
    domain = (*outer, *axes)
    return Tensor(Array("map", ir.lengths(domain), (value.dtype,), domain, (value.expr,)), 0, outer)


def compute(shape: Any, element: Callable[..., Any], dtype: torch.dtype | None = None) -> Any:
    """Inside a definition: the tensor whose element at `(i, j, ...)` is `element(i, j, ...)`.

    If `element` returns a tuple, so does `compute`. The dtype is inferred; `dtype` may change it to another of the
    same kind, or to a higher kind.

    >>> tk.compute((x.shape[1], x.shape[0]), lambda i, j: x[j, i])
    """
    axes, result = over(as_shape(shape, "The shape of tk.compute"), element)

    def build(item: Any) -> Tensor:
        value = as_value(item)
        if dtype is None:
            return mapped(axes, settled(value))
        if dtypes.category(dtypes.checked(dtype, "dtype")) < dtypes.category(value.dtype):
            raise DefinitionError(
                f"The element is {dtypes.name(settled(value).dtype)}, but tk.compute declares {dtypes.name(dtype)}. "
                "Leave dtype out, or convert with ops.cast."
            )
        return mapped(axes, convert(value, dtype))

    return values.map_results(build, result)


def same_shape(a: Shape, b: Shape) -> bool:
    """Whether two shapes are equal. Sizes that depend on data count as different."""
    return len(a) == len(b) and all(guard_or_false(x == y) for x, y in zip(a, b, strict=True))


def reads_all(expr: Expr) -> bool:
    """Whether this is a load of each element of an array, with an axis for each dimension."""
    if expr.op != "load" or not ir.is_true(expr.args[0]) or ir.in_order(expr.args[1:]) != ir.in_order(expr.free):
        return False
    return same_shape(expr.data.array.shape, ir.lengths(expr.args[1:]))


def copied(array: Array, may_round: bool = False) -> Expr | None:
    """The load that a map or a reshape consists of, if it only rearranges the elements of another array."""
    if array.kind not in ("map", "reshape"):
        return None
    load = array.exprs[0]
    while (
        load.op == "cast"
        and (may_round or not load.data)
        and dtypes.wide(load.dtype) == dtypes.wide(load.args[0].dtype)
    ):
        load = load.args[0]
    return load if reads_all(load) and load.free == set(array.axes) else None


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """PyTorch's broadcasting, for symbolic sizes too."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if guard_or_false(result[dim] == 1):
                result[dim] = size
            elif not guard_or_false(size == 1) and size != result[dim]:
                raise DefinitionError(f"The shapes {' and '.join(map(str, shapes))} do not broadcast.")
    return tuple(result)


def broadcast_at(arg: Any, index: Sequence[Value]) -> Any:
    """The element of a tensor at the axes of a shape that it broadcasts to. Anything else is the same everywhere."""
    if not isinstance(arg, Tensor):
        return arg
    pairs = zip(index[len(index) - arg.ndim :], arg.shape, strict=True)
    return arg[tuple(0 if guard_or_false(n == 1) and not guard_or_false(i.expr.data == 1) else i for i, n in pairs)]


def elementwise(function: Callable[..., Any], args: Sequence[Any], always: bool = False) -> Any:
    """Apply a function of elements. If tensors are among `args`, or `always`, it is mapped over their broadcast."""
    shape = broadcast_shapes([arg.shape for arg in args if isinstance(arg, Tensor)])

    def element(*index: Value) -> Any:
        return function(*(broadcast_at(arg, index) for arg in args))

    return compute(shape, element) if shape or always else element()


def masked(condition: Any, body: Callable[[], Any], other: Any = 0) -> Any:
    """`body()` where `condition` holds and `other` elsewhere. Nothing that `body` indexes is read elsewhere.

    A Python number `other` takes the dtype of `body()`.

    >>> ops.masked(i < x.shape[0], lambda: x[i], 0.0)
    """
    if not callable(body):
        raise DefinitionError("ops.masked takes a function, so that it can hold back its loads: write `lambda: x[i]`.")
    condition = values.as_condition(condition, "masked")
    with tracing.under((*tracing.scope(), condition.expr)):
        result = body()
    if not isinstance(result, (tuple, list)):
        return _fill(condition, as_value(result), as_value(other))
    others = other if isinstance(other, (tuple, list)) else [other] * len(result)
    return tuple(_fill(condition, as_value(a), as_value(b)) for a, b in zip(result, others, strict=True))


def check(condition: Any, message: str) -> Value:
    """`condition`, which must hold. A failure is reported as an index out of range is. Use the result, as in a mask.

    >>> ops.masked(ops.check(ids[i] >= 0, "ids must not be negative"), lambda: table[ids[i]])
    """
    condition = as_value(condition)
    if condition.dtype != torch.bool or not isinstance(message, str):
        raise DefinitionError("ops.check takes a bool condition and a message, as in ops.check(x[i] >= 0, 'negative').")
    return node("check", [conjunction(tracing.scope()), condition], torch.bool, (message[:300], current_line()))


def _fill(condition: Value, value: Value, other: Value) -> Value:
    number = number_of(other)
    if number is not None and other.expr.strength == Strength.NUMBER < value.expr.strength:
        if not value.dtype.is_floating_point:
            low, high = dtypes.limits(value.dtype)
            if not low <= number <= high or number != int(number):
                raise DefinitionError(f"{dtypes.name(value.dtype)} cannot hold the fill value {number}. Use another.")
        other = convert(constant(number, value.dtype), value.dtype, rounds=True)
    return select("masked", condition, value, other)
