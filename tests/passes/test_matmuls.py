"""`pad_matmuls`, `merge_projections` and `embedding_gradient`."""

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.passes.harness import check, check_emulated, randn
from toolkit import passes


def floats(*shapes, dtype=torch.float32):
    return [randn(*shape, dtype=dtype) for shape in shapes]


PADDED = {
    "linear": (lambda x, w, b: F.linear(x, w, b), (2, 5, 33), (35, 33), (35,)),
    "viewed": (lambda x, w: F.linear(x, w).view(-1), (12, 16), (35, 16)),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w), (35,), (12, 33), (33, 35)),
    "batched": (lambda a, b: (a @ b.mT).softmax(-1), (2, 3, 33, 8), (3, 33, 8)),
}


@pytest.mark.parametrize("case", PADDED.values(), ids=PADDED)
def test_odd_sizes_are_padded(case):
    fn, *shapes = case
    args = floats(*shapes)
    assert check("pad_matmuls", fn, *args).call(*args).is_contiguous()


def test_only_fixed_sizes_are_padded():
    layer = torch.nn.Linear(16, 35)
    check("pad_matmuls", lambda x: layer(x), *floats((12, 16)), dynamic=True, then=floats((9, 16)))
    check("pad_matmuls", lambda a, b: a @ b, *floats((12, 33), (33, 35)), dynamic=True, matches=0)


def test_other_matmuls_are_not_padded():
    def others(x, w, b):
        return x[:, :32] @ w[:32, :32], x[:, :7] @ w[:7, :9], x[0] @ w, x[:4] @ w, torch.addmm(b, x, w, beta=2)

    check("pad_matmuls", others, *floats((12, 33), (33, 35), (35,)), matches=0)


def projections(x, q, k, v, q_bias, k_bias):
    heads = [F.linear(x, *each).view(x.size(0), -1, 2, 4) for each in ((q, q_bias), (k, k_bias), (v, q_bias))]
    return heads[0].sum(1, keepdim=True) * heads[1].sum(1, keepdim=True) * heads[2].flatten().sin().sum()


def projected(length=5, dtype=torch.float64):
    return floats((3, length, 6), (8, 6), (16, 6), (8, 6), (8,), (16,), dtype=dtype)


@pytest.mark.parametrize("dynamic", [False, True])
def test_projections_of_one_input_are_merged(dynamic):
    traced = check("merge_projections", projections, *projected(), dynamic=dynamic, then=projected(7 if dynamic else 5))
    assert not traced.graphs[0].find_nodes(op="call_function", target=F.linear)


def written_between(x, q, k, v, *rest):
    first = F.linear(x, q)
    x.mul_(2)
    return first + F.linear(x, v)


def test_other_projections_stay_apart():
    x, q, k, v, *_ = projected()
    check("merge_projections", projections, *projected(length=2), matches=0)  # too few rows
    check("merge_projections", written_between, *(each.detach() for each in (x, q, k, v)), matches=0)
    check("merge_projections", lambda x, q, v: F.linear(x, q) * F.linear(x, v), x, q, v.detach(), matches=0)
    check("merge_projections", lambda x, q, v: F.linear(x, q) * F.linear(x, v).detach(), x, q, v, matches=0)


def test_a_merged_result_can_be_written_to():
    check("merge_projections", lambda x, q, k, v, *_: F.linear(x, q).sin() * F.linear(x, v).relu_(), *projected())


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_a_small_table_gets_its_gradient(padding):
    fn, dynamic = lambda ids, table: F.embedding(ids, table, padding_idx=padding), padding is None
    first, second = (torch.randint(5, (3, length)) for length in (9, 13 if dynamic else 9))
    check("embedding_gradient", fn, first, randn(5, 4), dynamic=dynamic, then=(second, randn(5, 4)))


def test_other_tables_stay():
    def others(ids, small, large):
        return (
            F.embedding(ids, large),
            F.embedding(ids, small, scale_grad_by_freq=True),
            F.embedding(ids, small.detach()),
        )

    check("embedding_gradient", others, torch.randint(5, (9,)), randn(5, 4), randn(65, 4), matches=0)


def test_all_three_are_as_accurate_in_the_emulator():
    def block(ids, table, gate, up, head):
        x = F.embedding(ids, table)
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), head).tanh()

    names = ["merge_projections", "pad_matmuls", "embedding_gradient"]
    weights = [
        (each.detach() / 4).requires_grad_()
        for each in floats((7, 16), (24, 16), (24, 16), (35, 24), dtype=torch.bfloat16)
    ]
    assert check_emulated(names, block, torch.randint(7, (4, 30)), *weights) == dict.fromkeys(names, 1)


def test_a_gpu_runs_the_attention_backend_that_is_named():
    attend = lambda q, mask: F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, q, q), q, q, mask)
    q, mask = torch.empty(2, 2, 16, 16, dtype=torch.bfloat16), torch.empty(16, 16, dtype=torch.bool)
    fast = passes.apply(attend, ["flash_attention"])
    first, second = (call.name for call in tk.inspect(fast, q, mask, target="h100").extern_calls)
    assert fast.matches == {"flash_attention": 1} and "flash" in first and "flash" not in second
    check(list(passes.ALTERNATIVES), attend, q.double().normal_(), torch.ones_like(mask), matches=0)  # on the CPU


def test_a_large_table_sums_repeated_indices_in_float32():
    lookup = lambda ids, table: F.embedding(ids, table, padding_idx=-2).sin()
    ids, table = torch.tensor([[7, 0, 7, 38], [39, 7, 38, 7]]), randn(40, 6, dtype=torch.bfloat16)
    assert check_emulated(["large_embedding_gradient"], lookup, ids, table, dynamic=True) == {
        "large_embedding_gradient": 1
    }
    others = lambda ids, table: (F.embedding(ids, table.float()), F.embedding(ids.repeat(3, 1), table))
    check("large_embedding_gradient", others, ids, table, matches=0)
