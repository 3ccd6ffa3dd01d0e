"""Linear layers on a few rows, as in decoding, which take the time of reading their weights."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from toolkit._seam.inductor.kernel_calls import launched
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import insert, replace
from toolkit.passes.reading import arguments, calls, value

_MOST_ROWS, _MOST_WEIGHTS = 4, 3


class _Layer(NamedTuple):
    node: Node
    rows: Node
    weight: Node
    bias: Node | None


@graph_pass(stage="post_grad")
def few_rows(graph: Graph) -> int:
    """On a GPU, a linear layer on up to 4 rows gets a Triton kernel. Three that share their input share a launch."""
    groups: dict[object, list[_Layer]] = defaultdict(list)
    for node, call in calls(graph, "mm", "addmm"):
        rows, bias = (call.mat1, call.input) if hasattr(call, "mat1") else (call.input, None)
        weight = _transposed_input(call.mat2)
        if weight and (getattr(call, "alpha", 1), getattr(call, "beta", 1)) == (1, 1) and _fits(node, rows, weight):
            view = arguments(rows, "view", "reshape")
            groups[view.input if view else rows, value(rows).shape].append(_Layer(node, rows, weight, bias))
    for group in groups.values():
        for start in range(0, len(group), _MOST_WEIGHTS):
            _replace_together(group[start : start + _MOST_WEIGHTS])
    return sum(map(len, groups.values()))


def _transposed_input(node: Node) -> Node | None:
    call = arguments(node, "permute")
    return call.input if call and [*call.dims] == [1, 0] and call.input.op == "placeholder" else None


def _fits(node: Node, rows: Node, weight: Node) -> bool:
    x, fake = value(rows), value(weight)
    if x.device.type != "cuda" or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return False
    is_static = all(isinstance(size, int) and size > 0 for size in (*x.shape, *fake.shape))
    return is_static and x.size(0) <= _MOST_ROWS and value(node).dtype == x.dtype and fake.is_contiguous()


def _replace_together(layers: list[_Layer]) -> None:
    first, start = layers[0].node, 0
    # A bias is added before the one rounding.
    dtype = torch.float32 if any(layer.bias for layer in layers) else value(first).dtype
    joined = insert(first, products, layers[0].rows, [layer.weight for layer in layers], dtype)
    for node, _, weight, bias in layers:
        replace(node, _columns, joined, start, value(weight).size(0), bias, value(node).dtype)
        start += value(weight).size(0)


def _columns(joined: Tensor, start: int, count: int, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    part = joined.narrow(1, start, count)
    return (part if bias is None else part + bias).to(dtype)


def products(x: Tensor, weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """`x @ cat(weights).T`, with no copy of the weights."""
    from toolkit.passes.builtin.few_rows_kernel import few_rows_matmul  # it needs Triton
    from toolkit.passes.builtin.launching import configured

    (rows, features), absent = x.shape, _MOST_WEIGHTS - len(weights)
    counts = [weight.size(0) for weight in weights] + [0] * absent
    depth = min(1024, max(256, 1 << (features - 1).bit_length()))
    block, total = math.gcd(4, *counts), sum(counts)
    arguments = dict(
        zip(("first", "second", "third", "N1", "N2", "N3"), [*weights, *[None] * absent, *counts], strict=True)
    )
    sizes = {"M": rows, "K": features, "BLOCK_N": block, "BLOCK_K": depth}
    kernel, outputs = configured(few_rows_matmul, 4, 1), {"out": x.new_empty(rows, total, dtype=dtype)}
    return launched(kernel, [total // block], outputs, x=x.contiguous(), **arguments, **sizes)[0]
