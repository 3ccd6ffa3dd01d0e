"""Reductions, scans and maps: the built-ins that take a `@triton.jit` function, applied to whole blocks at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.core import _unwrap_if_constexpr as plain

from toolkit._seam.triton.interpreter import Fault


class NeedsScalars(Fault):
    """An `if` or a loop met a whole block, as it may in a combiner."""


def _shape(x: Any) -> list[int]:
    return [plain(size) for size in x.shape]


def _tensor(handle: Any, like: Any, shape: list[int]) -> Any:
    return tl.tensor(handle, tl.block_type(like.dtype, shape) if shape else like.dtype)


def _reshape(walker: Any, x: Any, shape: list[int]) -> Any:
    return _tensor(walker.builder.create_reshape(x.handle, shape or [1], False), x, shape)


def _take(walker: Any, xs: list[Any], index: Any, axis: int) -> list[Any]:
    shape = _shape(xs[0])
    shape[axis] = len(np.arange(shape[axis])[index])
    return [_tensor(walker.builder.create_take(x.handle, index, axis), x, shape) for x in xs]


def _call(walker: Any, function: Any, xs: list[Any]) -> list[Any]:
    results = walker.call_JitFunction(plain(function), xs, {})
    return [walker.semantic.to_tensor(y) for y in (results if isinstance(results, tl.tuple) else [results])]


def _apply(walker: Any, function: Any, xs: list[Any]) -> list[Any]:
    """Call a function of scalars on every element."""
    shape = _shape(xs[0])
    try:
        return [walker.semantic.broadcast_impl_value(y, xs[0])[0] for y in _call(walker, function, xs)]
    except NeedsScalars:
        count = math.prod(shape)
        flat = [_reshape(walker, x, [count]) for x in xs]
        elements = ([_reshape(walker, x, []) for x in _take(walker, flat, slice(i, i + 1), 0)] for i in range(count))
        columns = zip(*(_call(walker, function, scalars) for scalars in elements), strict=True)
        return [_tensor(walker.builder.create_stack([y.handle for y in ys], shape), ys[0], shape) for ys in columns]


def _combine(walker: Any, function: Any, left: list[Any], right: list[Any]) -> list[Any]:
    results = _apply(walker, function, left + right)
    if [y.dtype for y in results] != [x.dtype for x in left]:
        raise Fault(f"the combiner {plain(function).__name__} must return the types that it takes")
    return results


def _operands(input: Any) -> list[Any]:
    return [input] if isinstance(input, tl.tensor) else list(input)


def reduce(walker: Any, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    xs, axis = _operands(input), plain(axis)
    shape = _shape(xs[0])
    if axis is None:
        xs, axis, gone = [_reshape(walker, x, [math.prod(shape)]) for x in xs], 0, range(len(shape))
    else:
        axis = range(len(shape))[axis]
        gone = range(axis, axis + 1)
    while _shape(xs[0])[axis] > 1:
        even, odd = (_take(walker, xs, slice(start, None, 2), axis) for start in (0, 1))
        xs = _combine(walker, combine_fn, even, odd)
    shape = [1 if i in gone else size for i, size in enumerate(shape) if plain(keep_dims) or i not in gone]
    xs = [_reshape(walker, x, shape) for x in xs]
    return xs[0] if isinstance(input, tl.tensor) else tl.tuple(xs)


def reduce_with_indices(walker: Any, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    shape = _shape(input)
    index = walker.builder.create_block(np.indices(shape, np.int32)[plain(axis)], tl.int32)
    return reduce(walker, [input, tl.tensor(index, tl.block_type(tl.int32, shape))], axis, combine_fn, keep_dims)


def associative_scan(walker: Any, input: Any, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    xs = _operands(input)
    shape = _shape(xs[0])
    axis = range(len(shape))[plain(axis)]
    order, position, distance = slice(None, None, -1 if plain(reverse) else 1), np.arange(shape[axis]), 1
    xs = _take(walker, xs, order, axis)
    while distance < shape[axis]:
        sums = _combine(walker, combine_fn, _take(walker, xs, np.maximum(position - distance, 0), axis), xs)
        far = walker.builder.create_block((position >= distance).reshape(-1, *[1] * (len(shape) - axis - 1)), tl.int1)
        pairs = zip(sums, xs, strict=True)
        xs = [_tensor(walker.builder.create_select(far, y.handle, x.handle), x, shape) for y, x in pairs]
        distance *= 2
    xs = _take(walker, xs, order, axis)
    return xs[0] if isinstance(input, tl.tensor) else tl.tuple(xs)


def map_elementwise(walker: Any, scalar_fn: Any, *args: Any, pack: Any = 1) -> Any:
    xs, pack = list(args), plain(pack)
    for i in [*range(len(xs))] * 2:
        xs[0], xs[i] = walker.semantic.broadcast_impl_value(xs[0], xs[i])
    shape = _shape(xs[0])
    flat = [_reshape(walker, x, [math.prod(shape)]) for x in xs]
    ys = _apply(walker, scalar_fn, [_take(walker, [x], slice(j, None, pack), 0)[0] for x in flat for j in range(pack)])
    order, results = np.arange(math.prod(shape)).reshape(pack, -1).T.ravel(), []
    for group in (ys[i : i + pack] for i in range(0, len(ys), pack)):
        whole = walker.builder.create_stack([y.handle for y in group], [-1])
        results.append(_reshape(walker, _tensor(walker.builder.create_take(whole, order, 0), group[0], []), shape))
    return results[0] if len(results) == 1 else tl.tuple(results)


BUILTINS: dict[int, Callable[..., Any]] = {
    id(tl.core.reduce): reduce,
    id(tl.core._reduce_with_indices): reduce_with_indices,
    id(tl.core.associative_scan): associative_scan,
    id(tl.core.map_elementwise): map_elementwise,
}
