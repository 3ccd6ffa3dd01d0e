"""tk.check holds small results to their own scale, takes gradients at the example, and takes Inductor's options."""

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from toolkit import ops

EAGER = {"forms": ["eager"]}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def failed(report):
    return [case.name for case in report.failures]


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda x: Function.apply(x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_do_not_pass_for_a_long_softmax(dtype):
    x, softmax = torch.randn(1 << 18).clamp(-0.5, 0.5).to(dtype), lambda x: x.softmax(-1)
    assert not tk.check(lambda x: x * 0, x, reference=softmax, vary=(), **EAGER)
    assert tk.check(lambda x: x.double().log_softmax(-1).exp().to(dtype), x, reference=softmax, vary=(), **EAGER)


def test_each_result_has_its_own_scale_in_every_form():
    op, reference = (lambda x: (x + 1, x * 1.01e-9)), lambda x: (x + 1, x * 1e-9)
    (case,) = tk.check(op, torch.randn(40), reference=reference, vary=()).cases
    assert {verdict.status for verdict in case.verdicts.values()} == {"failed"}
    assert "output 1" in case.note and "for a result this small, atol is" in case.note


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (torch.full((9,), 1e-200, dtype=torch.float64), {}),
        (torch.tensor(1e-7), {}),
        (torch.tensor([1e-7, -torch.inf, torch.nan]), {}),
        (torch.full((9,), 1e-7j), {}),
        (torch.full((9,), 0.05), {"tolerance": (0, 0.1)}),
        (torch.full((9,), 1e-7), {"slack": False}),
    ],
)
def test_zeros_pass_for_no_small_result(x, options):
    zeros = lambda x: torch.where(x.isfinite(), 0, x)
    assert not tk.check(zeros, x, reference=torch.clone, vary=(), **options, **EAGER)


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize("factor", [0, 1, 1.1])
def test_a_small_gradient_is_held_to_its_scale(factor, has_reference):
    forward = lambda x: x.sin() * 1e-9
    op = with_backward(forward, lambda grad, x: grad * x.cos() * 1e-9 * factor)
    report = tk.check(op, torch.randn(30), reference=forward if has_reference else None, vary=["gradients"], **EAGER)
    assert failed(report) == ([] if factor == 1 else ["gradient", "gradient, example"])


def normalized(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


CANCELLING = {
    "a centred sum": (lambda x: x.sum(-1) - x.mean(-1) * x.shape[-1], lambda x: (x - x.mean(-1, keepdim=True)).sum(-1)),
    "a constant": (lambda x: (x.exp() / x.exp().sum(-1, keepdim=True)).sum(-1), lambda x: x.softmax(-1).sum(-1)),
    "an identity": (lambda x: x.sin() ** 2 + x.cos() ** 2 - 1, lambda x: x * 0),
    "a norm of two": (lambda x: normalized(x[:, :2]), lambda x: F.layer_norm(x[:, :2], x[:, :2].shape[1:])),
    "a tail": (lambda x: (x - 4) * (1 + ((x - 4) * 0.5**0.5).erf()) / 2, lambda x: F.gelu(x - 4)),
}


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("case", CANCELLING)
def test_what_is_left_of_a_cancellation_is_no_fault(case, dtype):
    op, reference = CANCELLING[case]
    tk.check(op, torch.randn(3, 7, dtype=dtype), reference=reference, vary=["gradients"], **EAGER).assert_ok()


def test_gradients_are_taken_at_the_examples_own_values():
    @tk.define
    def norm(x):
        return tk.compute(x.shape[:1], lambda i: ops.sqrt(ops.reduce("sum", x.shape[1], lambda k: x[i, k] ** 2)))

    x = torch.cat([torch.zeros(1, 8), torch.randn(3, 8)])
    report = tk.check(norm, x, reference=lambda x: x.norm(dim=1), vary=["gradients"], forms=["eager", "gpu"])
    assert failed(report) == ["gradient, example"] and "is nan, not" in report.failures[0].note
    assert report.failures[0].verdicts["gpu"].status == "failed" and not report.failing_input[0][0].any()


@pytest.mark.parametrize(
    "op", [torch.relu, torch.abs, torch.amax, lambda x: x.clamp(-1, 1), lambda x: x.sort().values, lambda x: x**3]
)
def test_a_kink_in_the_example_is_no_fault(op):
    x = torch.tensor([0.0, 1.0, -1.0, 2.0, 2.0, 2.0, -torch.inf])
    tk.check(op, x, vary=["gradients"], **EAGER).assert_ok()


def test_a_nan_gradient_of_a_smooth_op_is_caught_with_no_reference():
    report = tk.check(lambda x: torch.where(x > 0, x.sqrt(), 0), torch.randn(9), vary=["gradients"], **EAGER)
    assert "gradient, example" in failed(report)


def test_options_reach_the_compiled_forms_and_kwargs_reach_the_op():
    def plant(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    op = lambda x, options: x.sin() * options
    options = {"post_grad_custom_post_pass": plant, "mode": "reduce-overhead"}
    (case,) = tk.check(op, torch.randn(9), options=options, kwargs={"options": 2}, vary=()).cases
    assert [verdict.status for verdict in case.verdicts.values()] == ["ok", "failed", "failed"]
    assert "the output at" in case.verdicts["cpu"].note and "the output at" in case.verdicts["gpu"].note
