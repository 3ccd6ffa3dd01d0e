"""The operations of Triton's IR that touch no memory, in NumPy. `OPERATIONS` has them by their names there.

Triton's own interpreter does those that only rearrange a block. It lacks these, or gets bf16, fp8 or signs wrong.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl

from toolkit._seam.triton.interpreter import Fault
from toolkit.emulator import floats, libdevice
from toolkit.emulator.floats import Array
from toolkit.emulator.ptx.conversions import truncate
from toolkit.emulator.ptx.integers import high_product
from toolkit.emulator.values import Block, PointerType, address_of, encoded, format_of, real, rounded, storage, unsigned

OPERATIONS: dict[str, Callable[..., Any]] = {"block": Block}


def _operation(function: Callable[..., Any]) -> Callable[..., Any]:
    OPERATIONS[function.__name__] = function
    return function


@_operation
def constant(value: int | float, dtype: Any) -> Block:
    """A scalar. An integer wraps around."""
    if dtype.is_floating():
        return rounded(np.array([value], np.float32), dtype)
    return Block(np.array([int(value) % 2**64], np.uint64).astype(storage(dtype)), dtype)


@_operation
def pointer_to(tensor: torch.Tensor, element: Any, argument: str) -> Block:
    return Block(np.array([address_of(tensor)], np.uint64), PointerType(element, frozenset([argument])))


@_operation
def fp_to_fp(x: Block, dtype: Any, mode: str = "rn") -> Block:
    return rounded(real(x), dtype, mode)


@_operation
def si_to_fp(x: Block, dtype: Any) -> Block:
    return rounded(x.data, dtype)


@_operation
def ui_to_fp(x: Block, dtype: Any) -> Block:
    return rounded(unsigned(x.data), dtype)


def _to_integer(sign: str, x: Block, dtype: Any) -> Block:
    """Saturates, as `cvt.rzi` does. The narrowest integer that it converts to has 16 bits."""
    values, kind = real(x), f"{sign}{max(dtype.scalar.primitive_bitwidth, 16)}"
    whole = truncate(np.trunc(values.astype(np.float64)), kind, values.itemsize == 8)
    return Block(whole.astype(storage(dtype.scalar)), dtype.scalar)


@_operation
def int_cast(x: Block, dtype: Any, signed: bool) -> Block:
    return Block((x.data if signed else unsigned(x.data)).astype(storage(dtype.scalar)), dtype.scalar)


@_operation
def bitcast(x: Block, dtype: Any) -> Block:
    dtype = dtype.scalar
    if dtype.is_ptr():
        dtype = PointerType(dtype.element_ty, getattr(x.dtype, "arguments", None))
    return Block(x.data.view(storage(dtype)), dtype)


@_operation
def addptr(pointer: Block, offset: Block) -> Block:
    return Block(pointer.data + offset.data.astype(np.uint64) * pointer.dtype.itemsize, pointer.dtype)


@_operation
def splat(block_type: Any, x: Block) -> Block:
    return Block(np.full(block_type.shape, x.data), x.dtype)


@_operation
def unsplat(x: Block) -> Block:
    return Block(x.data.reshape(1), x.dtype)


@_operation
def take(x: Block, index: Array | slice, axis: int) -> Block:
    return Block(x.data[(slice(None),) * axis + (index,)], x.dtype)


@_operation
def stack(parts: Sequence[Block], shape: Sequence[int]) -> Block:
    return Block(np.concatenate([part.data for part in parts]).reshape(shape), parts[0].dtype)


@_operation
def select(condition: Block, a: Block, b: Block) -> Block:
    return Block(np.where(condition.data, a.data, b.data), _type_of_either(a, b))


@_operation
def join(a: Block, b: Block) -> Block:
    return Block(np.stack([a.data, b.data], -1), _type_of_either(a, b))


@_operation
def swap_if_equal(old: Block, expected: Block, new: Block) -> Block:
    """What a compare-and-swap leaves in memory. It compares bits."""
    return Block(np.where(unsigned(old.data) == unsigned(expected.data), new.data, old.data), old.dtype)


def _type_of_either(a: Block, b: Block) -> Any:
    if not isinstance(a.dtype, PointerType):
        return a.dtype
    first, second = a.dtype.arguments, getattr(b.dtype, "arguments", None)
    return PointerType(a.dtype.element_ty, None if first is None or second is None else first | second)


@_operation
def fma(a: Block, b: Block, c: Block) -> Block:
    x, y, z = np.broadcast_arrays(*(real(operand).astype(np.float64) for operand in (a, b, c)))
    return encoded(floats.fused_multiply_add(x, y, z, format_of(c.dtype)), c.dtype)


@_operation
def dot(a: Block, b: Block, total: Block, tf32: bool) -> Block:
    if a.dtype.is_int():
        return Block(a.data.astype(total.data.dtype) @ b.data.astype(total.data.dtype) + total.data, total.dtype)
    wide = np.float64 if a.dtype.is_fp64() else np.float32
    x, y = real(a).astype(wide), real(b).astype(wide)
    if a.dtype.is_fp32() and tf32:  # tensor cores ignore the low 13 bits
        x, y = ((side.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for side in (x, y))
    return rounded(np.matmul(x, y) + real(total), total.dtype)


@_operation
def histogram(x: Block, bins: int, mask: Block | None) -> Block:
    counted = (x.data >= 0) & (x.data < bins) & (True if mask is None else mask.data)
    return Block(np.bincount(x.data[counted], minlength=bins).astype(np.int32), tl.int32)


@_operation
def extern_elementwise(symbol: str, arguments: Sequence[Block], dtype: Any) -> Block:
    arrays = np.broadcast_arrays(*(x.data for x in arguments))
    return Block(libdevice.call(symbol, arrays, storage(dtype)), dtype)


@_operation
def is_true(condition: Block) -> bool:
    return bool(condition.data.item())


@_operation
def trip_count(start: Block, stop: Block, step: Block) -> int:
    if not step.data.item():
        raise Fault("this loop has a step of 0")
    return len(range(start.data.item(), stop.data.item(), step.data.item()))


@_operation
def require(condition: Block, problem: str) -> None:
    if not condition.data.all():
        raise Fault(problem)


@_operation
def multiple_of(x: Block, factors: Sequence[int]) -> None:
    """Check the promise of `tl.multiple_of`, about a scalar or the start of each run of consecutive values."""
    values, step = x.data.astype(np.int64), x.dtype.itemsize if x.dtype.is_ptr() else 1
    for axis, factor in enumerate(factors):
        runs = np.moveaxis(values, axis, -1)
        follows = np.diff(runs) == step
        # A run of one value says nothing of this axis, unless it is all there is.
        starts = runs[..., :1][follows[..., :1]] if values.size > 1 and runs.shape[-1] > 1 else runs
        if (runs.shape[-1] > 1 or values.size == 1) and (starts % factor).any():
            raise Fault(f"this tl.multiple_of is false: a value is no multiple of {factor}. A GPU would trust it")


def _on_floats(function: Callable[..., Array], *xs: Block) -> Block:
    return rounded(function(*map(real, xs)), xs[0].dtype)


def _on_integers(function: Callable[..., Array], signed: bool, *xs: Block) -> Block:
    held = xs[0].data.dtype
    if held == np.bool_:  # one bit that wraps, where NumPy's bool would saturate
        return Block((function(*[x.data.view(np.uint8) for x in xs]) & 1).view(held), xs[0].dtype)
    return Block(function(*[x.data if signed else unsigned(x.data) for x in xs]).view(held), xs[0].dtype)


def _compare_integers(test: str, signed: bool, a: Block, b: Block) -> Block:
    x, y = (a.data, b.data) if signed else (unsigned(a.data), unsigned(b.data))
    return Block(_COMPARE[test](x, y), tl.int1)


def _compare_floats(test: str, for_nan: bool, a: Block, b: Block) -> Block:
    x, y = real(a), real(b)
    if for_nan == (test == "NE"):  # NumPy agrees
        return Block(_COMPARE[test](x, y), tl.int1)
    return Block(np.where(np.isnan(x) | np.isnan(y), for_nan, _COMPARE[test](x, y)), tl.int1)


def _extreme(pick: Callable[..., Array], negative_wins: bool) -> Callable[[Array, Array], Array]:
    """A minimum or maximum in which -0 is less than +0."""
    return lambda a, b: np.where((a == b) & (np.signbit(a) == negative_wins), a, np.where(a == b, b, pick(a, b)))


def _from_libdevice(name: str, x: Array) -> Array:
    return libdevice.call(f"__nv_{name}", [x], x.dtype)


def _quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


def _high_half(a: Array, b: Array) -> Array:
    if a.itemsize == 8:
        return high_product(a, b, signed=False)
    return (a.astype(np.uint64) * b >> 8 * a.itemsize).astype(a.dtype)


_FLOAT: dict[str, Callable[..., Array]] = {
    **{"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "frem": np.fmod, "fneg": np.negative},
    **{"fdiv": np.divide, "precise_divf": np.divide, "approx_divf": np.divide, "fabs": np.abs},
    **{"floor": np.floor, "ceil": np.ceil, "sqrt": np.sqrt, "precise_sqrt": np.sqrt},
    **{"minimumf": _extreme(np.minimum, True), "minnumf": _extreme(np.fmin, True)},
    **{"maximumf": _extreme(np.maximum, False), "maxnumf": _extreme(np.fmax, False)},
    **{name: partial(_from_libdevice, name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "rsqrt")},
}
_SIGNED: dict[str, Callable[..., Array]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "sdiv": _quotient, "srem": np.fmod, "iabs": np.abs},
    **{"ashr": np.right_shift, "shl": np.left_shift, "minsi": np.minimum, "maxsi": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_UNSIGNED: dict[str, Callable[..., Array]] = {
    **{"udiv": np.floor_divide, "urem": np.fmod, "umulhi": _high_half},
    **{"lshr": np.right_shift, "minui": np.minimum, "maxui": np.maximum},
}
_ORDER = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
_COMPARE = {"EQ": np.equal, "NE": np.not_equal, **_ORDER}

OPERATIONS |= {
    **{"fp_ext": fp_to_fp, "fp_trunc": fp_to_fp, "int_to_ptr": bitcast, "ptr_to_int": bitcast},
    **{"fp_to_si": partial(_to_integer, "s"), "fp_to_ui": partial(_to_integer, "u")},
    **{name: partial(_on_floats, function) for name, function in _FLOAT.items()},
    **{name: partial(_on_integers, function, True) for name, function in _SIGNED.items()},
    **{name: partial(_on_integers, function, False) for name, function in _UNSIGNED.items()},
    **{f"icmp{test}": partial(_compare_integers, test, True) for test in ("EQ", "NE")},
    **{f"icmp{sign}{test}": partial(_compare_integers, test, sign == "S") for sign in "SU" for test in _ORDER},
    # A comparison with NaN is false if it is ordered (O), and true if it is unordered (U).
    **{f"fcmp{order}{test}": partial(_compare_floats, test, order == "U") for order in "OU" for test in _COMPARE},
}
