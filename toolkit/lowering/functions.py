"""The element-wise functions of the language. Those that are not primitives are written in terms of them.

Outside a definition they take real tensors, so a backward formula or a reference can use them too.
"""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from toolkit.lowering import clamping, dtypes, tracing
from toolkit.lowering.dtypes import Strength
from toolkit.lowering.errors import DefinitionError, current_line
from toolkit.lowering.ir import PRIMITIVES
from toolkit.lowering.rounding import rounded_cast
from toolkit.lowering.tensors import compute, conjunction, elementwise
from toolkit.lowering.values import (
    FUNCTIONS,
    Traced,
    Value,
    as_condition,
    as_value,
    common_dtype,
    constant,
    convert,
    float_dtype,
    node,
    number_of,
    primitive,
    select,
    settled,
)

_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "cast": lambda x, dtype, rounding="nearest": x.to(dtype) if rounding == "nearest" else tracing.scope(),
    "bitcast": lambda x, dtype: x.view(dtype),
    "fma": lambda a, b, c: a * b + c,
    "maximum": lambda a, b: torch.maximum(*_both_tensors(a, b)),
    "minimum": lambda a, b: torch.minimum(*_both_tensors(a, b)),
    "silu": F.silu,
    "gelu": F.gelu,
    "softplus": F.softplus,
}


def _both_tensors(a: Any, b: Any) -> list[torch.Tensor]:
    like = a if isinstance(a, torch.Tensor) else b
    return [x if isinstance(x, torch.Tensor) else like.new_full((), x, dtype=torch.result_type(a, b)) for x in (a, b)]


