"""The GPU's fused attention ops in plain ones: for a host that lacks them, and for float64, which they refuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit._seam.fake_gpu import dispatch
from toolkit._seam.tensors import map_tensors

aten = torch.ops.aten
OPS = {
    getattr(aten, f"_scaled_dot_product_{backend}_attention{direction}").default
    for backend in ("flash", "efficient", "cudnn")
    for direction in ("", "_backward")
}


def compute(given: dict[str, Any], dtype: torch.dtype, uniform: Callable[[tuple[int, ...]], Tensor]) -> list[Tensor]:
    """From an op's named arguments: the output and logsumexp, or the gradients of query, key, value and any bias.

    `uniform(shape)` gives the random numbers of dropout.
    """
    query, bias, p = given["query"], given.get("attn_bias"), given.get("dropout_p", 0.0)
    grad = next((given[name] for name in ("grad_out", "grad_out_") if name in given), None)
    shape = (*query.shape[:3], given["key"].size(2))
    scale = query.size(-1) ** -0.5 if given.get("scale") is None else given["scale"]
    kept = uniform(shape) > p if p else None
    wants_bias = given.get("grad_input_mask", [False])[-1]

    def one(row: int) -> list[Tensor]:  # the scores of a whole batch would take more memory than the model
        q, k, v = (given[name][row].to(dtype) for name in ("query", "key", "value"))
        groups = k.size(0), v.size(0)
        k, v = (t.repeat_interleave(q.size(0) // t.size(0), 0) for t in (k, v))
        scores = q @ k.mT * scale
        if bias is not None:
            scores += bias.expand(shape)[row]
        if given.get("is_causal"):
            scores.masked_fill_(torch.ones(shape[2:], dtype=torch.bool, device=q.device).triu(1), -torch.inf)
        weights = aten._safe_softmax(scores, -1)
        dropout = 1 if kept is None else kept[row].to(dtype) / (1 - p)
        if grad is None:
            return [(weights * dropout) @ v, scores.logsumexp(-1)]
        by_weight = grad[row].to(dtype) @ v.mT * dropout
        by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True))
        by_head = by_score.mT @ q * scale, (weights * dropout).mT @ grad[row].to(dtype)
        shared = (t.unflatten(0, (n, -1)).sum(1) for t, n in zip(by_head, groups, strict=True))
        return [by_score @ k * scale, *shared, *[by_score] * wants_bias]

    return [torch.stack(parts) for parts in zip(*map(one, range(shape[0])), strict=True)]


def on_host(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any of `OPS`, in float32 and in the layouts that the GPU returns. Dropout's seed is from the CPU's generator."""
    given = dispatch.named_arguments(op, args, kwargs)
    if given["query"].is_meta:
        return op(*args, **kwargs)
    like = op(*map_tensors(lambda t: t.to("meta"), args), **kwargs)
    outputs = map_tensors(lambda t: dispatch.same_layout(t, "cpu").zero_(), list(like))
    is_forward = "philox_seed" not in given

    def uniform(shape: tuple[int, ...]) -> Tensor:
        seed = (outputs[2 if len(outputs) == 4 else 6] if is_forward else given["philox_seed"]).view(torch.int64)
        if is_forward:
            seed.random_()
        return torch.rand(shape, generator=torch.Generator().manual_seed(int(seed.flatten()[0])))

    values = compute(given, torch.float32, uniform)
    if is_forward:
        outputs[0].copy_(values[0])
        if outputs[1] is not None and outputs[1].numel():  # one backend pads its rows, and one adds a dimension
            outputs[1].flatten(2)[..., : values[1].size(2)] = values[1]
    else:
        for output, value in zip(outputs, values, strict=False):
            output.copy_(value)
    return tuple(outputs)
