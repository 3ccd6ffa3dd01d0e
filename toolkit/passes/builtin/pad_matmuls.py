"""Matmuls whose rows are no multiple of 16 bytes, which keeps cuBLAS from its fastest kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, value

_SMALLEST = 32  # below this, padding would add too large a share of work
_FEWEST_ROWS = 9


@graph_pass(stage="pre_grad")
def pad_matmuls(graph: Graph) -> int:
    """Odd sizes, such as a vocabulary's, are padded with zeros, once for the forward and both backward matmuls."""
    count = 0
    for node, call in calls(graph, "linear", "matmul", "mm", "bmm", "addmm"):
        is_linear, dtype = hasattr(call, "weight"), value(node).dtype
        if hasattr(call, "mat1"):
            left, right, bias = call.mat1, call.mat2, call.input
        else:
            right = call.weight if is_linear else call.mat2 if hasattr(call, "mat2") else call.other
            left, bias = call.input, getattr(call, "bias", None)
        if min(value(left).ndim, value(right).ndim) < 2 or dtype not in (torch.float16, torch.bfloat16, torch.float32):
            continue
        if (getattr(call, "alpha", 1), getattr(call, "beta", 1)) != (1, 1) or hasattr(call, "out_dtype"):
            continue
        columns = value(node).size(-1)
        if bias is not None and (value(bias).ndim != 1 or str(value(bias).size(0)) != str(columns)):
            continue
        inner, outer = (_padding(size, dtype) for size in (value(left).size(-1), columns))
        if (inner or outer) and not has_few_rows(value(left)):
            replace(node, padded_matmul, left, right, bias, inner, outer, is_linear=is_linear, dtype=dtype)
            count += 1
    return count


def has_few_rows(x: Tensor) -> bool:
    """Such a matmul, as in decoding, takes the time of reading its weight, which copying the weight would triple."""
    return statically_known_true(math.prod(x.shape[:-1]) < _FEWEST_ROWS)


def _padding(size: Any, dtype: torch.dtype) -> int:
    """A dynamic size is left as it is."""
    return -size % (16 // dtype.itemsize) if isinstance(size, int) and size >= _SMALLEST else 0


def padded_matmul(
    left: Tensor, right: Tensor, bias: Tensor | None, inner: int, outer: int, *, is_linear: bool, dtype: torch.dtype
) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        left = F.pad(left.to(dtype), (0, inner)) if inner else left.to(dtype)
        right = F.pad(right.to(dtype), (0, inner, 0, outer) if is_linear else (0, outer, 0, inner))
        if is_linear or bias is not None:
            bias = None if bias is None else F.pad(bias.to(dtype), (0, outer))
            result = F.linear(left, right if is_linear else right.mT, bias)
        else:
            result = left @ right
    return result[..., : result.size(-1) - outer]
