"""The values of an emulated kernel: NumPy arrays with Triton's element types, which round as those types do."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from toolkit._seam.triton.interpreter import Fault
from toolkit.emulator import floats, ptx
from toolkit.emulator.floats import Array, Format
from toolkit.emulator.ptx.binding import Element, execute

# As in Triton's IR, integers have no sign of their own: they are stored signed, and each operation says how to read
# them. Floats that NumPy lacks are stored as their bits.
_STORAGE = {"int1": np.bool_, "fp16": np.float16, "fp32": np.float32, "fp64": np.float64, "bf16": np.uint16}
_STORAGE |= {f"int{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)}

_FORMATS = {"fp64": floats.F64, "fp32": floats.F32, "fp16": floats.F16, "bf16": floats.BF16}
_FORMATS |= {"fp8e4nv": floats.E4M3, "fp8e5": floats.E5M2, "fp8e4b8": floats.E4M3_FNUZ, "fp8e5b16": floats.E5M2_FNUZ}
_NATIVE = ("fp16", "fp32", "fp64")


class Block:
    """An array with its Triton element type. A scalar has the shape (1,)."""

    __slots__ = ("data", "dtype")

    def __init__(self, data: Array, dtype: Any) -> None:
        self.data, self.dtype = data, dtype

    def get_element_ty(self) -> Any:
        return getattr(self.dtype, "element_ty", self.dtype)

    def clone(self) -> "Block":
        return Block(self.data.copy(), self.dtype)


class PointerType(tl.pointer_type):
    """Remembers which of the kernel's arguments its addresses may have come from. None stands for any of them."""

    def __init__(self, element_ty: Any, arguments: frozenset[str] | None) -> None:
        super().__init__(element_ty)
        self.arguments = arguments
        self.itemsize = storage(element_ty).itemsize


def storage(dtype: Any) -> np.dtype[Any]:
    """The NumPy type that holds elements of a Triton type."""
    return np.dtype(np.uint64 if dtype.is_ptr() else _STORAGE.get(dtype.name, np.uint8))


def address_of(tensor: torch.Tensor) -> int:
    """Where a kernel sees a tensor. A GPU aligns every storage, and a mapped file does not."""
    return tensor.data_ptr() - tensor.untyped_storage().data_ptr() % 64


def unsigned(data: Array) -> Array:
    return data.view(f"u{data.itemsize}")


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
