"""Keys and values that a model copies for each head of queries, though the fused kernels can share them."""

import torch.nn.functional as F
from torch.fx import Graph

from toolkit.passes.builtin.attention_calls import kernels_take, mask_of, without_repeated_heads
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, value


@graph_pass(stage="pre_grad")
def grouped_heads(graph: Graph) -> int:
    """Attention that needs no mask but a causal one takes its keys and values unrepeated, with `enable_gqa`."""
    count = 0
    for node, call in calls(graph, "scaled_dot_product_attention"):
        tensors = [value(each) for each in (call.query, call.key, call.value)]
        # Otherwise PyTorch may have no fused kernel for shared heads.
        if any(each.dtype != value(node).dtype for each in tensors):
            continue
        if not kernels_take(*tensors, value(node).dtype, 128):  # type: ignore[call-arg]
            continue
        key, values = without_repeated_heads(call, node)
        mask, is_causal = (None, None) if key is call.key else mask_of(call, node)
        if key is not call.key and mask is None:
            options = {"dropout_p": call.dropout_p, "is_causal": is_causal, "scale": call.scale, "enable_gqa": True}
            replace(node, F.scaled_dot_product_attention, call.query, key, values, **options)
            count += 1
    return count
