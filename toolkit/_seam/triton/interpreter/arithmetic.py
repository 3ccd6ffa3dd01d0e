"""The interpreter's operations on values, with what it lacks or gets wrong: bf16, fp8, signedness, libdevice, asm."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from toolkit._seam.triton.interpreter.values import Array, Fault, Handle, Numerics, Pointer, storage, unsigned

_NATIVE = ("fp16", "fp32", "fp64")


class Results(tuple[Handle, ...]):
    def get_result(self, index: int) -> Handle:
        return self[index]


def _extreme(pick: Callable[..., Array], negative_wins: bool) -> Callable[[Array, Array], Array]:
    """A minimum or maximum in which -0 is less than +0."""
    return lambda a, b: np.where((a == b) & (np.signbit(a) == negative_wins), a, np.where(a == b, b, pick(a, b)))


def _quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b


_FLOAT: dict[str, Callable[..., Array]] = {
    **{"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "frem": np.fmod, "fneg": np.negative},
    **{"fdiv": np.divide, "precise_divf": np.divide, "approx_divf": np.divide, "fabs": np.abs},
    **{"floor": np.floor, "ceil": np.ceil, "sqrt": np.sqrt, "precise_sqrt": np.sqrt},
    **{"minimumf": _extreme(np.minimum, True), "minnumf": _extreme(np.fmin, True)},
    **{"maximumf": _extreme(np.maximum, False), "maxnumf": _extreme(np.fmax, False)},
}
_SIGNED: dict[str, Callable[..., Array]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "sdiv": _quotient, "srem": np.fmod, "iabs": np.abs},
    **{"ashr": np.right_shift, "shl": np.left_shift, "minsi": np.minimum, "maxsi": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_UNSIGNED = {"udiv": np.floor_divide, "urem": np.fmod, "lshr": np.right_shift, "minui": np.minimum, "maxui": np.maximum}
_COMPARE = {"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal}
_COMPARE |= {"GT": np.greater, "GE": np.greater_equal}


class ArithmeticBuilder(InterpreterBuilder):
    """Every operation that touches no memory."""

    def __init__(self, numerics: Numerics) -> None:
        super().__init__()
        self.numerics = numerics

    def real(self, x: Handle) -> Array:
        """A float's values, in a type that NumPy can compute with."""
        return x.data if x.dtype.name in _NATIVE else self.numerics.widen(x.data, x.dtype.name)

    def rounded(self, values: Array, dtype: Any, mode: str = "rn") -> Handle:
        dtype = dtype.scalar
        if dtype.name in _NATIVE and mode == "rn":
            return Handle(values.astype(storage(dtype), copy=False), dtype)
        return Handle(self.numerics.narrow(values, dtype.name, mode), dtype)

    def get_bf16(self, value: float) -> Handle:
        return self.rounded(np.array([value], np.float32), tl.bfloat16)

    def get_null_value(self, dtype: Any) -> Handle:
        return Handle(np.zeros(1, storage(dtype)), dtype)

    def get_all_ones_value(self, dtype: Any) -> Handle:
        return Handle(np.array([-1]).astype(storage(dtype)), dtype)

    def create_fp_to_fp(self, x: Handle, dtype: Any, rounding: Any = None) -> Handle:
        return self.rounded(self.real(x), dtype, "rz" if rounding is not None and rounding.name == "RTZ" else "rn")

    create_fp_ext = create_fp_trunc = create_fp_to_fp

    def create_si_to_fp(self, x: Handle, dtype: Any) -> Handle:
        return self.rounded(x.data, dtype)

    def create_ui_to_fp(self, x: Handle, dtype: Any) -> Handle:
        return self.rounded(unsigned(x.data), dtype)

    def create_fp_to_si(self, x: Handle, dtype: Any, signed: bool = True) -> Handle:
        whole = self.numerics.to_integer(self.real(x), dtype.scalar.primitive_bitwidth, signed)
        return Handle(whole.astype(storage(dtype.scalar)), dtype.scalar)

    def create_fp_to_ui(self, x: Handle, dtype: Any) -> Handle:
        return self.create_fp_to_si(x, dtype, signed=False)

    def create_int_cast(self, x: Handle, dtype: Any, signed: bool) -> Handle:
        return Handle((x.data if signed else unsigned(x.data)).astype(storage(dtype.scalar)), dtype.scalar)

    def create_bitcast(self, x: Handle, dtype: Any) -> Handle:
        dtype = dtype.scalar
        if dtype.is_ptr():
            dtype = Pointer(dtype.element_ty, getattr(x.dtype, "arguments", None))
        return Handle(x.data.view(storage(dtype)), dtype)

    create_int_to_ptr = create_ptr_to_int = create_bitcast

    def create_addptr(self, pointer: Handle, offset: Handle) -> Handle:
        return Handle(pointer.data + offset.data.astype(np.uint64) * pointer.dtype.itemsize, pointer.dtype)

    def create_splat(self, block: Any, x: Handle) -> Handle:
        data = np.empty(block.shape, x.data.dtype)
        data[...] = x.data
        return Handle(data, x.dtype)

    def create_unsplat(self, x: Handle) -> Handle:
        return Handle(x.data.reshape(1), x.dtype)

    def create_select(self, condition: Handle, a: Handle, b: Handle) -> Handle:
        return Handle(np.where(condition.data, a.data, b.data), _either(a, b))

    def create_join(self, a: Handle, b: Handle) -> Handle:
        return Handle(np.stack([a.data, b.data], -1), _either(a, b))

    def create_umulhi(self, a: Handle, b: Handle) -> Handle:
        return Handle(self.numerics.high_product(unsigned(a.data), unsigned(b.data)).view(a.data.dtype), a.dtype)

    def create_fma(self, a: Handle, b: Handle, c: Handle) -> Handle:
        x, y, z = np.broadcast_arrays(a.data, b.data, c.data)
        return Handle(self.numerics.fma(x, y, z, c.dtype.name), c.dtype)

    def create_clampf(self, x: Handle, low: Handle, high: Handle, nans: Any) -> Handle:
        if nans.name == "NONE":
            return self.create_minnumf(self.create_maxnumf(x, low), high)
        return self.create_minimumf(self.create_maximumf(x, low), high)

    def create_dot(self, a: Handle, b: Handle, total: Handle, precision: Any, *_: Any) -> Handle:
        if a.dtype.is_int():
            return Handle(a.data.astype(total.data.dtype) @ b.data.astype(total.data.dtype) + total.data, total.dtype)
        wide = np.float64 if a.dtype.is_fp64() else np.float32
        x, y = self.real(a).astype(wide), self.real(b).astype(wide)
        if a.dtype.is_fp32() and precision.name == "TF32":  # tensor cores ignore the low 13 bits
            x, y = ((side.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for side in (x, y))
        return self.rounded(np.matmul(x, y) + self.real(total), total.dtype)

    def create_histogram(self, x: Handle, bins: int, mask: Handle | None) -> Handle:
        counted = (x.data >= 0) & (x.data < bins) & (True if mask is None else mask.data)
        return Handle(np.bincount(x.data[counted], minlength=bins).astype(np.int32), tl.int32)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, arguments: Sequence[Handle], dtype: Any, pure: bool
    ) -> Handle:
        arrays = np.broadcast_arrays(*(x.data for x in arguments))
        return Handle(self.numerics.library(symbol, arrays, storage(dtype.scalar)), dtype.scalar)

    def create_inline_asm(
        self, text: str, constraints: str, inputs: Sequence[Handle], dtypes: Sequence[Any], pure: bool, pack: int
    ) -> Results:
        kinds = [dtype.scalar for dtype in dtypes]
        if text.startswith("griddepcontrol."):  # it orders two launches, and here launches never overlap
            return Results(map(self.get_null_value, kinds))
        operands = [(x.data, "int64" if x.dtype.is_ptr() else x.dtype.name) for x in inputs]
        outputs = self.numerics.asm(text, constraints, operands, [kind.name for kind in kinds], pack)
        return Results(Handle(data.view(storage(kind)), kind) for data, kind in zip(outputs, kinds, strict=True))

    def create_assert(self, condition: Handle, message: str) -> None:
        if not condition.data.all():
            raise Fault(f"an assertion failed: {message}")

    def create_assume(self, condition: Handle) -> None:
        if not condition.data.all():
            raise Fault("this tl.assume is false, so a GPU may compute anything")

    def create_multiple_of(self, x: Handle, factors: Sequence[int]) -> None:
        """Hold `tl.multiple_of` to its word: a scalar, or the start of each run of consecutive values."""
        values, step = x.data.astype(np.int64), x.dtype.itemsize if x.dtype.is_ptr() else 1
        for axis, factor in enumerate(factors):
            runs = np.moveaxis(values, axis, -1)
            follows = np.diff(runs) == step
            # A run of one value says nothing of this axis, unless it is all there is.
            starts = runs[..., :1][follows[..., :1]] if values.size > 1 and runs.shape[-1] > 1 else runs
            if (runs.shape[-1] > 1 or values.size == 1) and (starts % factor).any():
                raise Fault(f"this tl.multiple_of is false: a value is no multiple of {factor}. A GPU would trust it")

    def create_take(self, x: Handle, index: Array | slice, axis: int) -> Handle:
        return Handle(x.data[(slice(None),) * axis + (index,)], x.dtype)

    def create_stack(self, parts: Sequence[Handle], shape: Sequence[int]) -> Handle:
        return Handle(np.concatenate([part.data for part in parts]).reshape(shape), parts[0].dtype)

    def create_grid_dependency_wait(self) -> None:
        """Launches never overlap here, so there is nothing to wait for."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait


def _either(a: Handle, b: Handle) -> Any:
    if not isinstance(a.dtype, Pointer):
        return a.dtype
    first, second = a.dtype.arguments, getattr(b.dtype, "arguments", None)
    return Pointer(a.dtype.element_ty, None if first is None or second is None else first | second)


def _float(function: Callable[..., Array]) -> Callable[..., Handle]:
    def method(self: ArithmeticBuilder, *xs: Handle) -> Handle:
        if xs[0].dtype.name in _NATIVE:
            return Handle(function(*[x.data for x in xs]), xs[0].dtype)
        return self.rounded(function(*map(self.real, xs)), xs[0].dtype)

    return method


def _integer(function: Callable[..., Array], signed: bool) -> Callable[..., Handle]:
    def method(self: ArithmeticBuilder, *xs: Handle) -> Handle:
        held = xs[0].data.dtype
        if held == np.bool_:  # one bit that wraps, where NumPy's bool would saturate
            return Handle((function(*[x.data.view(np.uint8) for x in xs]) & 1).view(held), xs[0].dtype)
        return Handle(function(*[x.data if signed else unsigned(x.data) for x in xs]).view(held), xs[0].dtype)

    return method


def _comparison(name: str) -> Callable[..., Handle]:
    """For example icmpULT, or fcmpUNE, whose U means that NaN compares true."""
    test = _COMPARE[name[-2:]]

    def integers(self: ArithmeticBuilder, a: Handle, b: Handle) -> Handle:
        return Handle(test(unsigned(a.data), unsigned(b.data)) if name[4] == "U" else test(a.data, b.data), tl.int1)

    def floats(self: ArithmeticBuilder, a: Handle, b: Handle) -> Handle:
        x, y = self.real(a), self.real(b)
        if name[4:] == "UNE" or (name[4] == "O" and name[5:] != "NE"):
            return Handle(test(x, y), tl.int1)
        return Handle(np.where(np.isnan(x) | np.isnan(y), name[4] == "U", test(x, y)), tl.int1)

    return integers if name[0] == "i" else floats


def _from_library(name: str) -> Callable[..., Handle]:
    def method(self: ArithmeticBuilder, x: Handle) -> Handle:
        values = self.real(x)
        return self.rounded(self.numerics.library(f"__nv_{name}", [values], values.dtype), x.dtype)

    return method


def _constant(bits: int) -> Callable[..., Handle]:
    dtype = getattr(tl, f"int{bits}")
    return lambda self, value: Handle(np.array([int(value) % 2**bits], f"u{bits // 8}").view(storage(dtype)), dtype)


_METHODS = {
    **{f"create_{name}": _float(function) for name, function in _FLOAT.items()},
    **{f"create_{name}": _integer(function, True) for name, function in _SIGNED.items()},
    **{f"create_{name}": _integer(function, False) for name, function in _UNSIGNED.items()},
    **{name: _comparison(name[7:]) for name in dir(InterpreterBuilder) if name[8:11] == "cmp"},
    **{f"create_{name}": _from_library(name) for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "rsqrt")},
    **{f"get_{sign}int{bits}": _constant(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
for _name, _method in _METHODS.items():
    setattr(ArithmeticBuilder, _name, _method)
