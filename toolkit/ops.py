"""The language of definitions. Element-wise functions have PyTorch's names and meanings.

>>> @tk.pointwise
... def leaky(x, slope: float = 0.01):
...     return ops.where(x > 0, x, slope * x)
"""

import difflib as _difflib
import typing as _typing

from toolkit.lowering.asm import asm as asm
from toolkit.lowering.errors import DefinitionError as _DefinitionError
from toolkit.lowering.functions import FUNCTIONS as _FUNCTIONS
from toolkit.lowering.loops import matmul as matmul
from toolkit.lowering.loops import reduce as reduce
from toolkit.lowering.loops import scan as scan
from toolkit.lowering.loops import scatter_add as scatter_add
from toolkit.lowering.loops import sort as sort
from toolkit.lowering.loops import topk as topk
from toolkit.lowering.randomness import rand as rand
from toolkit.lowering.randomness import randint as randint
from toolkit.lowering.randomness import randn as randn
from toolkit.lowering.rounding import pack_e2m1 as pack_e2m1
from toolkit.lowering.rounding import unpack_e2m1 as unpack_e2m1
from toolkit.lowering.tensors import check as check
from toolkit.lowering.tensors import masked as masked


def _named(names: str) -> list[_typing.Callable[..., _typing.Any]]:
    return [_FUNCTIONS[name] for name in names.split()]


exp, exp2, expm1, log, log2, log10, log1p = _named("exp exp2 expm1 log log2 log10 log1p")
sqrt, rsqrt, reciprocal, square, pow, hypot = _named("sqrt rsqrt reciprocal square pow hypot")
sin, cos, tan, asin, acos, atan, atan2 = _named("sin cos tan asin acos atan atan2")
sinh, cosh, tanh, asinh, acosh, atanh = _named("sinh cosh tanh asinh acosh atanh")
sigmoid, silu, gelu, relu, softplus = _named("sigmoid silu gelu relu softplus")
erf, erfc, erfinv, lgamma = _named("erf erfc erfinv lgamma")
floor, ceil, round, trunc = _named("floor ceil round trunc")
abs, neg, sign, signbit, copysign = _named("abs neg sign signbit copysign")
minimum, maximum, clamp, where = _named("minimum maximum clamp where")
add, sub, mul, fma, true_divide = _named("add sub mul fma true_divide")
floor_divide, remainder, fmod = _named("floor_divide remainder fmod")
eq, ne, lt, le, gt, ge = _named("eq ne lt le gt ge")
isnan, isinf, isfinite = _named("isnan isinf isfinite")
logical_and, logical_or, logical_xor, logical_not = _named("logical_and logical_or logical_xor logical_not")
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = _named("bitwise_and bitwise_or bitwise_xor bitwise_not")
bitwise_left_shift, bitwise_right_shift = _named("bitwise_left_shift bitwise_right_shift")
cast, bitcast, detach = _named("cast bitcast detach")

# What PyTorch or Inductor calls the same thing.
_ELSEWHERE = {
    "to_dtype": "cast",
    "to": "cast",
    "to_dtype_bitcast": "bitcast",
    "truediv": "true_divide",
    "mod": "remainder",
}
_ELSEWHERE |= {"max": "maximum", "min": "minimum", "sum": "reduce", "cumsum": "scan", "inline_asm_elementwise": "asm"}


class _Unknown(_DefinitionError, AttributeError):
    """The language has no such function."""


def __getattr__(name: str) -> _typing.NoReturn:
    known = [each for each in globals() if not each.startswith("_")]
    close = [_ELSEWHERE[name]] if name in _ELSEWHERE else _difflib.get_close_matches(name, known, 1)
    advice = f"Did you mean ops.{close[0]}?" if close else "dir(ops) lists what there is."
    raise _Unknown(f"toolkit.ops has no {name!r}. {advice}")
