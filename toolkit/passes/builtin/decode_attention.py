"""Attention of a few queries over a cache, where one program for each head leaves most of a GPU idle."""

import torch
from torch import Tensor
from torch.fx import Graph

from toolkit.passes.builtin.attention_calls import has_few_queries, kernels_take, without_repeated_heads
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, number, value

_WIDEST, _MOST_ROWS = 256, 64


@graph_pass(stage="pre_grad")
def decode_attention(graph: Graph) -> int:
    """With up to 8 queries and no gradient, the keys are split among programs, and shared heads are read once."""
    count = 0
    for node, call in calls(graph, "scaled_dot_product_attention"):
        query, dtype, scale = value(call.query), value(node).dtype, number(call.scale)
        if value(node).requires_grad or call.is_causal is not False or number(call.dropout_p) != 0:
            continue
        if not kernels_take(query, value(call.key), value(call.value), dtype, _WIDEST) or not has_few_queries(query):
            continue
        if call.attn_mask is not None and value(call.attn_mask).dtype not in (torch.bool, dtype):
            continue
        key, values = without_repeated_heads(call, node)
        if query.size(1) // value(key).size(1) * query.size(2) <= _MOST_ROWS and (call.scale is None) == (
            scale is None
        ):
            replace(node, split_attention, call.query, key, values, call.attn_mask, scale, dtype)
            count += 1
    return count


def split_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, dtype: torch.dtype
) -> Tensor:
    from toolkit.passes.builtin.attention_launches import attention_in_parts  # it needs Triton

    return attention_in_parts(query.to(dtype), key.to(dtype), value.to(dtype), mask, scale)
