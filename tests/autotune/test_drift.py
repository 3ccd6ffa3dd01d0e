"""The check of a whole function lets rounding through, however a model amplifies it, and stops faults."""

import math

import pytest
import torch

from toolkit.autotune.select.final_comparison import Drift
from toolkit.compiler.state import SavedState
from toolkit.numerics.closeness import WHOLE_FUNCTION_DIFFERENCE

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def judge_of(fn, *tensors):
    state = SavedState()
    state.keep(tensors)

    def nudged():
        state.nudge(torch.device("cpu"))
        results = fn()
        state.restore()
        return dict(enumerate(results))

    drift = Drift(lambda: dict(enumerate(fn())), nudged)
    return lambda results: drift.judge(dict(enumerate(results)))


@pytest.fixture(scope="module")
def network():
    """Gives the loss and gradients of twelve bf16 layers with batch statistics, whose variances are scaled."""
    torch.manual_seed(0)
    x, weights = torch.randn(256, 64).bfloat16(), [torch.randn(64, 64).bfloat16().requires_grad_() for _ in range(12)]

    def step(scale=1):
        hidden = x
        for weight in weights:
            wide = (hidden @ weight).float()
            hidden = (wide - wide.mean(0)) * (wide.var(0) * scale).rsqrt()
            hidden = hidden.relu().bfloat16()
        loss = hidden.float().square().mean()
        return [loss.detach(), *torch.autograd.grad(loss, weights)]

    return step, judge_of(step, x, *weights)


def test_rounding_that_a_deep_model_amplifies_is_allowed(network):
    step, judge = network
    move = judge(step(1 + 2**-16))
    assert move.allowed and move.difference > WHOLE_FUNCTION_DIFFERENCE and move.rounding > WHOLE_FUNCTION_DIFFERENCE


@pytest.mark.parametrize(("place", "factor"), [(0, 1.2), (1, -1), (1, math.nan), (-1, 0)])
def test_a_fault_in_one_result_of_that_model_is_not(network, place, factor):
    step, judge = network
    results = step()
    results[place] = results[place] * factor
    assert not judge(results).allowed


def test_a_steady_function_gets_a_tenth_and_is_nudged_only_past_that():
    x, calls = torch.randn(100), []
    judge = judge_of(lambda: calls.append(1) or [x.sin()], x)
    move = judge([x.sin() * 1.05])
    assert move.allowed and move.difference == pytest.approx(0.05, rel=1e-3) and len(calls) == 2
    assert not judge([x.sin() * 1.2]).allowed and len(calls) == 3
    assert not judge([]).allowed and not judge([x.sin()[:50]]).allowed


def test_a_result_that_a_nudge_lifts_from_zero_excuses_nothing():
    x = torch.randn(100)
    before = x.clone()
    assert not judge_of(lambda: [x - before], x)([torch.ones(100)]).allowed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_nudge_is_one_step_spares_whole_numbers_and_is_undone(device, dtype):
    values = torch.tensor([1.5, -1.5, 3, 0, -math.inf, 1.5], dtype=dtype, device=device, requires_grad=True)
    indices, before, state = torch.arange(3, device=device), values.detach().clone(), SavedState()
    squares = values.square()
    state.keep([values[:5].expand(2, 5), indices])
    state.nudge(torch.device(device))
    step = torch.finfo(dtype).eps
    assert values.tolist() == [1.5 - step, -1.5 + step, 3, 0, -math.inf, 1.5] and indices.tolist() == [0, 1, 2]
    state.restore()
    assert torch.equal(torch.autograd.grad(squares.sum(), values)[0], 2 * before)


@pytest.mark.parametrize(("dtype", "added", "allowed"), [(torch.bfloat16, 0, True), (torch.float32, 0.5, False)])
def test_a_gradient_that_is_zero_in_theory_may_hold_any_rounding(dtype, added, allowed):
    torch.manual_seed(0)
    q, k, v, bias = leaves = [torch.randn(size, 16, requires_grad=True) for size in (64, 64, 64, 1)]

    def step(dtype=torch.float32):
        scores = (q.to(dtype) @ (k + bias).to(dtype).T) / 4
        return [*torch.autograd.grad((scores.softmax(-1) @ v.to(dtype)).float().square().sum(), leaves)]

    results = step(dtype)
    results[-1] = results[-1] / 8 + added
    move = judge_of(step, *leaves)(results)
    assert move.allowed == allowed and move.difference > 100
