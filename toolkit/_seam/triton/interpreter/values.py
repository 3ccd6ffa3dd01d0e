"""The values that the builder passes around, and what it needs from the emulator."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
import triton.language as tl

Array: TypeAlias = np.ndarray[Any, Any]

# As in Triton's IR, integers have no sign of their own: they are stored signed, and each operation says how to read
# them. Floats that NumPy lacks are stored as their bits.
_STORAGE = {"int1": np.bool_, "fp16": np.float16, "fp32": np.float32, "fp64": np.float64, "bf16": np.uint16}
_STORAGE |= {f"int{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)}


class Fault(Exception):
    """Something that a kernel did wrong, or that cannot be emulated. The launch adds the kernel and the line."""


class Handle:
    """An array with its Triton element type. A scalar has the shape (1,)."""

    __slots__ = ("data", "dtype")

    def __init__(self, data: Array, dtype: Any) -> None:
        self.data, self.dtype = data, dtype

    def get_element_ty(self) -> Any:
        return getattr(self.dtype, "element_ty", self.dtype)

    def clone(self) -> "Handle":
        return Handle(self.data.copy(), self.dtype)


class Pointer(tl.pointer_type):
    """A pointer type that remembers which arguments its addresses may have come from."""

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


class Numerics(Protocol):
    """A GPU's arithmetic. Types go by Triton's names, and arrays are in `storage` form."""

    def widen(self, data: Array, kind: str) -> Array: ...
    def narrow(self, values: Array, kind: str, mode: str = "rn") -> Array: ...
    def to_integer(self, values: Array, bits: int, signed: bool) -> Array: ...
    def fma(self, a: Array, b: Array, c: Array, kind: str) -> Array: ...
    def high_product(self, a: Array, b: Array) -> Array: ...
    def library(self, symbol: str, arguments: Sequence[Array], result: np.dtype[Any]) -> Array: ...
    def asm(
        self, text: str, constraints: str, inputs: Sequence[tuple[Array, str]], outputs: Sequence[str], pack: int
    ) -> list[Array]: ...


class Memory(Protocol):
    """The tensors of one launch. Addresses are flat, and already without those that are masked off."""

    def load(self, addresses: Array, dtype: np.dtype[Any], arguments: frozenset[str] | None) -> Array: ...
    def store(self, addresses: Array, values: Array, arguments: frozenset[str] | None) -> None: ...
    def update(
        self, addresses: Array, dtype: np.dtype[Any], arguments: frozenset[str] | None, new: Callable[..., Array]
    ) -> Array: ...
