"""`attention_masks`: constant masks go, other masks are laid out for fused kernels, and no mask changes its meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import toolkit as tk
from tests.passes.harness import Traced, assert_same, check, check_accuracy, check_emulated, randn, results
from toolkit import passes

NAME, LOWEST = "attention_masks", torch.finfo(torch.float32).min
attend = F.scaled_dot_product_attention


def qkv(rows=6, columns=6, batch=2, dtype=torch.float64):
    return randn(batch, 3, rows, 8, dtype=dtype), *(randn(batch, 3, columns, 8, dtype=dtype) for _ in "kv")


def with_mask(make):
    return lambda q, k, v: attend(q, k, v, attn_mask=make(q.size(2), k.size(2)), scale=0.3)


def by_positions(rows, columns):
    return torch.arange(columns)[None] <= torch.arange(rows)[:, None]


def window(rows, columns):
    return by_positions(rows, columns) & (torch.arange(columns) > torch.arange(rows)[:, None] - 8)


def filled_in_place(rows, columns):
    mask = torch.zeros(rows, columns, dtype=torch.float64)
    mask.masked_fill_(~by_positions(rows, columns), -math.inf)
    return mask


def changed_through_a_view(rows, columns):
    mask = torch.ones(rows, columns, dtype=torch.bool)
    mask[1:][:, 0] = False
    return mask


def the_call(traced):
    (node,) = traced.graphs[-1].find_nodes(op="call_function", target=attend)
    return passes.arguments(node, "scaled_dot_product_attention")


def packed(rows, columns, restart=None):
    """As transformers tells apart the sequences of a packed row, by where the positions do not go up by one."""
    positions = torch.arange(rows + columns)[None].expand(2, -1)
    positions = positions if restart is None else positions % restart
    sequence = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    batch, row, column = torch.arange(2)[:, None, None, None], torch.arange(rows)[:, None], torch.arange(columns)
    return row.new_ones((), dtype=torch.bool) & (column <= row) & (sequence[batch, row] == sequence[batch, column])


CONSTANT = {
    "packed": (packed, True),
    "tril": (lambda r, c: torch.ones(r, c, dtype=torch.bool).tril(), True),
    "positions": (lambda r, c: by_positions(r, c).expand(2, 1, r, c), True),
    "additive": (lambda r, c: torch.where(by_positions(r, c), 0.0, LOWEST).double(), True),
    "triu": (lambda r, c: torch.full((r, c), -math.inf, dtype=torch.float64).triu(1), True),
    "all true": (lambda r, c: (torch.arange(r) >= 0)[:, None].expand(2, 1, r, c), False),
    "zeros": (lambda r, c: torch.zeros(1, 3, r, c, dtype=torch.float64), False),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("make", "is_causal"), CONSTANT.values(), ids=CONSTANT)
def test_a_constant_mask_goes(make, is_causal, dynamic):
    call = the_call(check(NAME, with_mask(make), *qkv(6, 9), dynamic=dynamic, then=qkv(13, 11) if dynamic else None))
    assert (call.attn_mask, call.is_causal) == (None, is_causal)


def test_writes_to_a_constant_count():
    assert the_call(check(NAME, with_mask(filled_in_place), *qkv())).is_causal
    check(NAME, with_mask(changed_through_a_view), *qkv(), matches=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda r, c: torch.ones(r, c, dtype=torch.bool).tril(c - r),  # aligned at the bottom right
        lambda r, c: torch.ones(r, c, dtype=torch.bool).tril(-1),
        lambda r, c: packed(r, c, restart=4),
        lambda r, c: torch.ones(r, c, dtype=torch.float64).tril(),  # a bias of one hides nothing
        lambda r, c: torch.where(by_positions(r, c), 0.0, -20.0).double(),
        lambda r, c: torch.stack([by_positions(r, c), torch.ones(r, c, dtype=torch.bool)])[:, None],
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_other_constants_stay(make, dynamic):
    check(NAME, with_mask(make), *qkv(6, 9), matches=0, dynamic=dynamic)


def test_a_window_is_causal_only_while_the_sizes_are_fixed():
    check(NAME, with_mask(window), *qkv())
    check(NAME, with_mask(window), *qkv(), matches=0, dynamic=True, then=qkv(20, 20))


def test_a_mask_that_is_all_ones_in_the_example_stays_a_mask():
    ones = torch.ones(2, 1, 6, 6, dtype=torch.bool)
    check(NAME, attend, *qkv(), ones, matches=0, then=(*qkv(), torch.rand(2, 1, 6, 6) < 0.7))
    random = Traced(with_mask(lambda r, c: torch.rand(r, c) < 2), [NAME])
    random.call(*qkv())
    assert random.matches == 0


def test_a_write_after_one_call_reaches_the_next():
    def twice(q, k, v):
        mask = torch.ones(6, 6, dtype=torch.bool)
        first = attend(q, k, v, mask)
        mask[:, 0] = False
        return first, attend(q, k, v, mask)

    check(NAME, twice, *qkv())


@pytest.mark.parametrize(
    ("kind", "dynamic"), [("bool", True), ("learned", True), ("repeated", False), ("three axes", False)]
)
def test_other_masks_are_laid_out_and_empty_rows_give_zeros(kind, dynamic):
    def arguments(rows, columns):
        seen = torch.rand(2, 1, columns, rows).mT < 0.7
        seen[0, 0, 2] = False
        bias = torch.where(seen.mT, torch.randn(2, 3, columns, rows).double(), -math.inf).mT
        repeated = seen[..., :1].expand(2, 3, rows, columns)
        mask = {"bool": seen, "learned": bias.requires_grad_(), "repeated": repeated, "three axes": bias[0].detach()}
        return *qkv(rows, columns), mask[kind]

    check(
        NAME,
        lambda *args: attend(*args),
        *arguments(6, 9),
        dynamic=dynamic,
        then=arguments(*(7, 5) if dynamic else (6, 9)),
    )


def test_a_row_of_lowest_floats_attends_evenly():
    mask = torch.zeros(2, 1, 6, 6).mT
    mask[0, 0, 1] = mask[1, 0, :, 3] = LOWEST
    q, k, v = qkv(dtype=torch.float32)
    args, traced = (q.detach(), k.detach(), v, mask), Traced(lambda *args: attend(*args), [NAME])
    written_out = lambda q, k, v, mask: (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v
    assert_same(results(traced.call, args), results(written_out, args))
    assert traced.matches == 1


def test_a_bias_behind_a_constant_mask_is_not_repeated_for_each_sequence():
    def relative(q, k, v, table):
        everywhere = (torch.arange(6) >= 0)[:, None].expand(2, 1, 6, 6)
        return attend(q, k, v, torch.where(everywhere, table.permute(2, 0, 1)[None], LOWEST))

    graph = check(NAME, relative, *qkv(), randn(6, 6, 3)).graphs[0]
    assert not graph.find_nodes(op="call_function", target=torch.where)


def test_it_fires_in_a_checkpoint_under_autocast():
    def inner(q, k, v, bias):
        return attend(q, k, v @ torch.eye(8, dtype=v.dtype), by_positions(6, 6)), attend(q, k, v, bias.mT)

    def outer(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(inner, *args, use_reentrant=False)

    check_accuracy(NAME, outer, *qkv(dtype=torch.float32), randn(6, 6, dtype=torch.float32), matches=2)


def test_dropout_keeps_its_rate_and_grouped_heads_their_keys():
    def dropping(q, k, v):
        return attend(q, k[:, :1], v[:, :1], by_positions(6, 6), 0.25, enable_gqa=True)

    traced = Traced(dropping, [NAME])
    traced.call(*qkv())
    assert (the_call(traced).dropout_p, the_call(traced).enable_gqa, traced.matches) == (0.25, True, 1)


def test_a_gpu_then_runs_fused_kernels_that_are_as_accurate():
    def two(q, k, v, seen):
        return attend(q, k, v, by_positions(24, 24).to(q.device)).square(), attend(q, k, v, seen.mT).square()

    seen = torch.rand(2, 1, 24, 24) < 0.7
    seen[0, 0, :, 2] = False
    args = *qkv(24, 24, dtype=torch.bfloat16), seen
    assert check_emulated([NAME], two, *args) == {NAME: 2}
    calls = [call.name for call in tk.inspect(passes.apply(two, [NAME]), *args, target="h100").extern_calls]
    assert len(calls) == 2 and all("scaled_dot_product" in name for name in calls)