def _function(on_values: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    name = name or on_values.__name__
    on_tensors = _ON_TENSORS.get(name) or getattr(torch, name)
    on_values.__qualname__ = f"ops.{name}"  # what Python's own TypeError calls it

    @functools.wraps(on_values)
    def function(*args: Any, **options: Any) -> Any:
        if not tracing.is_tracing() and any(isinstance(arg, torch.Tensor) for arg in args):
            return on_tensors(*args, **options)
        if name in ("relu", "silu") and (options.pop("inplace", False) or any(args[1:])):
            return _overwritten(args[0], function(args[0]))
        count, names = len(args), list(options)
        return elementwise(
            lambda *all_args: on_values(*all_args[:count], **dict(zip(names, all_args[count:], strict=True))),
            [*args, *options.values()],
        )

    function.__name__ = function.__qualname__ = name
    function.__doc__ = on_values.__doc__ or f"`torch.{name}` of traced values, tensors or numbers."
    FUNCTIONS[name] = function
    return function


def _overwritten(target: Any, result: Any) -> Any:
    """`inplace=True`: every name for a local value sees the result."""
    if not isinstance(target, Traced):
        return result
    target.refuse_update()
    vars(target).update(vars(result if isinstance(target, Value) or target.shape else compute((), lambda: result)))
    return target


def _plain(name: str) -> Callable[..., Value]:
    def on_values(*operands: Any) -> Value:
        if len(operands) == 1 and type(operands[0]) in (int, float) and hasattr(math, name):
            try:
                return as_value(getattr(math, name)(operands[0]))
            except (ValueError, OverflowError, TypeError):
                pass  # the primitive gives NaN or infinity, as torch does
        return primitive(name, *operands)

    return on_values


def _rounding(name: str) -> Callable[..., Value]:
    def on_values(x: Any) -> Value:
        x = as_value(x)
        return primitive(name, x) if x.dtype.is_floating_point else x

    return on_values


def _logical(name: str) -> Callable[..., Value]:
    return lambda *operands: primitive(name, *(convert(as_value(x), torch.bool) for x in operands))


for _name in PRIMITIVES.keys() - {"trunc_divide", "trunc_remainder"}:
    _function(_rounding(_name) if _name in ("floor", "ceil", "round", "trunc") else _plain(_name), _name)
for _name in ("and", "or", "xor", "not"):
    _function(_logical(f"bitwise_{_name}"), f"logical_{_name}")


def _promoted(*operands: Any) -> list[Value]:
    values = [as_value(operand) for operand in operands]
    return [convert(value, common_dtype(values)) for value in values]


def _as_float(x: Any) -> Value:
    x = as_value(x)
    return convert(x, float_dtype([x]))


@_function
def where(condition: Any, a: Any, b: Any) -> Value:
    """`a` where `condition` holds, else `b`. Both are computed everywhere: `ops.masked` holds loads back."""
    return select("where", as_condition(condition, "where"), as_value(a), as_value(b))


@_function
def cast(x: Any, dtype: torch.dtype, rounding: str = "nearest") -> Value:
    """`x.to(dtype)`. A cast to a narrow float really rounds, in compiled code too.

    `rounding` may be "stochastic", or for e8m0 "down" or "up".
    """
    value = rounded_cast(as_value(x), dtypes.checked(dtype, "The dtype of ops.cast"), rounding)
    if value.expr.strength > Strength.NUMBER:
        return value
    return node("cast", [value], dtype, False, Strength.ZERO_DIM)  # no longer a Python number, for promotion


@_function
def bitcast(x: Any, dtype: torch.dtype) -> Value:
    """The bits of `x`, read as another dtype of the same width."""
    x = settled(as_value(x))
    if dtypes.checked(dtype, "The dtype of ops.bitcast").itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise DefinitionError(
            f"ops.bitcast cannot read {dtypes.name(x.dtype)} as {dtypes.name(dtype)}. "
            "It needs two number types of one width; ops.cast converts the value."
        )
    return node("bitcast", [x], dtype, strength=max(x.expr.strength, Strength.ZERO_DIM))


def _truncated(a: Value, b: Value) -> tuple[Value, Value]:
    """C's integer quotient and remainder, with no operand that would trap on a CPU."""
    if number_of(b) not in (None, 0, -1):
        return primitive("trunc_divide", a, b), primitive("trunc_remainder", a, b)
    divisor = node("divisor", [conjunction(tracing.scope()), b], b.dtype, current_line(), b.expr.strength)
    traps = divisor == -1  # with the smallest integer above it
    divisor = where(traps, 1, divisor)
    return where(traps, -a, primitive("trunc_divide", a, divisor)), primitive("trunc_remainder", a, divisor)


def _signs_differ(rest: Value, b: Value) -> Value:
    return rest < 0 if (number_of(b) or 0) > 0 else where(b < 0, rest > 0, rest < 0)


def _corrected(name: str, result: Value) -> Value:
    """Mark the step from C's division to Python's, so that an index with it can be inverted."""
    return node("where", [*map(Value, result.expr.args)], result.dtype, name, result.expr.strength)


@_function
def fmod(a: Any, b: Any) -> Value:
    """The remainder with the sign of `a`."""
    a, b = _promoted(a, b)
    return primitive("fmod", a, b) if a.dtype.is_floating_point else _truncated(a, b)[1]


@_function
def remainder(a: Any, b: Any) -> Value:
    """`a % b`: the remainder with the sign of `b`."""
    a, b = _promoted(a, b)
    rest = fmod(a, b)
    return _corrected("remainder", where(_signs_differ(rest, b), rest + b, rest))


@_function
def floor_divide(a: Any, b: Any) -> Value:
    """`a // b`."""
    a, b = _promoted(a, b)
    if not a.dtype.is_floating_point:
        quotient, rest = _truncated(a, b)
        return _corrected("floor_divide", where(_signs_differ(rest, b), quotient - 1, quotient))
    # floor(a / b) would be one too high where the quotient rounds up to a whole number, as 1.0 // 0.1 does.
    rest = fmod(a, b)
    quotient = primitive("round", (a - rest) / b)
    return detach(where(b == 0, a / b, where(_signs_differ(rest, b), quotient - 1, quotient)))


@_function
def pow(a: Any, b: Any) -> Value:
    """`a ** b`."""
    a, b = _promoted(a, b)
    exponent, is_float = number_of(b), a.dtype.is_floating_point
    if exponent is not None and exponent < 0 and not is_float:
        raise DefinitionError("An integer cannot be raised to a negative integer power. Write the exponent as a float.")
    if exponent in (0.5, -0.5):
        return primitive("sqrt" if exponent > 0 else "rsqrt", a)
    if exponent is not None and (not is_float or exponent in range(-2, 9)):
        power = _by_squaring(a, builtins.abs(int(exponent)))
        return power if exponent >= 0 else 1 / power
    if is_float:
        return primitive("pow", a, b)
    result, square = constant(1, a.dtype), a
    for bit in range(dtypes.limits(a.dtype)[1].bit_length()):
        result, square = where((b >> bit) & 1 != 0, result * square, result), square * square
    return where((b < 0) & (a != 1) & (a != -1), 0, result)


def _by_squaring(a: Value, exponent: int) -> Value:
    if exponent < 2:
        return a if exponent else constant(1, a.dtype, a.expr.strength)
    half = _by_squaring(a, exponent // 2)
    return half * half * a if exponent % 2 else half * half


def _shift(name: str, a: Any, count: Any) -> Value:
    a, count = _promoted(a, count)
    bits, number = 8 * a.dtype.itemsize, number_of(count)
    if a.dtype.is_floating_point or (number is not None and 0 <= number < bits):
        return primitive(name, a, count)
    # The hardware's result for a count outside the width is undefined. PyTorch shifts everything out.
    beyond = primitive(name, a, bits - 1) if name == "bitwise_right_shift" and a.dtype.is_signed else 0
    return where((count >= 0) & (count < bits), primitive(name, a, count & (bits - 1)), beyond)


for _name in ("bitwise_left_shift", "bitwise_right_shift"):
    _function(functools.partial(_shift, _name), _name).__doc__ = f"`torch.{_name}`, which is also an operator."


@_function
def clamp(x: Any, min: Any = None, max: Any = None) -> Value:
    """`x` held within `min` and `max`. At the bounds themselves the gradient is that of the running torch."""
    result = _clamped(x, min, max)
    if not result.dtype.is_floating_point or (min is None and max is None):
        return result
    operands = [as_value(each) for each in (x, min, max) if each is not None]
    rule = functools.partial(clamping.gradients, min is not None, max is not None)
    return node("custom", [result, *operands], result.dtype, rule, result.expr.strength)


def _clamped(x: Any, min: Any, max: Any) -> Value:
    x = as_value(x)
    for bound, outside, limit in ((min, "lt", "maximum"), (max, "gt", "minimum")):
        if bound is not None:
            x, bound = _promoted(x, bound)
            if x.dtype.is_floating_point:
                beyond = primitive(outside, x, bound)
                x = where(beyond if bound.expr.op == "const" else beyond | primitive("isnan", bound), bound, x)
            else:
                x = primitive(limit, x, bound)
    return x


@_function
def detach(x: Any) -> Value:
    """`x`, with no gradient."""
    x = as_value(x)
    return node("custom", [x], x.dtype, lambda grad: ())


@_function
def relu(x: Any, inplace: bool = False) -> Value:
    return where(as_value(x) <= 0, 0, x)


@_function
def sign(x: Any) -> Value:
    x = as_value(x)
    return x if x.dtype == torch.bool else convert(x > 0, x.dtype) - convert(x < 0, x.dtype)


@_function
def signbit(x: Any) -> Value:
    x = as_value(x)
    return primitive("copysign", 1.0, x) < 0 if x.dtype.is_floating_point else x < 0


@_function
def isfinite(x: Any) -> Value:
    return ~(primitive("isnan", x) | primitive("isinf", x))


@_function
def square(x: Any) -> Value:
    return pow(x, 2)


@_function
def reciprocal(x: Any) -> Value:
    return 1 / as_value(x)


@_function
def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c`. Whether it rounds once or twice is the compiler's choice."""
    return as_value(a) * b + c


@_function
def silu(x: Any, inplace: bool = False) -> Value:
    """`x * sigmoid(x)`."""
    return x * primitive("sigmoid", x)


@_function
def softplus(x: Any) -> Value:
    """`log(1 + exp(x))`, without overflow."""
    x = _as_float(x)
    return where(x > 20, x, primitive("log1p", primitive("exp", _clamped(x, None, 20))))


@_function
def gelu(x: Any, approximate: str = "none") -> Value:
    """`torch.nn.functional.gelu`."""
    x = _as_float(x)
    if approximate not in ("none", "tanh"):
        raise DefinitionError(f"approximate is {approximate!r:.20}. It must be 'none' or 'tanh'.")
    if approximate == "tanh":
        return 0.5 * x * (1 + primitive("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + primitive("erf", x * math.sqrt(0.5)))


# The other names that torch's functions and a tensor's methods have.
FUNCTIONS.update(
    to=cast,
    view=bitcast,
    clip=clamp,
    clamp_min=clamp,
    clamp_max=lambda x, max: clamp(x, max=max),
    clone=lambda x: x.alias(),
    div=FUNCTIONS["true_divide"],
    multiply=FUNCTIONS["mul"],
    negative=FUNCTIONS["neg"],
    zeros_like=lambda x: elementwise(lambda v: constant(0, v.dtype, v.expr.strength), [x]),
    ones_like=lambda x: elementwise(lambda v: constant(1, v.dtype, v.expr.strength), [x]),
)
