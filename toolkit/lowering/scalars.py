"""One element of an array, as Inductor's scalar operations. This is where loads are made safe."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from toolkit._seam.inductor.lowering import loops, sizes
from toolkit._seam.inductor.lowering.loops import ops
from toolkit._seam.triton import assembler
from toolkit.lowering import dtypes, ir
from toolkit.lowering.ir import PRIMITIVES, Array, Expr
from toolkit.lowering.randomness import PHILOX_PTX, philox
from toolkit.lowering.ranges import Formulas
from toolkit.memory import BITS


@dataclass(frozen=True)
class CallSite:
    """Where one call of an op is lowered. `inlined` means in the body of flex attention, which has no masks."""

    name: str
    device: torch.device
    triton: bool
    inlined: bool
    instance: int = field(default_factory=itertools.count(1).__next__)

    @functools.cached_property
    def is_nvidia(self) -> bool:
        return self.device.type == "cuda" and isinstance(assembler.architecture(self.device), int)


class Scalars:
    """The values of an array's expressions at one index, each made once."""

    def __init__(self, site: CallSite, formulas: Formulas, loaders: dict[Expr, Any], index: Sequence[Any]) -> None:
        self.site, self.formulas, self.loaders = site, formulas, loaders
        self.index = dict(zip(formulas.symbols, map(sympy.sympify, index), strict=True))
        self.values: dict[Expr, Any] = {}

    def value(self, root: Expr) -> Any:
        """The value of `root`, in its wide dtype."""
        for expr in ir.walk([root], lambda expr: () if expr in self.values else self._operands(expr)):
            if expr not in self.values:
                self.values[expr] = self._emit(expr)
        return self.values[root]

    def _operands(self, expr: Expr) -> Sequence[Expr]:
        if self.formulas.is_small(expr) or self._compares_formulas(expr):
            return ()
        if expr.op == "load":
            mask, *indices = expr.args
            formulas = self.formulas.address(indices, expr.data.array.shape, mask, expr.data.safe)
            computed = [index for index, formula in zip(indices, formulas, strict=True) if formula is None]
            return computed if ir.is_true(mask) else [mask, *computed]
        if expr.op == "masked" and self._is_masked_load(expr):
            return self._operands(expr.args[1])
        return expr.args[:1] if expr.op == "custom" else expr.args[1:] if expr.op == "divisor" else expr.args

    def _compares_formulas(self, expr: Expr) -> bool:
        is_comparison = expr.op in PRIMITIVES and PRIMITIVES[expr.op].kind == "compare"
        return is_comparison and all(map(self.formulas.is_small, expr.args))

    def _is_masked_load(self, expr: Expr) -> bool:
        condition, body, other = expr.args
        is_number = other.op == "const" and isinstance(other.data, (int, float))
        return body.op == "load" and body.args[0] is condition and is_number

    def _emit(self, expr: Expr) -> Any:
        dtype = dtypes.wide(expr.dtype)
        if expr.op == "const" and isinstance(expr.data, (int, float)):
            return ops.constant(expr.data, dtype)
        if expr.op == "const":
            return self._size(sympy.sympify(expr.data), dtype)
        if self.formulas.is_small(expr):
            return self._size(self._formula(expr), dtype)
        if self._compares_formulas(expr):
            return getattr(ops, expr.op)(*(ops.index_expr(self._formula(arg), torch.int64) for arg in expr.args))
        if expr.op == "load":
            return self._load(expr, 0)
        if expr.op == "masked" and self._is_masked_load(expr):
            return self._load(expr.args[1], expr.args[2].data)
        args = [self.values[arg] for arg in self._operands(expr)]
        match expr.op:
            case "cast":
                value = self._convert(args[0], dtypes.wide(expr.args[0].dtype), dtype)
                return self._round(value, expr.dtype) if expr.data else value
            case "bitcast":
                source, target = dtypes.stored(expr.args[0].dtype), dtypes.stored(expr.dtype)
                narrow = args[0] if self.site.triton else self._convert(args[0], dtypes.wide(source), source)
                return (
                    self._widen(ops.to_dtype_bitcast(narrow, target, source), target) if source != target else args[0]
                )
            case "divisor":
                return ops.where(ops.eq(args[0], ops.constant(0, dtype)), ops.constant(1, dtype), args[0])
            case "trunc_divide" | "trunc_remainder":
                # Inductor gives a quotient the value range of a float, which an index then trips over.
                quotient = ops.to_dtype(ops.truncdiv(*args), dtype, src_dtype=dtype)
                return quotient if expr.op == "trunc_divide" else ops.sub(args[0], ops.mul(quotient, args[1]))
            case "asm":
                return self._asm(expr, args)
            case "philox":
                return self._philox(*args)
            case "item":
                return args[0][expr.data]
            case "check":
                ok = args[1] if ir.is_true(expr.args[0]) else ops.logical_or(args[1], ops.logical_not(args[0]))
                self._assert(ok, expr.data[0])
                return args[1]
            case "custom":
                return args[0]
            case "where" | "masked":
                if dtype != torch.bool or self.site.triton:
                    return ops.where(*args)
                # C++ cannot blend vector masks.
                return ops.logical_or(ops.logical_and(*args[:2]), ops.logical_and(ops.logical_not(args[0]), args[2]))
            case "true_divide":
                return ops.truediv(*args)
        on_bool = PRIMITIVES[expr.op].on_bool if expr.args[0].dtype == torch.bool else None
        return getattr(ops, on_bool or expr.op)(*args)

    def _formula(self, expr: Expr) -> sympy.Expr:
        return sympy.sympify(self.formulas.of(expr)).xreplace(self.index)

    def _size(self, formula: sympy.Expr, dtype: torch.dtype) -> Any:
        """A formula of indices and sizes as a value."""
        if formula.is_number:
            return ops.constant(dtypes.convert(float(formula) if formula.is_Float else formula, dtype), dtype)
        if formula.is_integer:
            # Left to itself Inductor folds the arithmetic that follows into the formula, where it overflows 32 bits,
            # does not wrap in a cast, and divides negative numbers differently.
            value = ops.index_expr(formula, torch.int64)
            opaque = (
                ops.toolkit_int64(value) if self.site.triton else ops.bitwise_or(value, ops.constant(0, torch.int64))
            )
            return self._convert(opaque, torch.int64, dtype)
        if (operation := sizes.FLOAT_OPERATIONS.get(formula.func)) is None:
            return ops.constant(sizes.guarded_float(formula), dtype)
        parts = [self._size(part, dtype) for part in formula.args]
        if len(parts) > 1:
            return functools.reduce(getattr(ops, operation), parts)
        return parts[0] if operation == "identity" else getattr(ops, operation)(parts[0])

    def _convert(self, value: Any, source: torch.dtype, dtype: torch.dtype) -> Any:
        return value if source == dtype else ops.to_dtype(value, dtype, src_dtype=source)

    def _widen(self, value: Any, dtype: torch.dtype) -> Any:
        if dtype in dtypes.HALVES and self.site.triton and loops.loads_halves_as_float32():
            return value
        return self._convert(value, dtype, dtypes.wide(dtype))

    def _round(self, value: Any, dtype: torch.dtype) -> Any:
        narrow = ops.to_dtype(value, dtype, src_dtype=torch.float32, use_compute_types=False)
        if not self.site.triton:  # the C++ backend would cancel the two conversions
            bits = BITS[dtype.itemsize]
            narrow = ops.to_dtype_bitcast(ops.to_dtype_bitcast(narrow, bits, dtype), dtype, bits)
        return ops.to_dtype(narrow, torch.float32, src_dtype=dtype)

    def _philox(self, seed: Any, counter: Any) -> Sequence[Any]:
        if not self.site.triton:
            return philox(seed, counter, lambda n: ops.constant(n, torch.int64), ops.bitwise_right_shift)
        if not self.site.is_nvidia:
            return [ops.toolkit_philox(seed, counter, word=k) for k in range(4)]
        words = [ops.toolkit_asm(seed, counter, call=tuple(PHILOX_PTX), output=k, instance=0) for k in range(4)]
        return [self._convert(word, torch.uint32, torch.int64) for word in words]

    def _asm(self, expr: Expr, args: list[Any]) -> Sequence[Any]:
        bound = expr.data
        if not self.site.triton:
            slots, results = bound.expansion
            return applied(self.site, results, dict(zip(slots, args, strict=True)))
        call, instance = tuple(bound.call), 0 if bound.call.is_pure else self.site.instance
        outputs = enumerate(bound.call.outputs)
        return [
            self._convert(ops.toolkit_asm(*args, call=call, output=k, instance=instance), t, dtypes.wide(t))
            for k, t in outputs
        ]

    def _address(
        self, array: Array, indices: Sequence[Expr], mask: Expr, safe: Sequence[bool] | None
    ) -> tuple[list[Any], Any]:
        """Each index as a formula or as a value, and where the access may happen (None: everywhere)."""
        address, checks = [], []
        formulas = self.formulas.address(indices, array.shape, mask, safe)
        for index, formula, size in zip(indices, formulas, array.shape, strict=True):
            if formula is not None:
                address.append(formula.xreplace(self.index))
                continue
            if self.formulas.is_covered(index, sympy.sympify(size), mask):
                address.append(self.value(index))
                continue
            value, length = self.value(index), self._size(sympy.sympify(size), torch.int64)
            zero = ops.constant(0, torch.int64)
            value = ops.where(ops.lt(value, zero), ops.add(value, length), value)
            checks.append(ops.logical_and(ops.ge(value, zero), ops.lt(value, length)))
            address.append(value)
        wanted = None if ir.is_true(mask) else self.value(mask)
        if not checks:
            return address, wanted
        inside = functools.reduce(ops.logical_and, checks)
        ok = inside if wanted is None else ops.logical_or(inside, ops.logical_not(wanted))
        self._assert(ok, f"index out of range for {array.label}")
        return address, inside if wanted is None else ops.logical_and(wanted, inside)

    def _assert(self, ok: Any, message: str) -> None:
        """C++ gets no assertion, since an exception inside an OpenMP region aborts the process."""
        if self.site.triton and not self.site.inlined and loops.asserts_indices():
            plain = re.sub(r"[^\w ,.:()<>=+-]", " ", f"{self.site.name}: {message}", flags=re.ASCII)
            ops.toolkit_check(ok, message=plain)

    def _indirect(self, address: Sequence[Any], shape: ir.Shape, allowed: Any, is_store: bool = False) -> list[Any]:
        """`address` in symbols. Unless a mask is sure to hold the access back, it points at a real element."""
        symbols = []
        for at, size in zip(address, map(sympy.sympify, shape), strict=True):
            if isinstance(at, sympy.Expr):
                symbols.append(
                    sizes.Max(sizes.Min(at, size - 1), 0) if self.site.inlined and allowed is not None else at
                )
                continue
            if self.site.inlined or not self.site.triton:
                at = ops.where(allowed, at, ops.constant(0, torch.int64))
            elif is_store:
                at = ops.toolkit_only_where(at, allowed)
            symbols.append(ops.indirect_indexing(at, size, check=False, wrap_neg=False))
        return symbols

    def _load(self, expr: Expr, fill: float) -> Any:
        (array, _, safe, _), (mask, *indices), dtype = expr.data, expr.args, dtypes.wide(expr.dtype)
        address, allowed = self._address(array, indices, mask, safe)
        if any(isinstance(size, int) and size == 0 for size in array.shape):
            return ops.constant(fill, dtype)
        symbols = self._indirect(address, array.shape, allowed)
        stored = dtypes.stored(expr.dtype) if array.kind == "input" else dtype

        def read() -> Any:
            return self._widen(self.loaders[expr](symbols), stored)

        if allowed is None:
            return read()
        if self.site.inlined:
            return ops.where(allowed, read(), ops.constant(fill, dtype))
        return ops.masked(allowed, read, fill)

    def destination(self, scatter: Array) -> list[Any]:
        """Where a scatter adds."""
        address, allowed = self._scatter_address(scatter)
        return self._indirect(address, scatter.shape, allowed, is_store=True)

    def addend(self, scatter: Array, dtype: torch.dtype) -> Any:
        """What a scatter adds. It is zero where the store should not happen, as not every store can be masked."""
        value, allowed = scatter.exprs[1], self._scatter_address(scatter)[1]
        addend = self._convert(self.value(value), dtypes.wide(value.dtype), dtype)
        if not self.site.triton:
            # Vectorised C++ fails where all lanes add to one element. An int16 operation keeps the loop scalar.
            zero = ops.bitwise_or(ops.constant(0, torch.int16), ops.constant(0, torch.int16))
            addend = ops.add(addend, self._convert(zero, torch.int16, dtype))
        return addend if allowed is None else ops.where(allowed, addend, ops.constant(0, dtype))

    def _scatter_address(self, scatter: Array) -> tuple[list[Any], Any]:
        mask, _, *indices = scatter.exprs
        return self._address(scatter, indices, mask, None)


def applied(site: CallSite, results: Sequence[Expr], slots: dict[Expr, Any]) -> tuple[Any, ...]:
    """The values of expressions that have no loads and no indices, given those of their slots."""
    scalars = Scalars(site, Formulas(Array("map", (), ())), {}, ())
    scalars.values.update(slots)
    return tuple(map(scalars.value, results))
