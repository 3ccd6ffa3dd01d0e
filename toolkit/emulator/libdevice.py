"""NVIDIA's libdevice and AMD's ocml, by symbol.

A function that is one PTX instruction runs as that instruction. The others are computed in float64 and rounded once,
so they are at least as close to the true value as a GPU's, which may be off by a few ULP.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import mpmath
import numpy as np
import torch

from toolkit._seam.triton.interpreter import Fault
from toolkit.emulator.floats import Array
from toolkit.emulator.ptx.binding import Element, execute


def _torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda *xs: function(*(torch.from_numpy(np.array(x)) for x in xs)).numpy()


def _bessel(kind: str, order: Array | int, x: Array) -> Array:
    """torch's own are off in the seventh digit."""

    def one(n: int, x: float) -> float:
        if np.isnan(x) or (kind == "y" and x < 0) or n < 0:
            return np.nan
        return 0.0 if np.isinf(x) else float(getattr(mpmath, f"bessel{kind}")(int(n), x))

    values, inverse = np.unique(np.stack(np.broadcast_arrays(order, x)).reshape(2, -1), axis=1, return_inverse=True)
    return np.array([one(*pair) for pair in values.T.tolist()])[inverse].reshape(x.shape)


def _round(x: Array) -> Array:
    return np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))


def _sinpi(x: Array) -> Array:
    nearest = np.rint(x)
    return np.sin(np.pi * (x - nearest)) * np.where(nearest % 2, -1, 1)


def _remainder(x: Array, y: Array) -> Array:
    rest, size = np.fmod(x, 2 * np.abs(y)), np.abs(y)
    turns = (np.abs(rest) > size / 2).astype(float) + (np.abs(rest) >= 1.5 * size)
    return np.where(turns == 0, rest, rest - np.copysign(turns * size, rest))


def _gamma(x: Array) -> Array:
    sign = np.where(x > 0, 1, np.where(x == 0, np.copysign(1, x), np.sign(_sinpi(x))))
    return np.where(sign == 0, np.nan, sign * np.exp(_torch(torch.lgamma)(x)))


def _exponent(x: Array) -> Array:
    return np.select([x == 0, ~np.isfinite(x)], [-np.inf, np.abs(x)], np.frexp(x)[1] - 1)


def _norm(*xs: Array) -> Array:
    return reduce(np.hypot, xs)


_SAME = "floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot fmod"
_REAL: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in f"{_SAME} copysign signbit isnan isinf isfinite ldexp fabs".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv", "i0", "i1")},
    **{"lgamma": _torch(torch.lgamma), "tgamma": _gamma, "normcdfinv": _torch(torch.special.ndtri)},
    **{"normcdf": lambda x: _torch(torch.erfc)(-x / 2**0.5) / 2, "pow": np.power, "exp10": lambda x: 10.0**x},
    **{"erfcinv": lambda x: -_torch(torch.special.ndtri)(x / 2) / 2**0.5, "rsqrt": lambda x: 1 / np.sqrt(x)},
    **{"rcbrt": lambda x: 1 / np.cbrt(x), "norm": _norm, "rnorm": lambda *xs: 1 / _norm(*xs), "round": _round},
    **{"sinpi": _sinpi, "cospi": lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2))), "remainder": _remainder},
    **{"fdim": lambda x, y: np.where(x <= y, 0, x - y), "fdivide": np.divide, "logb": _exponent},
    **{"ilogb": lambda x: np.clip(np.nan_to_num(_exponent(x), nan=-np.inf), -(2**31), 2**31 - 1)},
    **{f"{kind}{n}": lambda x, kind=kind, n=n: _bessel(kind, n, x) for kind in "jy" for n in (0, 1)},
    **{f"{kind}n": lambda n, x, kind=kind: _bessel(kind, n, x) for kind in "jy"},
}
_REAL["fast_pow"] = lambda x, y: np.exp2(y * np.log2(x))  # NaN for any negative base
_ALIASES = {"nearbyint": "rint", "scalbn": "ldexp", "powi": "pow", "pown": "pow", "finite": "isfinite"}
_ALIASES |= {"cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1", "rhypot": "rnorm", "frsqrt_rn": "rsqrt"}
_ALIASES |= {f"{r}norm{n}d": f"{r}norm" for r in ("", "r") for n in (3, 4)}


def _average(up: int, unsigned: bool) -> Callable[..., Array]:
    kind = np.uint32 if unsigned else np.int32
    return lambda a, b: (a.view(kind).astype(np.int64) + b.view(kind) + up) >> 1


