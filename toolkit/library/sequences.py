"""Parts of sequence models: rotary embeddings, a router for experts, and a linear recurrence."""

from typing import Any

import torch

import toolkit as tk
from toolkit import ops


def _rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@tk.define(reference=_rope)
def rope(x: Any, cos: Any, sin: Any) -> Any:
    """Rotates the two halves of the last dimension against each other, as Llama does. `cos` and `sin` broadcast.

    >>> rope(q, cos[:, None], sin[:, None])
    """
    if x.ndim == 0 or x.shape[-1] % 2 or not x.shape[-1:] == cos.shape[-1:] == sin.shape[-1:]:
        raise tk.ToolkitError(
            f"x, cos and sin must end in one even length, not {x.shape}, {cos.shape} and {sin.shape}."
        )
    length = x.shape[-1]
    x, cos, sin = (each.reshape(*each.shape[:-1], 2, length // 2) for each in (x, cos, sin))
    signs = tk.compute((2, 1), lambda half, _: 2 * half - 1)
    rotated = x * cos + x[..., ::-1, :] * signs * sin
    return rotated.reshape(*rotated.shape[:-2], length)


def _router(logits: torch.Tensor, k: int = 2) -> tuple[torch.Tensor, torch.Tensor]:
    scores, experts = logits.sort(stable=True, descending=True)
    return scores[..., :k].softmax(-1), experts[..., :k]


@tk.define(reference=_router)
def topk_router(logits: Any, k: int = 2) -> Any:
    """The softmax over each token's `k` largest logits, and their indices. Of equal logits the earlier one wins.

    >>> weights, experts = topk_router(x @ gate.T, 8)
    """
    scores, experts = ops.topk(logits, k)

    def weight(*at: Any) -> Any:
        top = ops.detach(scores[*at[:-1], 0])
        return ops.exp(scores[at] - top) / sum(ops.exp(scores[*at[:-1], j] - top) for j in range(k))

    return tk.compute(scores.shape, weight), experts


def _recurrence(gate: torch.Tensor, x: torch.Tensor, dim: int = 1) -> torch.Tensor:
    states: list[torch.Tensor] = []
    for keep, new in zip(*(each.unbind(dim) for each in torch.broadcast_tensors(gate, x)), strict=True):
        states.append(keep * states[-1] + new if states else new)
    return torch.stack(states, dim)


@tk.define(reference=_recurrence)
def gated_recurrence(gate: Any, x: Any, dim: int = 1) -> Any:
    """`h[t] = gate[t] * h[t - 1] + x[t]` along `dim`, from zero. The state is kept in float32 or better.

    >>> gated_recurrence(z.sigmoid(), x)  # both (batch, time, channels)
    """
    parts = gate * torch.ones_like(x), x * torch.ones_like(gate)  # of one shape and dtype
    return ops.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), parts, dim)[1]
