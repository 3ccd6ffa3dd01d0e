"""`block_attention`, `decode_attention`, `grouped_heads` and `few_rows`."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import assert_accurate, check, check_emulated, randn, results
from toolkit.passes.builtin import attention_launches as launches
from toolkit.passes.builtin.block_attention import masked_attention
from toolkit.passes.builtin.decode_attention import split_attention

attend, HALF = F.scaled_dot_product_attention, torch.bfloat16


def qkv(queries, keys, heads=2, shared=2, features=16, grad=True):
    sizes = (heads, queries), (shared, keys), (shared, keys)
    return [randn(2, *size, features, dtype=HALF, grad=grad) for size in sizes]


def repeated(x):
    return x[:, :, None, :, :].expand(-1, -1, 2, -1, -1).reshape(x.size(0), -1, *x.shape[2:])


def padding(keys, *lengths):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None])[:, None, None]


def with_gaps():
    """Hidden blocks at both ends and between whole ones, a block with one key, and rows that see nothing."""
    seen = torch.ones(2, 2, 70, 300, dtype=torch.bool)
    seen[0, 0, :, :64] = seen[0, 1, :, 64:128] = seen[1, 0, :, 129:] = seen[1, 1, 64:] = seen[0, 0, 3] = False
    return seen


def lowest(seen):
    return torch.where(seen, 0, torch.finfo(HALF).min).to(HALF)


CASES = {
    "gaps": lambda: (*qkv(70, 300), with_gaps()),
    "causal padding in whole blocks": lambda: (
        *qkv(256, 256, 2, 1),
        padding(256, 40, 256) & torch.ones(256, 256).tril().bool(),
    ),
    "a bias of -inf": lambda: (*qkv(5, 300), torch.where(with_gaps()[:, :1, :5], 0, -math.inf).to(HALF)),
    "padding as a bias": lambda: (*qkv(20, 200, features=24), lowest(padding(200, 70, 199).flip(-1))),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("emulated_launches")
def test_values_and_gradients_under_a_mask(case):
    args = CASES[case]()
    got = results(lambda *args: masked_attention(*args, HALF, scale=0.3), args)
    assert_accurate(got, lambda *args: attend(*args, scale=0.3, enable_gqa=True), args)


@pytest.mark.parametrize("keys", [70, 200])
@pytest.mark.usefixtures("emulated_launches")
def test_a_learned_bias_gets_its_gradient_also_where_blocks_are_skipped(keys):
    args = *qkv(49, keys), (randn(2, 49, keys, dtype=HALF) + lowest(torch.arange(keys) < 100)).detach().requires_grad_()
    got = results(lambda *args: masked_attention(*args, HALF), args)
    assert_accurate(got, lambda q, k, v, bias: (q @ k.mT / 4 + bias).softmax(-1) @ v, args)


@pytest.mark.usefixtures("emulated_launches")
def test_hidden_blocks_are_never_read():
    q, k, v = qkv(16, 192, grad=False)
    expected = attend(q.double(), k[:, :, :60].double(), v[:, :, :60].double())
    k[:, :, 64:] = v[:, :, 64:] = math.nan
    got = masked_attention(q, k, v, padding(192, 60, 60), HALF)
    torch.testing.assert_close(got.double(), expected, atol=0.01, rtol=0.01)


@pytest.mark.usefixtures("emulated_launches")
def test_all_three_kernels_drop_the_same_weights():
    def seeded(function):
        return lambda *args: (torch.manual_seed(1), function(*args))[1]

    def written_out(q, k, v):
        factors, draws = launches._draws(q, 100)
        is_kept = (factors[..., None] * draws[:, :, None]).double() / 2**32 + 0.5 >= 0.3
        weights = (q @ k.mT / 4).masked_fill(torch.ones(70, 100).triu(1).bool(), -math.inf).softmax(-1)
        return weights * is_kept / 0.7 @ v

    args, ours = qkv(70, 100), lambda *args: masked_attention(*args, None, HALF, dropout_p=0.3, is_causal=True)
    assert_accurate(results(seeded(ours), args), seeded(written_out), args)


@pytest.mark.usefixtures("emulated_launches")
def test_dropout_keeps_its_rate_and_rows_and_columns_do_not_correlate():
    q, v = torch.zeros(4, 4, 128, 128, dtype=HALF), torch.eye(128, dtype=HALF).expand(4, 4, -1, -1)
    weights = masked_attention(q, q, v, None, HALF, dropout_p=0.1).double() * 128
    is_dropped = (weights == 0).double()
    torch.testing.assert_close(weights, (1 - is_dropped) / 0.9, atol=0.01, rtol=0)
    noise = (is_dropped - 0.1) / 0.3
    assert noise.mean().abs() < 4 / math.sqrt(noise.numel())
    for each in (noise, noise.mT):  # these moments are 1 for independent choices
        assert 0.9 < each.sum(-1).square().mean() / 128 < 1.1
        assert 0.95 < (each @ each.mT).triu(1).square().sum() / (16 * 128 * 127 / 2 * 128) < 1.05


def test_a_padded_training_step_under_dynamic_shapes():
    step = lambda q, k, v, seen: attend(q, repeated(k), repeated(v), seen)
    matches = check_emulated(["block_attention"], step, *qkv(20, 70, 2, 1), padding(70, 9, 70), dynamic=True)
    assert matches == {"block_attention": 1}


def test_biased_and_written_out_attention_are_replaced_but_not_narrow_heads_or_float32():
    def several(q, k, v, seen, bias):
        biased = attend(q, k, v, torch.where(seen.expand(2, 1, -1, -1), bias, torch.finfo(HALF).min))
        written = (q @ k.mT / 4).masked_fill(~seen, -1e9).softmax(-1) @ v
        narrow, wide = (attend(*map(change, (q, k, v))) for change in (lambda x: x[..., :8], torch.Tensor.float))
        return biased, written, narrow, wide.to(HALF)

    args = *qkv(20, 20, grad=False), torch.rand(20, 20).tril(-1) > 0.3, randn(1, 2, 20, 20, dtype=HALF, grad=False)
    assert check_emulated(["block_attention"], several, *args) == {"block_attention": 2}


@pytest.mark.parametrize("kind", [None, torch.bool, HALF], ids=str)
@pytest.mark.usefixtures("emulated_launches")
def test_decoding_joins_blocks_of_which_some_or_all_are_hidden(kind):
    seen = with_gaps()[:, :, 2:5].repeat(1, 2, 1, 1)
    mask = {None: None, torch.bool: seen, HALF: torch.where(seen, torch.randn(300), -math.inf).to(HALF)}[kind]
    args = *qkv(3, 300, 4, 2, grad=False), mask
    assert_accurate([split_attention(*args, None, HALF)], lambda *args: attend(*args, enable_gqa=True), args)


def test_decoding_under_dynamic_shapes():
    def step(q, k, v, seen):
        row = attend(q[:, :, :1], repeated(k), repeated(v), seen)
        return row, attend(q, k, v, enable_gqa=True), attend(q[:, :2, :1], k, v, is_causal=True)

    args = *qkv(9, 150, 4, 2, grad=False), padding(150, 100, 150)
    assert check_emulated(["decode_attention"], step, *args, dynamic=True) == {"decode_attention": 1}


def test_linear_layers_on_few_rows_share_launches():
    def step(x, many, a, b, c, d, bias):
        four = [F.linear(x, weight, *rest) for weight, *rest in [(a,), (b, bias), (c,), (d, bias[:1])]]
        return four, F.linear(x[:1, 1] * 2, a), F.linear(many, a), F.linear(x, a * 2), four[1] @ b

    shapes = (1, 3, 1100), (5, 1100), (8, 1100), (6, 1100), (12, 1100), (3, 1100), (6,)
    assert check_emulated(["few_rows"], step, *(randn(*each, dtype=HALF, grad=False) for each in shapes)) == {
        "few_rows": 5
    }


def test_only_repeats_of_each_head_in_turn_are_dropped():
    def several(q, k, v, seen):
        causal = torch.ones(12, 12, dtype=torch.bool, device=q.device).tril()
        tiled = [x[:, None].expand(-1, 2, -1, -1, -1).reshape(2, 4, 12, 16) for x in (k, v)]
        changed = attend(q, repeated(k), repeated(v), causal)
        return changed, attend(q, *tiled), attend(q, repeated(k), tiled[1]), attend(q, repeated(k), repeated(v), seen)

    assert check_emulated(["grouped_heads"], several, *qkv(12, 12, 4, 2), padding(12, 5, 12)) == {"grouped_heads": 1}


def test_nothing_fires_on_the_cpu():
    step = lambda q, k, v, seen: attend(q, repeated(k), repeated(v), seen)
    names = ["block_attention", "decode_attention", "grouped_heads"]
    check(names, step, *qkv(12, 12, 4, 2), padding(12, 5, 12), matches=0)
