"""What a definition computes with: operators that build the IR, and refusals of what would be silently wrong."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from toolkit._seam.inductor.lowering import dispatch
from toolkit.lowering import dtypes, tracing
from toolkit.lowering.dtypes import Strength
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import PRIMITIVES, Expr

# The element-wise functions by name, filled by `functions`. Operators, methods and torch's functions look them up.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
_ELSEWHERE = {
    **dict.fromkeys(("sum", "prod", "mean", "max", "min", "amax", "amin", "argmax", "argmin"), "Use ops.reduce"),
    **dict.fromkeys(("cumsum", "cumprod"), "Use ops.scan"),
    **dict.fromkeys(("sort", "argsort", "topk"), "Use ops.sort or ops.topk"),
    **dict.fromkeys(("t", "transpose", "permute", "flatten", "unsqueeze"), "Use .T, .reshape or tk.compute"),
}


def _operator(name: str) -> Any:
    return lambda *operands: FUNCTIONS[name](*operands)


def _operators(name: str) -> tuple[Any, Any, Any]:
    """The methods for `a + b`, for `b + a` and for `a += b`."""

    def augmented(self: "Traced", other: Any) -> Any:
        self.refuse_update()
        return FUNCTIONS[name](self, other)

    return _operator(name), lambda self, other: FUNCTIONS[name](other, self), augmented


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _in_place_error(what: str) -> DefinitionError:
    return DefinitionError(
        f"{what} writes in place, and a definition cannot. Return the new value, and if an argument must change, "
        "name it in mutates=, as in `@tk.pointwise(mutates='p')`."
    )


class Traced:
    """The operators and methods that a `Value` and a `Tensor` share."""

    dtype: torch.dtype
    parameter: str | None = None  # the parameter of a definition that this is the argument for
    note = ""  # how a tensor came about, for the error if one element was meant
    __array_ufunc__ = None  # so that numpy's scalars defer to the reflected operators

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("true_divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __floor__, __ceil__, __trunc__ = _operator("floor"), _operator("ceil"), _operator("trunc")
    __round__ = _operator("round")

    def alias(self, parameter: str | None = None) -> Any:
        """The same value as another object, which is the argument for `parameter` or else a local value."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), parameter=parameter)
        return twin

    def refuse_update(self) -> None:
        """Raise if this is an argument, since the caller's tensor would not change."""
        if self.parameter is not None:
            raise _in_place_error(f"This update of the argument {self.parameter}")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise _in_place_error("An assignment to an element")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad", "real"):
            raise _in_place_error(f"An assignment to .{name}")
        super().__setattr__(name, value)

    def __pos__(self) -> Any:
        return self.alias()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            "Python cannot branch on a traced value, which stands for all elements at once. Write ops.where(c, a, b) "
            "for `if`, ops.maximum or ops.minimum for max and min, and &, | and ~ for `and`, `or` and `not`."
        )

    def __hash__(self) -> NoReturn:
        raise DefinitionError("A traced value cannot be looked up in a set or dict. Compare it, and use ops.where.")

    def __float__(self) -> NoReturn:
        raise DefinitionError(
            "A traced value is not a Python number. Write ops.exp for math.exp and so on, and ops.cast for float()."
        )

    def __index__(self) -> NoReturn:
        raise DefinitionError(
            "A traced value is not a Python int. Write ops.cast for int(), ops.reduce for a loop, "
            "and pass a table as a tensor argument to index it."
        )

    def __getattr__(self, name: str) -> Any:
        if name in dtypes.CAST_METHODS:
            return partial(FUNCTIONS["cast"], self, dtypes.CAST_METHODS[name])
        if name == "where":
            return lambda condition, other: FUNCTIONS["where"](condition, self, other)
        if name in FUNCTIONS:
            return partial(FUNCTIONS[name], self)
        if _is_in_place(name) and hasattr(torch.Tensor, name):
            raise _in_place_error(name)
        raise AttributeError(f"a traced value has no {name!r}. {_ELSEWHERE.get(name, 'dir(ops) lists what there is')}.")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", str(func))
        for arg in args:
            if isinstance(arg, torch.Tensor):
                as_value(arg)
        if _is_in_place(name) or (kwargs or {}).get("out") is not None:
            raise _in_place_error(name if _is_in_place(name) else "out=")
        if name not in FUNCTIONS:
            raise DefinitionError(f"torch's {name} is not part of the language. Write it with toolkit.ops.")
        return FUNCTIONS[name](*args, **(kwargs or {}))


