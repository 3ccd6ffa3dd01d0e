"""`scaled_dot_product_attention` on the kernels of attention_kernels.py, with its gradients."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from toolkit._seam.inductor.kernel_calls import launched
from toolkit.passes.builtin import attention_kernels as kernels
from toolkit.passes.builtin import masks
from toolkit.passes.builtin.launching import configured, divided_up

_STEP = 64
_BLOCK = 64  # on an H200, with heads of 64 values, blocks of 128 took longer in sum


class _Attention(NamedTuple):
    scale: float
    dropout: float


def attention_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A float mask has the queries' dtype, and has been through `masks.settle_hidden_rows`."""
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    queries, keys, bias = query.size(2), key.size(2), None
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)]
    if mask is not None and mask.is_floating_point():
        bias = F.pad(mask.expand(-1, -1, -1, keys), (0, -keys % _STEP), value=-math.inf).contiguous()
        # The search for hidden blocks must be cheap beside the attention, and have some to find.
        is_mask = 1 in bias.shape[:2] and not statically_known_true(keys <= 2 * _STEP)
        mask = mask.detach()
        mask = ~(mask.float() - mask.amax(-1, keepdim=True) <= masks.HIDDEN) if is_mask else None
    elif mask is None and (is_causal or not statically_known_true(keys % _STEP == 0)):
        rows, columns = (torch.arange(size, device=query.device) for size in (queries, keys))
        mask = (columns <= rows[:, None] if is_causal else columns >= 0).expand(1, 1, queries, keys)
    if mask is not None:
        mask = masks.without_repeats(mask).expand(-1, -1, queries, keys)
    draws = _draws(query, keys) if dropout_p else [None, None]
    how = _Attention(int(query.size(-1)) ** -0.5 if scale is None else scale, dropout_p)
    return _InBlocks.apply(query, key, value, bias, mask, *draws, how).transpose(1, 2)


def _draws(query: Tensor, keys: Any) -> list[Tensor]:
    """An odd number for each query and each key. Dropout keeps a weight if their product, in 32 bits, is large enough.

    So the choices along any row or column are independent, and each costs one multiplication in any kernel.
    """
    shapes = [(*query.shape[:2], size) for size in (query.size(2), keys)]
    return [torch.randint(-(2**31), 2**31, shape, device=query.device).int() | 1 for shape in shapes]


def _blocks(mask: Tensor | None, block: int) -> dict[str, Any]:
    """A mask as the kernels read it. A compiled training step computes this once for all layers that share the mask."""
    if mask is None:
        return {"bits": None, "spans": None, "mask_b": 0, "mask_h": 0}
    batch, heads, rows, columns = mask.shape
    blocks, steps = divided_up(rows, block), divided_up(columns, _STEP)
    mask = F.pad(mask, (0, steps * _STEP - columns, 0, blocks * block - rows))
    places = torch.arange(32, device=mask.device, dtype=torch.int32)
    bits = (mask.unflatten(3, (2 * steps, 32)).transpose(2, 3).int() << places).sum(-1, dtype=torch.int32).contiguous()
    words, step = bits.view(batch, heads, steps, 2, blocks, block), torch.arange(steps, device=mask.device)[:, None]
    is_seen, is_cut = ((words != each).any(5).any(3) for each in (0, -1))
    first, end = torch.where(is_seen, step, steps).amin(2), torch.where(is_seen, step + 1, 0).amax(2)
    run = torch.where(is_cut, steps, step).amin(2)
    run_end = torch.where(is_cut & (step > run[:, :, None]), step, steps).amin(2)
    spans = torch.stack([first, end, run, run_end], -1).int()
    return {"bits": bits, "spans": spans, "mask_b": 0 if batch == 1 else heads, "mask_h": 0 if heads == 1 else 1}


def _strided(**tensors: Tensor | None) -> dict[str, Any]:
    """Each tensor with its strides, which are zero along an axis that is broadcast."""
    arguments: dict[str, Any] = dict(tensors)
    for name, tensor in tensors.items():
        for axis, letter in enumerate("bhr"):
            arguments[f"{name}_{letter}"] = 0 if tensor is None or tensor.size(axis) == 1 else tensor.stride(axis)
    return arguments


