"""Tuning a whole step on a GPU: passes, CUDA graphs, a memory limit, and the tuner's own memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolkit as tk
from toolkit import passes
from toolkit.numerics.distances import relative_difference

pytestmark = pytest.mark.gpu
QUICK = {"budget_s": 3, "trials": 3, "variants": False, "store": False, "progress": False}


class Model(nn.Module):
    """Attention behind a constant mask, and a head with an odd number of classes."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 768) for _ in range(4))
        self.head = nn.Linear(256, 20_001)

    def forward(self, x, labels):
        mask = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).tril()
        for layer in self.layers:
            q, k, v = layer(F.layer_norm(x, (256,))).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
            x = x + F.gelu(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten())


def step(batch=16, length=1024):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return Model().bfloat16(), torch.randn(batch, length, 256).bfloat16(), torch.randint(20_001, (batch, length))


def gradients(fn, model, *args):
    return [torch.cat([each.flatten() for each in torch.autograd.grad(fn(*args), list(model.parameters()))])]


def assert_as_accurate_as_eager(fast, model, x, labels):
    wide = copy.deepcopy(model).double()
    exact = gradients(wide, wide, x.double(), labels)
    errors = [relative_difference(gradients(fn, model, x, labels), exact) for fn in (fast, fast, fast, model)]
    assert max(errors[:3]) <= 1.5 * errors[3]


def test_passes_are_checked_and_a_wrong_one_is_left_out(tmp_path):
    @passes.graph_pass(stage="pre_grad")
    def relu_for_gelu(graph):
        return len([passes.replace(node, torch.relu, call.input) for node, call in passes.calls(graph, "gelu")])

    model, x, labels = step(4)
    before = copy.deepcopy(model.state_dict())
    chosen = ["attention_masks", "pad_matmuls", relu_for_gelu]
    t = tk.tune(model, x, labels, backward=True, passes=chosen, cuda_graphs=True, graph_budget_s=1, **QUICK)
    rows = t.passes.set_index("name")
    assert rows.status["relu_for_gelu"] == "inaccurate" and list(rows.places[chosen[:2]]) == [4, 1]
    assert (rows.error[chosen[:2]] < 0.01).all() and rows.step_ms["cuda_graphs"] > 0 and t.record.clock == "wall"
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    loaded = tk.load(t.save(tmp_path / "t.json")).apply(model)
    assert_as_accurate_as_eager(loaded, model, x, labels)
    assert set(loaded.matches) == set(t.record.passes) and not any(
        "not in" in pin.reason for pin in loaded.pinned().pins
    )


def peak_gb(fn, model, *args):
    gradients(fn, model, *args)
    torch.cuda.reset_peak_memory_stats()
    fn(*args).backward()
    model.zero_grad()
    return torch.cuda.max_memory_allocated() / 1e9


def test_a_memory_limit_holds_for_a_plain_step(monkeypatch):
    model, x, labels = step()
    others_gb = (torch.cuda.memory_allocated() - sum(t.nbytes for t in (x, labels, *model.parameters()))) / 1e9
    default_gb, peaks, reset = peak_gb(torch.compile(model), model, x, labels), [], torch.cuda.reset_peak_memory_stats
    monkeypatch.setattr(
        torch.cuda, "reset_peak_memory_stats", lambda *a: (peaks.append(torch.cuda.max_memory_allocated()), reset(*a))
    )
    limit_gb = 0.7 * (default_gb - others_gb)
    t = tk.tune(
        model,
        x,
        labels,
        backward=True,
        passes=["chunked_loss", "pad_matmuls"],
        memory_gb=limit_gb,
        graph_budget_s=1,
        **QUICK,
    )
    assert max(peaks) / 1e9 < 1.3 * default_gb + 1 and "chunked_loss" in t.record.passes
    assert peak_gb(t.compiled, model, x, labels) - others_gb < limit_gb + 0.1  # cuBLAS's workspaces


def test_a_limit_below_the_weights_is_refused_with_the_lowest_peak():
    x, weight = torch.randn(2, 2048, 2048, device="cuda")
    with pytest.raises(tk.ToolkitError, match=r"lowest peak reached is 0\.0[5-9]"):
        tk.tune(lambda x, w: (x @ w).relu(), x, weight, memory_gb=0.01, **QUICK)