class Value(Traced):
    """One element, standing for all of them. `.dtype` is known while the definition runs."""

    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    def __repr__(self) -> str:
        return f"<traced {dtypes.name(self.dtype)} value>"

    def __getitem__(self, index: Any) -> "Value":
        if isinstance(index, tuple) and not index:
            return self.alias()
        raise DefinitionError("This is one element, so it cannot be indexed. Under @tk.define, arguments are tensors.")

    def __iter__(self) -> NoReturn:
        raise DefinitionError("This is one element, so it cannot be unpacked or looped over.")


def node(op: str, args: Sequence[Value], dtype: torch.dtype, data: Any = None, strength: Any = None) -> Value:
    """A new expression, under the masks that are active. By default it is as strong as its strongest operand."""
    exprs = tuple(arg.expr for arg in args)
    strength = max(expr.strength for expr in exprs) if strength is None else strength
    return Value(Expr(op, exprs, dtype, data, strength, tracing.scope()))


def constant(number: Any, dtype: torch.dtype, strength: Strength = Strength.NUMBER) -> Value:
    """A Python or symbolic number as a value of `dtype`."""
    if dtype in dtypes.CODES:
        raise DefinitionError(f"No number stands for a {dtypes.name(dtype)}. Work on its bits, with ops.bitcast.")
    is_plain = isinstance(number, (bool, int, float))
    return Value(Expr("const", (), dtype, dtypes.convert(number, dtype) if is_plain else number, strength))


def number_of(value: Value) -> Any:
    """The Python number that `value` is, or None."""
    return value.expr.data if value.expr.op == "const" and isinstance(value.expr.data, (int, float)) else None


def as_value(x: Any) -> Value:
    """`x` as one element."""
    if isinstance(x, Value):
        return x if x.parameter is None else x.alias()
    if isinstance(x, Traced):
        if x.shape:
            raise DefinitionError(f"One element is needed here, not a tensor of {x.ndim} dimensions. Index it.{x.note}")
        return x[()]  # type: ignore[index]
    if isinstance(x, np.generic):
        x = x.item()
    if isinstance(x, (bool, torch.SymBool)):
        return constant(bool(x), torch.bool)
    if isinstance(x, int) and not -(2**63) <= x < 2**64:
        raise DefinitionError(f"The integer {x!s:.40} does not fit in 64 bits. Write it as a float.")
    if isinstance(x, (int, torch.SymInt)):
        return constant(x, torch.int64)
    if isinstance(x, (float, torch.SymFloat)):
        return constant(x, torch.float64)
    if isinstance(x, torch.Tensor):
        raise DefinitionError("A definition cannot use a real tensor from outside. Pass it to the op as an argument.")
    if x is None:
        raise DefinitionError("A function gave None where a value is needed. Is a `return` missing?")
    raise DefinitionError(f"A value or a number is needed here, not a {type(x).__name__}.")


def as_condition(x: Any, function: str) -> Value:
    """`x` as the condition that a function of `toolkit.ops` takes."""
    if (value := as_value(x)).dtype != torch.bool:
        raise DefinitionError(f"The condition of ops.{function} is {dtypes.name(value.dtype)}. Compare it: `c != 0`.")
    return value


def as_tuple(result: Any) -> tuple[Any, ...]:
    """One result, or a tuple or list of them, as a tuple."""
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def map_results(change: Callable[[Any], Any], result: Any) -> Any:
    """Change one result, or each of a tuple or list."""
    return tuple(map(change, result)) if isinstance(result, (tuple, list)) else change(result)


