"""Masks of `scaled_dot_product_attention` that keep it from its fastest kernels."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from toolkit.passes.builtin import masks
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import insert, replace
from toolkit.passes.reading import arguments, calls, is_undisturbed, value


@graph_pass(stage="pre_grad")
def attention_masks(graph: Graph) -> int:
    """A constant mask becomes `is_causal` or goes. Any other mask gets the strides that fused kernels need."""
    count = 0
    for node, call in calls(graph, "scaled_dot_product_attention"):
        if call.attn_mask is None or call.is_causal is not False:
            continue
        options = {"dropout_p": call.dropout_p, "scale": call.scale, "enable_gqa": call.enable_gqa}
        pattern = masks.pattern_of(call.attn_mask, node, value(call.query).size(-2), value(call.key).size(-2))
        if pattern is not None:
            replace(
                node, F.scaled_dot_product_attention, *_operands(node, call), is_causal=pattern == "causal", **options
            )
        elif value(node).ndim == value(call.query).ndim == value(call.key).ndim == 4 and (
            mask := _mask_to_lay_out(node, call)
        ):
            replace(node, attention_with_dense_mask, *_operands(node, call), mask, **options)
        else:
            continue
        count += 1
    return count


def _operands(node: Node, call: SimpleNamespace) -> list[Node]:
    """Cast as autocast would: inside a checkpoint, the graph does not show an autocast that lies around it."""
    dtype, tensors = value(node).dtype, (call.query, call.key, call.value)
    return [each if value(each).dtype == dtype else insert(node, _cast, each, dtype) for each in tensors]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def _mask_to_lay_out(node: Node, call: SimpleNamespace) -> Node | None:
    mask = call.attn_mask
    if bias := bias_behind(mask, node):
        return bias
    fake = value(mask)
    return mask if fake.ndim not in (2, 4) or fake.stride(-1) != 1 else None


def bias_behind(mask: Node, at: Node) -> Node | None:
    """The bias of `where(all_true, bias, hidden)`. Unlike that result, it need not be repeated for each sequence."""
    where = arguments(mask, "where")
    if where is None or not isinstance(value(getattr(where, "input", None)), Tensor):
        return None
    bias = where.input
    if value(bias).dtype != value(mask).dtype or value(bias).ndim == 0 or not is_undisturbed([mask, at]):
        return None
    return bias if masks.pattern_of(where.condition, mask, None, None) == "full" else None


def attention_with_dense_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention,
    **options: Any,
) -> Tensor:
    """Kernels differ on a row that hides every key, so none of them gets to see one."""
    if torch.is_autocast_enabled(query.device.type) and mask.is_floating_point():
        mask = mask.to(query.dtype)
    if mask.dtype not in (torch.bool, query.dtype):  # fused kernels would need it rounded
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    mask = mask if mask.requires_grad else masks.without_repeats(mask)
    if mask.dtype == torch.bool:
        is_empty = ~mask.any(-1, keepdim=True)
        mask = mask | is_empty
    else:
        query, mask, is_empty = masks.settle_hidden_rows(query, mask, masks.rounding_limit(mask.dtype), if_empty=0.0)
    result = attend(query, key, value, masks.for_fused_kernels(mask, key.size(2)), **options)
    return torch.where(is_empty, 0, result)