# These work on their arguments' own types.
_RAW: dict[str, Callable[..., Array]] = {
    **{"nextafter": np.nextafter, "abs": np.abs, "llabs": np.abs},
    **{
        "hadd": _average(0, False),
        "rhadd": _average(1, False),
        "uhadd": _average(0, True),
        "urhadd": _average(1, True),
    },
    **{"double2loint": lambda x: x.view(np.int64), "double2hiint": lambda x: x.view(np.int64) >> 32},
    **{"hiloint2double": lambda high, low: (high.astype(np.int64) << 32 | low.view(np.uint32)).view(np.float64)},
}
_PTX = {
    **{"clz": "clz.b32", "clzll": "clz.b64", "popc": "popc.b32", "popcll": "popc.b64", "brev": "brev.b32"},
    **{"brevll": "brev.b64", "mulhi": "mul.hi.s32", "umulhi": "mul.hi.u32", "mul64hi": "mul.hi.s64"},
    **{"umul64hi": "mul.hi.u64", "mul24": "mul24.lo.s32", "umul24": "mul24.lo.u32", "sad": "sad.s32"},
    **{"usad": "sad.u32", "saturate": "cvt.sat.T.T", "fma": "fma.rn.T", "llrint": "cvt.rni.s64.T"},
    **{"rcp64h": "rcp.approx.ftz.f64"},
}
_TYPES = {"double": "f64", "float": "f32", "int": "s32", "uint": "u32", "ll": "s64", "ull": "u64"}
_MODES = {"n": "rn", "z": "rz", "d": "rm", "u": "rp"}


def _instruction(name: str, arguments: Sequence[Array], result: np.dtype[Any]) -> Array:
    inputs = [(x.ravel(), Element(str(x.dtype), 8 * x.itemsize, False)) for x in arguments]
    letters = [{2: "h", 4: "r", 8: "l"}[size] for size in (result.itemsize, *(x.itemsize for x in arguments))]
    text = f"{name.replace('T', f'f{8 * arguments[0].itemsize}')} {', '.join(f'${i}' for i in range(len(letters)))};"
    output = Element(str(result), 8 * result.itemsize, False)
    (bits,) = execute(text, "=" + ",".join(letters), inputs, [output], 1, arguments[0].size)
    return bits.view(result).reshape(arguments[0].shape)


def _as_ptx(name: str) -> str | None:
    if match := re.fullmatch(r"[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?_r([nzdu])", name):
        return f"{match[1]}.{_MODES[match[2]]}.T"
    if match := re.fullmatch(r"([a-z]+)2([a-z]+)_r([nzdu])", name):
        to = _TYPES[match[2]]
        return f"cvt.{_MODES[match[3]]}{'i' * (to[0] != 'f')}.{to}.{_TYPES[match[1]]}"
    return _PTX.get(name)


def _derived(name: str) -> Callable[[Sequence[Array], np.dtype[Any]], Array] | None:
    if "_as_" in name:
        return lambda xs, result: xs[0].view(result)
    if name == "byte_perm":
        return lambda xs, result: _instruction("prmt.b32", [*xs[:2], xs[2] & 0x7777], result)
    if name in ("ffs", "ffsll"):
        return lambda xs, out: _instruction(f"bfind.u{8 * xs[0].itemsize}", [xs[0] & -xs[0]], out) + 1
    if name == "llround":
        return lambda xs, result: _instruction("cvt.rzi.s64.T", [_round(xs[0])], result)
    return None


@cache
def _function(symbol: str) -> Callable[[Sequence[Array], np.dtype[Any]], Array]:
    full = re.sub(r"^__(nv|ocml|ockl|triton_hip)_(fast_(?!pow))?|_[fiu](16|32|64)$", "", symbol)
    for name in (full, re.sub("[fd]$", "", full)):  # the float32 form ends in f, and some float64 forms in d
        name = _ALIASES.get(name, name)
        if derived := _derived(name):
            return derived
        if text := _as_ptx(name):
            return lambda xs, result: _instruction(text, xs, result)
        if name in _RAW:
            return lambda xs, result: _RAW[name](*xs).astype(result)
        if name in _REAL:
            return lambda xs, out: _REAL[name](*(x.astype(float) if x.dtype.kind == "f" else x for x in xs)).astype(out)
    raise Fault(f"the emulator has no function {symbol}. Write it with tl.math, or run this kernel on a GPU")


def call(symbol: str, arguments: Sequence[Array], result: np.dtype[Any]) -> Array:
    """Apply a library function, such as `__nv_asinf`, to arrays of one shape."""
    return _function(symbol)(arguments, result)
