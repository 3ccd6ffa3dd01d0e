"""A GPU's arithmetic, as Triton's interpreter needs it. Types go by Triton's names."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit._seam.triton.interpreter.values import Fault
from toolkit.emulator import floats, libdevice, ptx
from toolkit.emulator.floats import Array, Format
from toolkit.emulator.ptx.binding import Element, execute
from toolkit.emulator.ptx.conversions import truncate
from toolkit.emulator.ptx.integers import high_product

_FORMATS = {"fp64": floats.F64, "fp32": floats.F32, "fp16": floats.F16, "bf16": floats.BF16}
_FORMATS |= {"fp8e4nv": floats.E4M3, "fp8e5": floats.E5M2, "fp8e4b8": floats.E4M3_FNUZ, "fp8e5b16": floats.E5M2_FNUZ}
_NATIVE = {"fp64": np.float64, "fp32": np.float32, "fp16": np.float16}


def _format(kind: str) -> Format:
    if kind not in _FORMATS:
        raise Fault(f"the emulator has no {kind}. Use one of {', '.join(_FORMATS)}")
    return _FORMATS[kind]


def _element(kind: str) -> Element:
    floating = not kind.startswith("int")
    return Element(kind, _format(kind).sign.bit_length() if floating else int(kind[3:]), floating)


class Numerics:
    """`skew` is that of `ptx.evaluate`. `approximations` collects the approximate instructions that have run."""

    def __init__(self, skew: float = 0.0) -> None:
        self.skew = skew
        self.approximations: dict[str, tuple[str, ...]] = {}

    def widen(self, data: Array, kind: str) -> Array:
        if kind == "bf16":
            return (data.astype(np.uint32) << 16).view(np.float32)
        return data if kind in _NATIVE else _format(kind).decode(data).astype(np.float32)

    def narrow(self, values: Array, kind: str, mode: str = "rn") -> Array:
        """Round floats or integers. Triton's conversions to fp8 saturate."""
        if kind == "bf16" and mode == "rn" and values.dtype == np.float32:
            bits = values.view(np.uint32)
            return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        whole = values.dtype.kind in "iu" and values.itemsize == 8
        return self._encode(floats.from_integer(values) if whole else values.astype(np.float64), kind, mode)

    def _encode(self, number: floats.Exact | Array, kind: str, mode: str = "rn") -> Array:
        bits = _format(kind).encode(number, mode, saturate=kind.startswith("fp8")).astype(_element(kind).storage)
        return bits.view(_NATIVE.get(kind, bits.dtype))

    def to_integer(self, values: Array, bits: int, signed: bool) -> Array:
        """Saturates, as `cvt.rzi` does. The narrowest integer that it converts to has 16 bits."""
        return truncate(
            np.trunc(values.astype(np.float64)), f"{'s' if signed else 'u'}{max(bits, 16)}", values.itemsize == 8
        )

    def fma(self, a: Array, b: Array, c: Array, kind: str) -> Array:
        x, y, z = (self.widen(operand, kind).astype(np.float64) for operand in (a, b, c))
        return self._encode(floats.fused_multiply_add(x, y, z, _format(kind)), kind)

    def high_product(self, a: Array, b: Array) -> Array:
        if a.itemsize == 8:
            return high_product(a, b, signed=False)
        return (a.astype(np.uint64) * b >> 8 * a.itemsize).astype(a.dtype)

    def library(self, symbol: str, arguments: Sequence[Array], result: np.dtype[Any]) -> Array:
        return libdevice.call(symbol, arguments, result)

    def asm(
        self, text: str, constraints: str, inputs: Sequence[tuple[Array, str]], outputs: Sequence[str], pack: int
    ) -> list[Array]:
        shape = np.broadcast_shapes((1,), *(data.shape for data, _ in inputs))
        operands = [(np.broadcast_to(data, shape).ravel(), _element(kind)) for data, kind in inputs]
        results = execute(text, constraints, operands, list(map(_element, outputs)), pack, math.prod(shape), self.skew)
        if text not in self.approximations:
            self.approximations[text] = ptx.approximate_instructions(text)
        return [result.reshape(shape) for result in results]