def convert(value: Value, dtype: torch.dtype, rounds: bool = False) -> Value:
    """`value` as `dtype`. A narrow float keeps the precision of float32 unless `rounds`."""
    if value.dtype != dtype and (value.dtype in dtypes.CODES or dtype in dtypes.CODES):
        how = "ops.pack_e2m1 or ops.unpack_e2m1" if dtypes.E2M1_PAIR in (value.dtype, dtype) else "ops.cast"
        raise DefinitionError(f"To get {dtypes.name(dtype)} from {dtypes.name(value.dtype)}, use {how}.")
    rounds = rounds and dtype not in dtypes.CODES and dtypes.wide(dtype) != dtype
    number = number_of(value)
    if number is not None and dtypes.category(dtype) >= dtypes.category(value.dtype):
        return constant(_rounded(number, dtype) if rounds else number, dtype, value.expr.strength)
    if value.expr.op == "const" and value.dtype == torch.float64 and dtype.is_floating_point:
        value = constant(value.expr.data, dtype, value.expr.strength)
    return node("cast", [value], dtype, rounds) if rounds or value.dtype != dtype else value


def _rounded(number: float, dtype: torch.dtype) -> float:
    """Done here because Inductor folds a cast of a constant without rounding it."""
    with dispatch.outside_any_trace():
        return torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()


def common_dtype(values: Sequence[Value]) -> torch.dtype:
    """The dtype that PyTorch would promote `values` to."""
    return dtypes.promote((value.dtype, value.expr.strength) for value in values)


def settled(value: Value) -> Value:
    """`value` with the dtype that it would have in a tensor: a Python float takes the default dtype."""
    is_number = value.expr.strength == Strength.NUMBER and value.dtype == torch.float64
    return convert(value, torch.get_default_dtype()) if is_number else value


def float_dtype(values: Sequence[Value]) -> torch.dtype:
    """The dtype of a function that gives floats for integers too."""
    return common_dtype([*values, constant(0.0, torch.float64)])


def primitive(name: str, *operands: Any) -> Value:
    """Apply a primitive, with its operands promoted."""
    values, spec = [as_value(operand) for operand in operands], PRIMITIVES[name]
    if len(values) != spec.arity:
        raise DefinitionError(f"ops.{name} takes {spec.arity} operand(s), and got {len(values)}.")
    dtype = float_dtype(values) if spec.kind in ("float", "test") else common_dtype(values)
    if dtype in dtypes.STORAGE_ONLY:
        raise DefinitionError(f"PyTorch has no {name} for {dtypes.name(dtype)}. Widen it with ops.cast first.")
    if spec.kind == "bits" and dtype.is_floating_point:
        raise DefinitionError(f"{name} needs integers, not {dtypes.name(dtype)}. Use ops.bitcast or ops.cast first.")
    if dtype == torch.bool and spec.kind != "compare" and spec.on_bool is None:
        raise DefinitionError(f"There is no {name} for bool. Use ~, & or ^, or convert with ops.cast.")
    if spec.kind == "compare":
        return node(name, _comparable(values, dtype), torch.bool)
    return node(name, [convert(value, dtype) for value in values], torch.bool if spec.kind == "test" else dtype)


def _comparable(values: list[Value], dtype: torch.dtype) -> list[Value]:
    if dtype == torch.bool:
        dtype = torch.int32
    elif not dtype.is_floating_point:
        low, high = dtypes.limits(dtype)
        numbers = [number_of(value) for value in values if value.expr.op == "const"]
        if not all(number is not None and low <= number <= high for number in numbers):
            dtype = torch.int64  # a number that wrapped would give the wrong answer
    # PyTorch compares in the narrow type, so that a bfloat16 0.1 equals the number 0.1.
    return [convert(value, dtype, rounds=value.dtype != dtype) for value in values]


def select(op: str, condition: Value, a: Value, b: Value) -> Value:
    """`where` or `masked` of two values, with PyTorch's promotion."""
    strength = max(a.expr.strength, b.expr.strength)
    if strength == Strength.NUMBER < condition.expr.strength:
        a, b = settled(a), settled(b)
    dtype = common_dtype([a, b])
    return node(op, [condition, convert(a, dtype), convert(b, dtype)], dtype)
