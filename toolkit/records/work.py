"""What one launch or library call has to do: its tensors, its FLOPs and its bytes."""

import math
from dataclasses import dataclass
from typing import Literal

WorkKind = Literal[
    "matmul", "attention", "convolution", "pointwise", "reduction", "scatter", "copy", "transfer", "other"
]


@dataclass(frozen=True)
class Operand:
    """A tensor that a call reads or writes. `bytes` counts a broadcast element once."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bytes: int
    written: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Work:
    """`flops` counts the multiplications and additions of matrix products alone, done in `precision` ("bf16", "tf32").

    `form` is what else the speed depends on: an attention backend, "misaligned", "depthwise" and so on.
    """

    kind: WorkKind
    operands: tuple[Operand, ...] = ()
    bytes: int = 0
    flops: int = 0
    precision: str = ""
    form: str = ""

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if not operand.written)

    def operand(self, *names: str) -> Operand | None:
        return next((operand for operand in self.operands if operand.name in names), None)
