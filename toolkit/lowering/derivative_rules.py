"""The derivative of each primitive: `rule(grad, result, *operands)` gives one term an operand, as PyTorch does."""

import math
from collections.abc import Callable
from typing import Any

from toolkit.lowering.functions import FUNCTIONS as F
from toolkit.lowering.functions import where

_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)


def _extreme(grad: Any, a_wins: Any, b_wins: Any, tied: Any) -> tuple[Any, Any]:
    share = where(tied, grad * 0.5, grad)
    return where(b_wins, 0, share), where(a_wins, 0, share)


def _pow(grad: Any, result: Any, a: Any, b: Any) -> tuple[Any, Any]:
    by_base = where(b == 0, 0, grad * b * F["pow"](a, b - 1))
    return by_base, where((a == 0) & (b >= 0), 0, grad * result * F["log"](a))


def _atan2(grad: Any, result: Any, a: Any, b: Any) -> tuple[Any, Any]:
    square = a * a + b * b
    square = where(square == 0, math.inf, square)  # the gradient at the origin is zero
    return grad * b / square, -grad * a / square


def _digamma(x: Any) -> Any:
    z = where(x < 0.5, 1 - x, x)
    steps = sum(1 / (z + k) for k in range(10))  # up to where the asymptotic series is exact in float64
    z = z + 10
    series, r = 0, 1 / (z * z)
    for coefficient in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + coefficient) * r
    value = F["log"](z) - 0.5 / z - series - steps
    return where(x < 0.5, value - math.pi / F["tan"](math.pi * (x - F["round"](x))), value)


RULES: dict[str, Callable[..., Any]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "true_divide": lambda g, y, a, b: (g / b, -g * y / b),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * F["sign"](x),),
    "maximum": lambda g, y, a, b: _extreme(g, a > b, b > a, a == b),
    "minimum": lambda g, y, a, b: _extreme(g, a < b, b < a, a == b),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "pow": _pow,
    "fmod": lambda g, y, a, b: (g, -g * F["round"]((a - y) / b)),
    "atan2": _atan2,
    "hypot": lambda g, y, a, b: (g * a / y, g * b / y),
    "copysign": lambda g, y, a, b: (g * F["sign"](a) * F["sign"](y), None),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log10": lambda g, y, x: (g / (x * math.log(10)),),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sqrt": lambda g, y, x: (g / (2 * y),),
    "rsqrt": lambda g, y, x: (-0.5 * g * y**3,),
    "sin": lambda g, y, x: (g * F["cos"](x),),
    "cos": lambda g, y, x: (-g * F["sin"](x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g * F["rsqrt"](1 - x * x),),
    "acos": lambda g, y, x: (-g * F["rsqrt"](1 - x * x),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "sinh": lambda g, y, x: (g * F["cosh"](x),),
    "cosh": lambda g, y, x: (g * F["sinh"](x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g * F["rsqrt"](x * x + 1),),
    "acosh": lambda g, y, x: (g * F["rsqrt"](x * x - 1),),
    "atanh": lambda g, y, x: (g / (1 - x * x),),
    "sigmoid": lambda g, y, x: (g * y * (1 - y),),
    "erf": lambda g, y, x: (g * _TWO_OVER_ROOT_PI * F["exp"](-x * x),),
    "erfc": lambda g, y, x: (-g * _TWO_OVER_ROOT_PI * F["exp"](-x * x),),
    "erfinv": lambda g, y, x: (g * F["exp"](y * y) / _TWO_OVER_ROOT_PI,),
    "lgamma": lambda g, y, x: (g * _digamma(x),),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "bitcast"), lambda g, y, x: (None,)),
}
RULES["masked"] = RULES["where"]
