"""Matmuls with a few rows, as in decoding, which take the time of reading their weights."""

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, value

_MOST_ROWS = 4  # each row reads the weights again, from a cache


@graph_pass(stage="post_grad")
def few_rows(graph: Graph) -> int:
    """On a GPU, a matmul of up to 4 rows becomes a reduction, which Inductor fuses with its neighbours."""
    count = 0
    for node, call in calls(graph, "mm", "addmm"):
        left, bias, result = (
            (call.mat1, call.input, value(node)) if hasattr(call, "mat1") else (call.input, None, value(node))
        )
        if result.device.type != "cuda" or result.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            continue
        if (getattr(call, "alpha", 1), getattr(call, "beta", 1)) != (1, 1) or value(left).dtype != result.dtype:
            continue
        if statically_known_true(result.size(0) <= _MOST_ROWS):
            replace(node, summed_products, left, call.mat2, bias)
            count += 1
    return count


def summed_products(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """The rows that share a column of `right` are neighbours, so that one program takes them all."""
    result = (right.mT[:, None].float() * left.float()).sum(-1).mT
    return (result if bias is None else result + bias).to(left.dtype)
