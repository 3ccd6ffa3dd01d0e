"""Steps in which nothing is wrong get a clean bill, with errors that are those of float64 and of eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolkit as tk
from tests.accuracy.support import assert_clean
from tests.codegen import handwritten
from toolkit._seam.inductor.watching import buffers
from toolkit.diagnosis import launches, parking, reference


def relative(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


@pytest.mark.contract
def test_rows_are_the_launches_and_errors_are_real():
    def f(x, w):
        return (((x @ w).tanh() * x) @ w).square().sum(1)

    x, w = torch.randn(6, 16).bfloat16().requires_grad_(), torch.randn(16, 16).bfloat16()
    report = tk.accuracy(f, x, w, backward=True)
    assert_clean(report)
    table, compilation = report.table(), report.compilation
    assert len(table) == sum(len(k.launches) for k in compilation.kernels) + len(compilation.extern_calls)
    assert list(dict.fromkeys(table.graph)) == ["forward 0", "backward 0"]
    exact, last = f(x.double(), w.double()), table[table.graph == "forward 0"].iloc[-1]
    assert last.error == pytest.approx(relative(tk.emulate(f, x, w).detach(), exact.detach()), rel=0.02)
    assert last.eager_error == pytest.approx(relative(f(x, w).detach(), exact.detach()), rel=0.02)
    # The backward graph goes on from the forward graph's references.
    assert table.error.iloc[-1] > 1.5 * table.own_error.iloc[-1] > 0
    assert report.kernel(1).name == table.name[1] and x.grad is None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 96)

    def forward(self, ids):
        with torch.autocast(ids.device.type, torch.bfloat16):
            x = F.dropout(self.embed(ids), 0.2)
            q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True).transpose(1, 2).flatten(2)
            return F.cross_entropy((x @ self.embed.weight.T / 8).flatten(0, 1), ids.flatten())


@pytest.mark.contract
def test_attention_and_dropout_under_autocast():
    model, ids = Block(), torch.randint(50, (2, 12))
    state = torch.get_rng_state()
    report = tk.accuracy(model, ids, backward=True)
    assert_clean(report)
    assert report.table().error.max() < 0.1 and torch.get_rng_state().equal(state)


@pytest.mark.contract
def test_every_random_op_gets_the_kernels_numbers():
    def f(x):
        return (
            x + torch.rand_like(x),
            (x * torch.randn_like(x)).sum(1),
            torch.randn_like(x[0]),
            torch.randint_like(x, -5, 999),
        )

    report = tk.accuracy(f, torch.randn(5, 30))
    assert_clean(report)
    assert report.table().own_error.max() < 1e-5


def test_a_draw_of_two_numbers():
    def drop_path(x):
        return x * x.new_empty(len(x), 1).bernoulli_(0.5) + torch.rand_like(x[:, :1])

    assert_clean(tk.accuracy(drop_path, torch.randn(2, 30)))


def convolutional():
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 4, 1)
    return nn.Sequential(*layers).bfloat16(), torch.randn(2, 3, 10, 10).bfloat16()


def test_convolutions_with_running_statistics_and_large_tensors(monkeypatch):
    monkeypatch.setattr(reference, "MOST_IN_FLOAT64", 700)
    monkeypatch.setattr(launches, "_LONG_WAIT", 2)
    monkeypatch.setattr(launches, "park", lambda t: parking.Parked(t) if torch.is_tensor(t) else t)  # as on a GPU
    model, x = convolutional()
    before = copy.deepcopy(model.state_dict())
    report = tk.accuracy(model, x, backward=True)
    assert_clean(report)
    assert report.table().note.str.contains("float32").any()
    assert all(before[name].equal(value) for name, value in model.state_dict().items())


@pytest.mark.contract
def test_mutations_graph_breaks_and_dynamic_sizes():
    def f(cache, at, x):
        cache[at] = x.cumsum(0)
        cache[:, 1:3] *= 2
        y = torch.cat([cache.sin(), x]) * 3
        torch._dynamo.graph_break()
        y[0] = 1
        return y.sort(0).values.t(), y.argmax(1)

    assert_clean(tk.accuracy(f, torch.randn(9, 6), torch.tensor([4, 1, 7]), torch.randn(3, 6), dynamic=True))


def test_a_training_step_with_its_optimizer():
    model = nn.Linear(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=True)

    def train(x):
        loss = model(x).tanh().sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    report = tk.accuracy(train, torch.randn(4, 16))
    assert_clean(report)
    assert "backward 0" in set(report.table().graph)


@pytest.mark.contract
def test_a_pattern_that_leaves_a_lowering_in_the_graph():
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    assert_clean(tk.accuracy(lambda a, b: (a @ b + b @ a).relu(), *torch.randn(2, 32, 32), options=options))


def test_in_this_process_nothing_is_left_changed():
    """target="cpu" takes the path that a GPU takes."""
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()), torch.randn(5, 8)
    before, compile_fx = copy.deepcopy(model.state_dict()), torch._inductor.compile_fx._compile_fx_main
    report = tk.accuracy(model, x, backward=True, target="cpu")
    assert_clean(report)
    assert not report.record.emulated and report.table().name.str.startswith("cpp_").any()
    assert all(before[name].equal(value) for name, value in model.state_dict().items())
    assert model[0].weight.grad is None and torch._inductor.compile_fx._compile_fx_main is compile_fx


def test_attention_dropout_in_the_emulator_has_the_gradient_of_its_mask():
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    q, v = torch.randn(1, 1, 16, 16).half(), torch.eye(16).half()[None, None].requires_grad_()
    with pytest.warns(UserWarning, match="no Triton kernel"):
        weights = tk.emulate(attend, q, v, backward=True)
    plain = (q.double() @ q.double().mT / 4).softmax(-1)
    torch.testing.assert_close(weights.double(), 2 * plain * (weights != 0), atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(v.grad[..., 0], weights.sum(-2), atol=5e-3, rtol=5e-3)
    assert 0.3 < (weights == 0).float().mean() < 0.7


def test_too_much_work_is_refused_before_anything_is_compiled():
    def f(x):
        torch._check(not torch.compiler.is_compiling())
        return x.exp().sum()

    with pytest.raises(tk.ToolkitError, match="smaller batch"):
        tk.accuracy(f, torch.ones(1).expand(10**6, 10**6))


def test_too_many_programs_are_refused_before_they_run():
    def f(x):
        y = torch.empty_like(x)
        handwritten.scale[(len(x),)](x, y, len(x), BLOCK=1)
        return y

    with pytest.raises(tk.ToolkitError, match="1,000,000 programs.*smaller batch"):
        tk.accuracy(f, torch.ones(10**6))


@pytest.mark.parametrize(
    ("args", "settings", "message"),
    [
        ((3,), {}, "needs a function"),
        ((torch.sin, torch.ones(2, device="meta")), {}, "not meta"),
        ((lambda x: x, torch.ones(2)), {"backwards": True}, "fit neither"),
        ((torch.sin, torch.ones(2)), {"max_elements": 0}, "positive"),
        ((torch.sin, torch.ones(2)), {"target": "h1000"}, "h1000"),
        ((torch.sin, torch.ones(2)), {"backward": True}, "no output requires a gradient"),
        ((lambda x: 1, torch.ones(2)), {}, "Nothing reached Inductor"),
    ],
)
def test_bad_input(args, settings, message):
    with pytest.raises(tk.ToolkitError, match=message):
        tk.accuracy(*args, **settings)


@pytest.mark.contract
def test_a_value_that_was_to_be_stored_in_place_and_never_is():
    def norm(x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    def step(x, w, gain):
        n = norm(h := x * w[:8]) * gain
        with torch.autocast(x.device.type, torch.bfloat16):
            y = h + (n @ w) * (n @ w.T) * (n.bfloat16() @ (w * w))
        return norm(y)

    torch.manual_seed(0)
    args = [torch.randn(shape, requires_grad=True) for shape in ((8, 32), (32, 32), (32,))]
    report = tk.accuracy(step, *args, backward=True, target="h100")
    assert_clean(report)


@pytest.mark.contract
def test_no_reference_starts_from_a_buffer_that_was_fused_away(monkeypatch):
    """EfficientNet's backward pass has one that a library seems to read, through a copy in another layout."""
    read = buffers.StoredValue.read

    def surely_read(value, variables):
        found = read(value, variables)
        assert found is not None, value
        return found

    monkeypatch.setattr(buffers.StoredValue, "read", surely_read)
    assert_clean(tk.accuracy(lambda x: x - x.sum(-1, keepdim=True), torch.randn(4, 8)))


def test_a_running_mean_of_zero_is_not_the_error_of_the_step():
    norm = nn.BatchNorm1d(8)
    report = tk.accuracy(lambda x: norm(x - x.mean(0)), torch.randn(24, 8))
    assert_clean(report)
    assert report.table().error.max() > 0.1 and report.record.results[0].error < 1e-5


def test_larger_blocks_give_the_same_results():
    def f(x):
        return x.softmax(-1), x.sum(0), x.t().contiguous() + 1

    assert_clean(tk.accuracy(f, torch.randn(3001, 49)))


def test_dropout_whose_numbers_are_never_stored():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    assert_clean(tk.accuracy(model, torch.randn(2, 8, 16), backward=True))
