"""Swapping ops and subgraphs in an unmodified model."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolkit as tk
from tests.lowering.harness import randn, refusal
from toolkit import library
from toolkit.errors import ToolkitWarning

# Replacements give something else than the original, so that a swap shows in the result.
tripled = tk.pointwise(lambda x: x * 3, name="tripled")


@pytest.fixture(autouse=True)
def fresh_frames():
    torch._dynamo.reset_code_caches()


@pytest.fixture
def no_codegen(monkeypatch):
    """Runs the rewritten graph as it is, which is all that matching needs, and takes no C++ compiler."""
    from torch._inductor import compile_fx

    def rewrite_only(graph, inputs, config_patches=None, **_):
        config_patches["pre_grad_custom_pass"](graph.graph)
        return graph.forward

    monkeypatch.setattr(compile_fx, "compile_fx", rewrite_only)


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation, self.cap = nn.Linear(8, 8), nn.Tanh(), 30.0

    def forward(self, x):
        y = self.linear(x)
        return (y / self.cap).tanh() * self.cap + self.activation(y) / x.shape[0]


@pytest.mark.contract
def test_a_model_with_dynamic_shapes_and_gradients():
    model, capping = Capped(), lambda x: 30.0 * torch.tanh(x / 30.0)
    fast = tk.substitute(model, {torch.tanh: tripled, capping: lambda x: x * 5}, dynamic=True)
    assert "first call" in repr(fast)
    for rows in (3, 5):
        x = randn(rows, 8)
        expected = model.linear(x) * (5 + 3 / rows)
        torch.testing.assert_close(fast(x), expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), list(fast.parameters())) for y in (fast(x), expected)))
    assert fast.matches == {torch.tanh: 1, capping: 1} and "tripled" in fast._repr_html_()
    assert not torch.allclose(model(x), expected) and not hasattr(model, "matches")


def test_a_changed_constant_no_longer_matches(no_codegen):
    model, x = Capped(), randn(3, 8)
    fast = tk.substitute(model, {lambda x: 30.0 * torch.tanh(x / 30.0): tripled}, dynamic=True)
    fast(x)
    model.cap = 20.0
    with pytest.warns(ToolkitWarning, match="matched nothing"):
        torch.testing.assert_close(fast(x), model(x))


def test_inspect_sees_the_swap():
    fast = tk.substitute(nn.Sequential(nn.GELU("tanh")), {lambda x: F.gelu(x, approximate="tanh"): library.gelu_tanh})
    assert "tanh.approx.f32" in tk.inspect(fast, torch.ones(64), target="h100").kernels[0].source


def rms_norm(x):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype)


def scaled(x):
    return x.exp() / x.shape[-1] ** 0.5


def overwritten(x):
    y = x.clone()
    F.relu(y, inplace=True)
    return y


def broken(x):
    y = x.tanh()
    torch._dynamo.graph_break()
    return y.tanh()


SPELLINGS = {
    "a method": (torch.tanh, lambda x: x.tanh(), 1),
    "an ATen op": (torch.ops.aten.tanh.default, lambda x: F.tanh(x), 1),
    "a module": (F.silu, nn.SiLU(), 1),
    "a default argument": (F.gelu, nn.GELU(), 1),
    "in place": (torch.relu, overwritten, 1),
    "across a graph break": (torch.tanh, broken, 2),
    "one of our ops": (library.tanh_approx, lambda x: library.tanh_approx(x), 1),
    "commuted": (lambda x: x * torch.sigmoid(x), lambda x: x.sigmoid().mul(x), 1),
    "a rounded constant": (lambda x: x * 0.7978845608, lambda x: math.sqrt(2 / math.pi) * x, 1),
    "a size": (scaled, scaled, 1),
    "a norm": (rms_norm, lambda x: (torch.mean(x.to(torch.float32) ** 2, [1], True) + 1e-6).rsqrt().type_as(x) * x, 1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("pattern", "model", "count"), SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_match(pattern, model, count, dynamic, no_codegen):
    fast, x = tk.substitute(model, {pattern: tripled}, dynamic=dynamic), randn(3, 8)
    torch.testing.assert_close(fast(x), x * 3**count)
    assert fast.matches == {pattern: count}


def test_a_parameter_may_stand_for_a_number(no_codegen):
    pattern = lambda x, cap: cap * torch.tanh(x / cap)
    fast = tk.substitute(lambda x: 4.0 * torch.tanh(x / 4.0) + 2 * torch.tanh(x / 3), {pattern: lambda x, cap: x * cap})
    x = randn(5)
    torch.testing.assert_close(fast(x), x * 4 + 2 * torch.tanh(x / 3))


def mutating(x):
    y = x.clone()
    gate = y.sigmoid()
    y.add_(1)
    return y * gate


@pytest.mark.parametrize(
    ("pattern", "model", "reason"),
    [
        (torch.tanh, lambda x: x.sin(), "matched nothing"),
        (lambda x: x * x.sigmoid(), lambda x: (x + 1) * x.sigmoid(), "matched nothing"),
        (lambda x: x.exp() * 2, lambda x: x.exp() * 2.001, "matched nothing"),
        (lambda x: x.softmax(-1), lambda x: x.softmax(0), "matched nothing"),
        (F.gelu, nn.GELU("tanh"), "approximate='tanh', which tripled does not take"),
        (lambda x: x * x.sigmoid(), mutating, "an in-place op"),
    ],
)
def test_no_match_is_said(pattern, model, reason, no_codegen):
    fast, x = tk.substitute(model, {pattern: tripled}), randn(3, 8)
    with pytest.warns(ToolkitWarning, match=reason):
        torch.testing.assert_close(fast(x), model(x))
    assert fast.matches == {pattern: 0} and reason in repr(fast)


def test_many_substitutions_and_an_outer_compile_keep_the_swap(no_codegen):
    model, x = lambda x: x.tanh(), torch.ones(2)
    for k in range(12):
        fast = tk.substitute(model, {torch.tanh: lambda x, k=k: x * k})
        assert fast(x)[0] == k
    assert torch.compile(lambda x: fast(x) + 1, backend="eager")(x)[0] == 12


@pytest.mark.parametrize(
    ("swaps", "advice"),
    [
        ({}, "a dict such as"),
        ({nn.Tanh: nn.ReLU}, "a module class to a function"),
        ({lambda x: x if x.sum() > 0 else -x: tripled}, "straight-line"),
        ({lambda x, y: x + y: tripled}, "the same parameters"),
        ({torch.tanh: lambda x: x.sum()}, "where the model has torch.float64[3]"),
        ({torch.tanh: library.tanh_approx}, "is float64"),
    ],
)
def test_what_is_refused(swaps, advice):
    assert advice in refusal(lambda: tk.substitute(lambda x: x.tanh(), swaps)(torch.ones(3, dtype=torch.float64)))


class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(randn(8, seed=int(eps))), eps

    def forward(self, hidden, residual=None):
        hidden = hidden if residual is None else hidden + residual
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + self.eps) * self.weight


@tk.pointwise
def shifted(x, scale, eps: float = 0.0):
    return x * scale + eps


def test_a_module_class_hands_over_its_parameters_and_attributes():
    model, x, forward = nn.Sequential(Norm(1.0), nn.Tanh(), Norm(2.0)), randn(3, 8), Norm.forward
    before, weights = model(x), [*model.parameters()]
    fast = tk.substitute(model, {Norm: shifted, nn.Tanh: torch.sin}, fullgraph=True)
    result, expected = tk.emulate(fast, x, backward=True), (x * weights[0] + 1).sin() * weights[1] + 2
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close([w.grad for w in weights], torch.autograd.grad(expected.sum(), weights))
    assert fast.matches == {Norm: 2, nn.Tanh: 1}
    assert Norm.forward is forward and torch.equal(model(x), before)


@pytest.mark.contract
def test_a_swapped_class_follows_its_modules_and_leaves_other_compilations_alone(no_codegen):
    norm, x = Norm(1.0), randn(3, 8)
    program = lambda x: norm(hidden=x)
    fast = tk.substitute(program, {Norm: shifted})
    for norm.eps in (1.0, 5.0):
        torch.testing.assert_close(fast(x), x * norm.weight + norm.eps)
    torch.testing.assert_close(torch.compile(program, backend="eager")(x), norm(x))


@pytest.mark.parametrize(
    ("replacement", "count", "reason"),
    [
        (lambda x: x, 1, "does not take the module's weight"),
        (lambda x, weight, epsilon: x, 1, "no attribute or further parameter for the epsilon"),
        (lambda x, weight: x, 2, "does not take the module's weight"),
        (lambda x: x, 2, "arguments that <lambda> does not take"),
    ],
)
def test_a_module_that_does_not_fit_is_left(no_codegen, replacement, count, reason):
    norm, args = Norm(1.0), [randn(3, 8)] * count
    with pytest.warns(ToolkitWarning, match=reason):
        torch.testing.assert_close(tk.substitute(norm, {Norm: replacement})(*args), norm(*args))


def add_then_tanh(x, residual):
    total = x + residual
    return total.tanh(), total


def rotations(q, k, angle):
    return q * angle.cos(), k * angle.sin()


def test_patterns_with_several_results(no_codegen):
    def model(x, y, z):
        out, total = add_then_tanh(x, y)
        other = z * total.cos()  # the same call as the pattern's, with no partner of its own
        k = z * out.sin()
        q = y * out.cos()
        q += 1
        return q, k, total, other

    swaps = {add_then_tanh: lambda x, r: (x - r, x * r), rotations: lambda q, k, angle: (q + angle, k)}
    fast, (x, y, z) = tk.substitute(model, swaps), (randn(5, seed=seed) for seed in range(3))
    torch.testing.assert_close(fast(x, y, z), (y + x - y + 1, z, x * y, z * (x * y).cos()))
    assert fast.matches == dict.fromkeys(swaps, 1)


def test_several_results_are_left_where_one_is_needed_early_or_written(no_codegen):
    def early(x, y):
        total = x + y
        return total * 2, total.tanh()

    def in_place(x, y):
        return (x * 2).add_(y).tanh()

    for model, reason in ((early, "used before the last"), (in_place, "in-place op")):
        x, y = randn(5), randn(5, seed=1)
        with pytest.warns(ToolkitWarning, match=reason):
            torch.testing.assert_close(tk.substitute(model, {add_then_tanh: lambda x, r: (x, r)})(x, y), model(x, y))
