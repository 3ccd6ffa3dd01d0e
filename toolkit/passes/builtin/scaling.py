"""The steps that models apply to scores and logits, element by element: casts, constant factors and a soft cap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from toolkit.passes.reading import arguments, number, value

_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous")


class ScalingStep(NamedTuple):
    """A node that gives `source` times `factor`, or its tanh."""

    source: Node
    factor: float = 1.0
    is_tanh: bool = False


def scaling_step(node: Node) -> ScalingStep | None:
    if call := arguments(node, "mul", "div"):
        if getattr(call, "rounding_mode", None) is not None:
            return None
        is_product = arguments(node, "mul") is not None
        source, factor = (call.other, call.input) if is_product and number(call.input) else (call.input, call.other)
        if not isinstance(value(source), Tensor) or not 0 < (factor := number(factor) or 0) < math.inf:
            return None
        return ScalingStep(source, factor if is_product else 1 / factor)
    if call := arguments(node, "tanh"):
        return ScalingStep(call.input, is_tanh=True)
    if node.op == "call_method" and node.target in _CASTS:
        before, after = value(node.args[0]), value(node)
        if isinstance(after, Tensor) and before.device == after.device:
            return ScalingStep(node.all_input_nodes[0])
    return None


class Scaling(NamedTuple):
    """`x * scale`, or with a soft cap, `tanh(x * scale) * cap`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, steps: Sequence[ScalingStep]) -> "Scaling | None":
        """From steps in the order that they run in."""
        scale, cap = 1.0, None
        for step in steps:
            if step.is_tanh and cap is not None:
                return None
            if cap is not None:
                cap *= step.factor
            scale, cap = (scale * step.factor, 1.0 if step.is_tanh else None) if cap is None else (scale, cap)
        return cls(scale, cap)

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.scale if self.cap is None else torch.tanh(x * self.scale) * self.cap

    def slope(self, x: Tensor) -> Tensor | float:
        return self.scale if self.cap is None else (1 - torch.tanh(x * self.scale).square()) * (self.scale * self.cap)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that kernels compute in."""
    return torch.promote_types(dtype, torch.float32)


def keeps_precision(parts: Sequence[Node], dtype: torch.dtype) -> bool:
    """Whether computing these nodes in `wide(dtype)` neither drops precision nor skips a rounding below `dtype`."""
    return all(value(part).dtype in (dtype, wide(dtype)) for part in parts)
