"""Triton's number types in NumPy: reading them, rounding to them, and handing them to inline PTX."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit._seam.triton.interpreter import Fault
from toolkit.emulator import floats, ptx
from toolkit.emulator.floats import Array, Format
from toolkit.emulator.ptx.binding import Element, execute
from toolkit.emulator.values import Block, storage

_FORMATS = {"fp64": floats.F64, "fp32": floats.F32, "fp16": floats.F16, "bf16": floats.BF16}
_FORMATS |= {"fp8e4nv": floats.E4M3, "fp8e5": floats.E5M2, "fp8e4b8": floats.E4M3_FNUZ, "fp8e5b16": floats.E5M2_FNUZ}
_NATIVE = ("fp16", "fp32", "fp64")


def format_of(dtype: Any) -> Format:
    if dtype.name not in _FORMATS:
        raise Fault(f"the emulator has no {dtype.name}. Use one of {', '.join(_FORMATS)}")
    return _FORMATS[dtype.name]


def real(x: Block) -> Array:
    """A float's values, in a type that NumPy can compute with."""
    if x.dtype.name == "bf16":
        return (x.data.astype(np.uint32) << 16).view(np.float32)
    return x.data if x.dtype.name in _NATIVE else format_of(x.dtype).decode(x.data).astype(np.float32)


def rounded(values: Array, dtype: Any, mode: str = "rn") -> Block:
    """Floats or integers, rounded to a float type."""
    dtype = dtype.scalar
    if dtype.name in _NATIVE and mode == "rn":
        return Block(values.astype(storage(dtype), copy=False), dtype)
    if dtype.name == "bf16" and mode == "rn" and values.dtype == np.float32:
        bits = values.view(np.uint32)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return Block(np.where(np.isnan(values), 0x7FFF, nearest).astype(np.uint16), dtype)
    whole = values.dtype.kind in "iu" and values.itemsize == 8
    return encoded(floats.from_integer(values) if whole else values.astype(np.float64), dtype, mode)


def encoded(number: floats.Exact | Array, dtype: Any, mode: str = "rn") -> Block:
    """Round once. Triton's conversions to fp8 saturate."""
    bits = format_of(dtype).encode(number, mode, saturate=dtype.is_fp8())
    return Block(bits.astype(f"u{storage(dtype).itemsize}").view(storage(dtype)), dtype)


def _element(dtype: Any) -> Element:
    if dtype.is_ptr():
        return Element("int64", 64, floating=False)
    return Element(dtype.name, dtype.primitive_bitwidth, dtype.is_floating())


class Numerics:
    """Runs inline PTX. `skew` is that of `ptx.evaluate`, and `approximations` has the approximate instructions run."""

    def __init__(self, skew: float = 0.0) -> None:
        self.skew = skew
        self.approximations: dict[str, tuple[str, ...]] = {}

    def inline_asm(
        self, text: str, constraints: str, inputs: Sequence[Block], dtypes: Sequence[Any], pack: int
    ) -> list[Block]:
        if text.startswith("griddepcontrol."):  # it orders two launches, and here launches never overlap
            return [Block(np.zeros(1, storage(dtype)), dtype) for dtype in dtypes]
        shape = np.broadcast_shapes((1,), *(x.data.shape for x in inputs))
        operands = [(np.broadcast_to(x.data, shape).ravel(), _element(x.dtype)) for x in inputs]
        results = execute(text, constraints, operands, list(map(_element, dtypes)), pack, math.prod(shape), self.skew)
        if text not in self.approximations:
            self.approximations[text] = ptx.approximate_instructions(text)
        pairs = zip(results, dtypes, strict=True)
        return [Block(bits.reshape(shape).view(storage(dtype)), dtype) for bits, dtype in pairs]
