"""`fused_attention`: attention that is written out, in its many spellings, and what only looks like it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.passes.harness import Traced, check, check_accuracy, check_emulated, randn

NAME, LOWEST = "fused_attention", torch.finfo(torch.float32).min


def arguments(rows=6, columns=9, dtype=torch.float64, width=8):
    """Queries, keys, values, a learned bias, and a mask that is True where a key is seen."""
    seen = torch.rand(4, 1, rows, columns) < 0.7
    seen[..., 0] = True
    q, k, v = (randn(4, 3, length, width, dtype=dtype) for length in (rows, columns, columns))
    return q, k, v, randn(3, rows, columns, dtype=dtype), seen


def causal(q, k):
    return torch.ones(q.size(-2), k.size(-2), dtype=torch.bool, device=q.device).tril()


def made(scores):
    return torch.nn.Softmax(-1)(scores)


def in_place(q, k, v, bias, seen):
    scores = torch.matmul(q, k.transpose(2, 3))
    scores += bias
    return F.dropout(F.softmax(scores, dim=-1).type_as(scores), 0.5, training=False).matmul(v).mul_(2)


def windows(q, k, v, bias, seen):
    scores = (q * 0.3) @ k.mT + bias
    scores = scores.view(-1, 2, *scores.shape[1:]) + torch.where(seen[:2], 0.0, -100.0)
    return (scores.view(-1, *bias.shape).softmax(-1) @ v).transpose(1, 2).reshape(q.size(0), q.size(2), -1)


def heads_among_batches(q, k, v, bias, seen, axes=(-1,)):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(*axes, *bias.shape)
    weights = scores.masked_fill(~seen.view(*axes, *seen.shape[1:]), -1e9).softmax(-1)
    return torch.bmm(weights.view(-1, *weights.shape[-2:]), v.flatten(0, 1))


def bias_summed_in_place(q, k, v, bias, seen):
    scores, total = q @ k.mT, bias * 2
    total += bias.tanh()
    return (scores + total).softmax(-1) @ v


FUSED = {
    "bias summed in place": bias_summed_in_place,
    "zero added": lambda q, k, v, b, m: (q @ k.mT + 0).softmax(-1) @ v,
    "module made on the way": lambda q, k, v, b, m: made(q @ k.mT + b) @ v,
    "filled from a tensor": lambda q, k, v, b, m: torch.where(m, q @ k.mT, torch.tensor(LOWEST)).softmax(-1) @ v,
    "heads among batches": heads_among_batches,
    "five axes": lambda *args: heads_among_batches(*args, axes=(2, -1)),
    "plain": lambda q, k, v, b, m: (q @ k.mT / math.sqrt(q.size(-1))).softmax(-1) @ v,
    "bias first": lambda q, k, v, b, m: torch.softmax(b + 0.3 * (q @ k.mT), 3) @ v,
    "scaled bias": lambda q, k, v, b, m: ((q @ k.mT + b) * 0.3).softmax(-1) @ v,
    "filled": lambda q, k, v, b, m: ((q @ k.mT).masked_fill(~m, -math.inf) + b).softmax(-1) @ v,
    "where": lambda q, k, v, b, m: torch.where(m, q @ k.mT, -1e9).softmax(-1) @ v,
    "causal": lambda q, k, v, b, m: (q @ k.mT).masked_fill(~causal(q, k), -math.inf).softmax(-1) @ v,
    "three axes": lambda q, k, v, b, m: torch.bmm((torch.bmm(q[0], k[0].mT) + b).softmax(-1), v[0]),
    "einsum": lambda q, k, v, b, m: torch.einsum(
        "bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
    ),
    "baddbmm": lambda q, k, v, b, m: b[:, :1].baddbmm(q[0], k[0].mT, beta=0.5, alpha=0.3).softmax(-1) @ v[0],
    "baddbmm, unread": lambda q, k, v, b, m: (
        torch.baddbmm(b.detach() * math.nan, q[0], k[0].mT, beta=0).softmax(-1) @ v[0]
    ),
    "viewed": lambda q, k, v, b, m: ((q @ k.mT).softmax(-1) @ v).view(-1),
    "in place": in_place,
    "windows": windows,
}


@pytest.mark.parametrize("fn", FUSED.values(), ids=FUSED)
def test_it_fires(fn):
    check(NAME, fn, *arguments())


@pytest.mark.parametrize("name", ["filled", "causal"])
def test_it_fires_under_dynamic_shapes(name):
    check(NAME, FUSED[name], *arguments(), dynamic=True, then=arguments(11, 7))


def test_a_scale_that_is_an_argument_is_guarded():
    fn, (q, k, v, *_) = lambda q, k, v, scale: (q @ k.mT * scale).softmax(-1) @ v, arguments()
    traced = Traced(fn, [NAME], dynamic=True)
    for scale in (0.3, 0.7, -0.5):
        torch.testing.assert_close(traced.call(q, k, v, scale), fn(q, k, v, scale))
    assert traced.matches >= 2


def test_it_fires_inside_a_checkpoint():
    check(NAME, lambda *args: checkpoint(FUSED["filled"], *args, use_reentrant=False), *arguments())


def weights_returned(q, k, v, bias, seen):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def overwritten(q, k, v, bias, seen):
    bias = bias.detach().clone()
    scores = q @ k.mT + bias
    bias.zero_()
    return scores.softmax(-1) @ v


def written_into_the_bias(q, k, v, bias, seen):
    total = bias.expand(4, -1, -1, -1).clone()
    view = total[0]
    total += q @ k.mT
    return total.softmax(-1) @ v, view * 2


def weights_without_gradient(q, k, v, bias, seen):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v


LEFT = {
    "other axis": lambda q, k, v, b, m: (q @ k.mT).softmax(-2) @ v,
    "mild fill": lambda q, k, v, b, m: (q @ k.mT).masked_fill(m, -2.0).softmax(-1) @ v,
    "filled from data": lambda q, k, v, b, m: torch.where(m, q @ k.mT, b.sum() - 1e9).softmax(-1) @ v,
    "weights scaled": lambda q, k, v, b, m: ((q @ k.mT).softmax(-1) * b) @ v,
    "learned scale": lambda q, k, v, b, m: (q @ k.mT * b[0, 0, 0]).softmax(-1) @ v,
    "alpha": lambda q, k, v, b, m: torch.add(b, q @ k.mT, alpha=2).softmax(-1) @ v,
    "baddbmm, negative": lambda q, k, v, b, m: b.baddbmm(q[0], k[0].mT, beta=-1).softmax(-1) @ v[0],
    "baddbmm, last": lambda q, k, v, b, m: q[0].baddbmm((q[0] @ k[0].mT).softmax(-1), v[0]),
    "narrow softmax": lambda q, k, v, b, m: (q @ k.mT).float().softmax(-1).double() @ v,
    "scores broadcast": lambda q, k, v, b, m: (q[:, :1] @ k[:, :1].mT + b).softmax(-1) @ v,
    "cap on the CPU": lambda q, k, v, b, m: (q @ k.mT).tanh().softmax(-1) @ v,
    "vmap": lambda q, k, v, b, m: torch.vmap(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)(q, k, v),
    "weights returned": weights_returned,
    "overwritten": overwritten,
    "written into the bias": written_into_the_bias,
    "no gradient": weights_without_gradient,
}


@pytest.mark.parametrize("fn", LEFT.values(), ids=LEFT)
def test_it_does_not_fire(fn):
    check(NAME, fn, *arguments(), matches=0)


def test_rows_that_hide_every_key_keep_their_values():
    q, k, v, bias, seen = arguments(dtype=torch.float32)
    seen[1, 0, 2] = False
    check(NAME, FUSED["where"], q, k, v, bias, seen)
    added = lambda q, k, v, b, m: (q @ k.mT + torch.where(m, 0.0, LOWEST)).softmax(-1) @ v
    check(NAME, added, q.detach(), k.detach(), v, bias, seen)
    frozen = [each.detach() for each in (q, k, v, bias, seen)]
    assert check(NAME, FUSED["filled"], *frozen).call(*frozen)[1, :, 2].isnan().all()


def test_dropout_keeps_its_rate():
    traced = Traced(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.25) @ v, [NAME])
    weights = traced.call(torch.zeros(4, 4, 64, 16), torch.zeros(4, 4, 16, 16), torch.eye(16).repeat(4, 4, 1, 1))
    assert traced.matches == 1 and (weights == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert weights.max() == pytest.approx(1 / 16 / 0.75)


def test_a_large_float32_bias_loses_nothing_under_autocast():
    def mixed(q, k, v, bias, seen):
        with torch.autocast("cpu", torch.bfloat16):
            return (q @ k.mT * 0.25 + (bias + 300)).softmax(-1) @ v

    check_accuracy(NAME, mixed, *arguments(24, 40, torch.float32))


@pytest.mark.contract
def test_in_the_emulator_a_bias_becomes_sdpa_and_a_soft_cap_flex():
    def three(q, k, v, bias, seen):
        capped = lambda: torch.tanh(q @ k.mT * 0.25 / 3) * 3
        scores = q @ k.mT * 0.25 + bias, capped() + torch.where(causal(q, k), 0, -1e30).to(q.dtype)
        return [(each.softmax(-1) @ v).square() for each in (*scores, capped().masked_fill(~seen, -1e30))]

    q, k, v, bias, seen = arguments(140, 140, torch.bfloat16, width=16)
    seen[0, 0, 5] = False
    args = [each[:1, :1].detach().requires_grad_() for each in (q, k, v)]
    assert check_emulated([NAME], three, *args, bias[:1].detach().requires_grad_(), seen[:1]) == {NAME: 3}
