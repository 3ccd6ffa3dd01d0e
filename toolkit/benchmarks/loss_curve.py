"""Whether a tuned model trains as the default compilation does, on real text: the manual that comes with Python."""

import copy
import re
import statistics
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.records.benchmark import Figures

_STEPS = 200


def _tokens(device: torch.device) -> Tensor:
    """Words and signs, numbered as they first appear."""
    numbers: dict[str, int] = {}
    words = re.findall(r"\w+|\S", " ".join(topics.values()))
    return torch.tensor([numbers.setdefault(word, len(numbers)) for word in words], device=device)


def _losses(compiled: Any, model: nn.Module, start: dict[str, Any], like: Tensor, seed: int) -> list[float]:
    """Every run has the same weights and batches. The seed is that of dropout."""
    model.load_state_dict(start)
    optimizer, text, losses = torch.optim.AdamW(model.parameters(), 3e-4), _tokens(like.device), []
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    batch, length = like.shape
    firsts = torch.randint(len(text) - length, (_STEPS, batch, 1), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    for places in firsts.to(like.device) + torch.arange(length, device=like.device):
        torch.compiler.cudagraph_mark_step_begin()
        loss = compiled(text[places], text[places])
        loss.backward()
        losses.append(loss.detach().clone())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
    return torch.stack(losses).tolist()


def _gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def compare(default: Any, tuned: Any, model: nn.Module, ids: Tensor) -> Figures:
    """The mean distance from the default's curve: of the tuned model, and of the default under two other seeds."""
    start = copy.deepcopy(model.state_dict())
    first, *others = (_losses(default, model, start, ids, seed) for seed in range(3))
    ours = _losses(tuned, model, start, ids, 0)
    return {
        "first_loss": first[0],
        "last_loss": first[-1],
        "tuned_last_loss": ours[-1],
        "tuned_gap": _gap(ours, first),
        "second_seed_gap": _gap(others[0], first),
        "third_seed_gap": _gap(others[1], first),
    }
