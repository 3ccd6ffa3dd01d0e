"""The values of an emulated kernel: NumPy arrays with Triton's element types."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

from toolkit.emulator.floats import Array

# As in Triton's IR, integers have no sign of their own: they are stored signed, and each operation says how to read
# them. Floats that NumPy lacks are stored as their bits.
_STORAGE = {"int1": np.bool_, "fp16": np.float16, "fp32": np.float32, "fp64": np.float64, "bf16": np.uint16}
_STORAGE |= {f"int{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)}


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