def _widths(query: Tensor, key: Tensor) -> dict[str, int]:
    features = int(query.size(3))
    return {
        "D": features,
        "WIDTH": max(16, triton.next_power_of_2(features)),
        "GROUP": int(query.size(1) // key.size(1)),
    }


def _launch(
    kind: str, inputs: tuple[Any, ...], how: _Attention, outputs: dict[str, Tensor], **more: Any
) -> list[Tensor]:
    query, key, value, bias, mask, factors, draws = inputs
    (batch, heads, queries, _), keys, widths = query.shape, key.size(2), _widths(query, key)
    length, mask = (keys, None if mask is None else mask.mT) if kind == "key_gradient" else (queries, mask)
    threshold = min(round(how.dropout * 2**32), 2**32 - 1) - 2**31
    arguments = {**_strided(q=query, k=key, v=value, bias=bias), **_blocks(mask, _BLOCK), **widths, **more}
    arguments |= {"factors": factors, "draws": draws, "heads": heads, "queries": queries, "keys": keys}
    arguments |= {"SCALE": how.scale, "KEPT": 1.0 - how.dropout, "THRESHOLD": threshold, "BLOCK": _BLOCK}
    arguments["IS_EVEN"] = all(statically_known_true(size % max(_BLOCK, _STEP) == 0) for size in (queries, keys))
    kernel = configured(getattr(kernels, f"attention_{kind}"), 4, 3 if widths["WIDTH"] == 64 else 2)
    return launched(kernel, [batch * heads * divided_up(length, _BLOCK)], outputs, **arguments)


def _by_row(query: Tensor, rows: Any) -> Tensor:
    return query.new_empty(query.size(0), rows, query.size(1), query.size(3))


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, inputs, ctx.how = inputs[0], inputs[:-1], inputs[-1]
        outputs = {
            "out": _by_row(query, query.size(2)),
            "log_sums": query.new_empty(query.shape[:3], dtype=torch.float32),
        }
        out, log_sums = _launch("forward", inputs, ctx.how, outputs)
        ctx.save_for_backward(out, log_sums, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        out, log_sums, *inputs = ctx.saved_tensors
        (query, key, _, bias, mask), by_bias = inputs[:5], None
        shared = {**_strided(g=gradient.contiguous().transpose(1, 2)), "log_sums": log_sums}
        outputs = {"by_query": _by_row(query, query.size(2)), "means": torch.empty_like(log_sums)}
        if ctx.needs_input_grad[3]:
            outputs["by_score"] = query.new_empty(*query.shape[:3], bias.size(3))
        by_query, means, *by_score = _launch(
            "query_gradient", (*inputs,), ctx.how, outputs, out=out, by_score=None, **shared
        )
        if by_score:
            # Nothing has been written in a block that was skipped.
            terms, extra = by_score[0], bias.size(3) - key.size(2)
            terms = terms if mask is None else torch.where(F.pad(mask, (0, extra)), terms, 0)
            by_bias = (terms.float().sum_to_size(bias.shape) / (1 - ctx.how.dropout)).to(bias.dtype)
        outputs = {name: _by_row(query, key.size(2)) for name in ("by_key", "by_value")}
        pair = _launch("key_gradient", (*inputs,), ctx.how, outputs, means=means, **shared)
        if query.size(1) != key.size(1):
            pair = [each.unflatten(2, (key.size(1), -1)).sum(3) for each in pair]
        return *(each.transpose(1, 2) for each in (by_query, *pair)), by_bias, *[None] * 4


def attention_in_parts(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """For a few queries and no gradient: each block of keys gets a program, and their results are then joined."""
    key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (key, value))
    (batch, heads, keys, _), queries, widths = key.shape, int(query.size(2)), _widths(query, key)
    if mask is not None:
        mask = masks.without_repeats(mask)
        mask = masks.for_fused_kernels(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask, keys)
    block = 128 if widths["WIDTH"] <= 64 else 64
    shape = *query.shape[:3], divided_up(keys, block)
    sizes = {"parts": (*shape, widths["D"]), "tops": (*shape, 1), "totals": (*shape, 1)}
    outputs = {name: query.new_empty(size, dtype=torch.float32) for name, size in sizes.items()}
    arguments: dict[str, Any] = {
        **_strided(k=key, v=value, bias=mask),
        **widths,
        "heads": heads,
        "queries": queries,
        "keys": keys,
    }
    arguments |= {"ROWS": max(16, triton.next_power_of_2(widths["GROUP"] * queries)), "BLOCK": block}
    arguments |= {"SCALE": widths["D"] ** -0.5 if scale is None else scale, "q": query.contiguous()}
    kernel = configured(kernels.attention_parts, 4, 1)
    parts, tops, totals = launched(kernel, [batch * heads * shape[3]], outputs, **arguments)
    # At the full width, the three reductions have one shape, and become one kernel.
    tops, totals = tops.expand_as(parts), totals.expand_as(parts)
    weights = torch.where(tops == -math.inf, 0, (tops - tops.amax(3, keepdim=True)).exp())
    total = (weights * totals).sum(3)
    return torch.where(total == 0, 0, (weights * parts).sum(3) / total).to(query.dtype)
