"""Sorts, top-k and linear recurrences, and the library's ops that are made of them."""

import math

import pytest
import torch

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn, refusal
from toolkit import library, ops
from toolkit.autotune import rewrites
from toolkit.library import gated_recurrence, rope, topk_router

BF16 = torch.bfloat16


@tk.define
def ranked(x, dim: int, descending: bool = False):
    values, indices = ops.sort(x * 2, dim, descending)
    return values + 1, indices


def plain_ranked(x, dim, descending=False):
    values, indices = (x * 2).sort(dim=dim, descending=descending, stable=True)
    return values + 1, indices


@tk.define
def backwards(gate, x):
    return ops.scan(lambda a, b: (b[0] * a[0], b[1] + b[0] * a[1]), (gate, x), 0, reverse=True)[1]


def with_reference(op, *args):
    return Case(op.name, op, op.reference, args)


@each_form
def test_values_and_gradients(form):
    ties = torch.tensor([[1, math.nan, -math.inf, 1, 0, math.inf, 1]] * 2).requires_grad_()
    gate = lambda *shape, **options: randn(*shape, seed=1, **options).detach().sigmoid().requires_grad_()
    flipped = lambda gate, x: gated_recurrence.reference(gate.flip(0), x.flip(0), 0).flip(0)
    cases = [
        Case("ties", ranked, plain_ranked, (ties, 1, True)),
        Case("bytes by columns", ranked, plain_ranked, ((randn(6, 3) * 9).char(), 0)),
        with_reference(topk_router, randn(5, 12, dtype=BF16), 3),
        with_reference(rope, randn(2, 3, 8, dtype=BF16), randn(3, 8), randn(3, 8, seed=1, grad=False)),
        with_reference(gated_recurrence, gate(2, 7, 3, dtype=BF16), randn(2, 7, 3, dtype=BF16)),
        Case("in reverse", backwards, flipped, (gate(4, 3), randn(4, 3))),
    ]
    check(form, cases[::5] if form == "cpp" else cases)


@pytest.mark.parametrize("form", ["emulated", pytest.param("cuda-compiled", marks=pytest.mark.gpu)])
def test_long_axes_and_dynamic_sizes(form):
    gate = randn(1, 1100, 1, seed=1).detach().sigmoid().requires_grad_()
    cases = [with_reference(gated_recurrence, gate, randn(1, 1100, 3)), with_reference(topk_router, randn(3, 600), 2)]
    check(form, [*cases, with_reference(rope, randn(4, 10), randn(10), randn(10, seed=1))], dynamic=True)


def test_second_derivatives_forward_mode_and_vmap():
    args = [randn(2, 4, 2, dtype=torch.float64, seed=seed) for seed in range(2)]
    for function in (gated_recurrence, lambda a, b: topk_router((a * b).mT, 2)[0]):
        assert torch.autograd.gradcheck(function, args, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, args, fast_mode=True)
    loss = lambda recur: lambda a, b: recur(a, b, 0).square().sum()
    ours, theirs = (torch.vmap(torch.func.grad(loss(f)))(*args) for f in (gated_recurrence, gated_recurrence.reference))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("compile", [lambda f: f, torch.compile(backend="aot_eager")], ids=["eager", "compiled"])
def test_a_result_may_be_changed_in_place_before_the_backward(compile):
    x = randn(2, 5)
    result = compile(tk.define(lambda x: ops.scan("prod", x)))(x)
    ours, theirs = (torch.autograd.grad(each.sum(), x) for each in (result.mul_(3), 3 * x.double().cumprod(-1)))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn])
def test_a_gradient_is_not_taken_from_a_result_that_is_narrower_than_the_inputs(dtype):
    x = randn(2, 5)
    result = tk.define(lambda x: ops.scan("prod", x).to(dtype).float())(x)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (result, x.double().cumprod(-1))))


def meta(*shape, grad=True):
    return torch.empty(shape, dtype=BF16, device="meta", requires_grad=grad)


@pytest.mark.contract
def test_a_recurrence_and_its_gradient_are_one_pass_each():
    compilation = tk.inspect(gated_recurrence, meta(8, 4096, 2048), meta(8, 4096, 2048), target="h100", backward=True)
    assert [kernel.source.count("tl.associative_scan") for kernel in compilation.kernels] == [1, 1]
    assert [(k.source.count("tl.load"), k.source.count("tl.store")) for k in compilation.kernels] == [(2, 2), (3, 2)]


def test_a_recurrence_and_its_gradient_are_right_when_threads_take_runs_of_steps():
    gate, x = randn(1, 150, 20, seed=1).detach().sigmoid().requires_grad_(), randn(1, 150, 20)
    function = gated_recurrence
    settings = {"target": "h100", "backward": True, "options": {"triton.persistent_reductions": False}}
    for kernel in tk.inspect(function, gate, x, **settings).kernels:
        function = rewrites.rebuild(kernel.module, kernel.name, ["scan_in_runs"]).apply(function)
    result = tk.emulate(function, gate, x, **settings)
    expected = gated_recurrence.reference(gate.double(), x.double())
    torch.testing.assert_close(
        (result, gate.grad, x.grad), (expected.float(), *torch.autograd.grad(expected.sum(), (gate, x)))
    )


def test_rope_and_its_gradient_are_one_launch_each_with_wide_accesses():
    tables = [meta(4096, 128, grad=False) for _ in range(2)]
    compilation = tk.inspect(library.rope, meta(4, 32, 4096, 128), *tables, target="h100", backward=True)
    assert len(compilation.kernels) == 2
    for kernel in compilation.kernels:
        assert all(".v4.b32" in line for line in kernel.ptx.splitlines() if "ld.global" in line or "st.global" in line)


def test_a_sort_fuses_with_its_neighbours():
    compilation = tk.inspect(lambda x: ranked(x.sin(), 1)[0].cos(), meta(999, 64), target="h100")
    assert len(compilation.kernels) == 1 and not compilation.extern_calls
    tk.check(topk_router, torch.randn(3, 8), vary=(), forms="gpu", target="h100").assert_ok()
    assert "cannot take 5 of 4" in refusal(lambda: topk_router(torch.ones(4), 5))
    assert "sort" in repr(topk_router.loop_ir(torch.ones(3, 8))).lower()
