"""Random numbers and stochastic rounding: their distributions, their seeds, and the same numbers in every form."""

import math

import pytest
import torch
import triton
import triton.language as tl

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn, refusal
from toolkit import ops
from toolkit.lowering.randomness import philox

COUNT = 20_000


@tk.pointwise
def dropout(x, p: float = 0.5):
    return ops.where(ops.rand() < p, 0, x / (1 - p))


@tk.define
def draws(x):
    per_row = tk.compute(x.shape[0], lambda i: ops.rand())
    return ops.rand(x.shape), ops.randn(x.shape), ops.randint(-3, 7, x.shape), x * per_row[:, None]


@tk.pointwise
def rounded(x, dtype: torch.dtype):
    return ops.cast(x, dtype, rounding="stochastic")


@pytest.mark.contract
def test_the_generator_is_tritons_philox():
    @triton.jit
    def words(seed, counters, out):
        i = tl.arange(0, 4)
        a, b, c, d = tl.randint4x(tl.load(seed), tl.load(counters + i))
        tl.store(out + i, a.to(tl.uint32))
        tl.store(out + 4 + i, b.to(tl.uint32))
        tl.store(out + 8 + i, c.to(tl.uint32))
        tl.store(out + 12 + i, d.to(tl.uint32))

    seed, counters, out = torch.tensor(-(3**39)), torch.tensor([0, 1, 2**32 + 5, 2**62]), torch.zeros(4, 4).long()
    tk.emulate(words, seed, counters, out, grid=(1,))
    assert torch.equal(torch.stack(philox(seed, counters)), out)
    # The known answer for a key and a counter of zeros, from the generator's authors.
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@each_form
def test_one_seed_gives_the_same_numbers_in_every_form_and_in_the_backward(form):
    zeros = torch.zeros(5, 30)
    kept, (*numbers, scale) = dropout(zeros + 1, rng_seed=3), draws(zeros + 1, rng_seed=2**40)
    x = randn(5, 30, grad=False)
    casts = lambda x: [rounded(x, dtype, rng_seed=1).float() for dtype in (torch.bfloat16, torch.float8_e4m3fn)]
    cases = [
        Case("dropout", lambda x: dropout(x.t(), rng_seed=3), lambda x: x.t() * kept, (randn(30, 5),)),
        Case(
            "draws", lambda x: draws(x, rng_seed=2**40), lambda x: (*numbers, x * scale), (randn(5, 30),), widen=False
        ),
        Case("rounding", casts, casts, (x,), widen=False),
    ]
    check(form, cases[:1] if form == "cpp" else cases, dynamic=form != "cpp")  # C++ is slow to compile the generator


def test_a_thread_runs_the_generator_once_for_two_elements_and_shares_no_memory():
    three = tk.pointwise(lambda x: tuple(ops.cast(x * k, torch.bfloat16, rounding="stochastic") for k in (1, 3, 5)))
    x, seed = torch.empty(4096, 768, device="meta"), torch.empty((), dtype=torch.int64, device="meta")
    [kernel] = tk.inspect(lambda x, seed: three(x, rng_seed=seed), x, seed, target="h100").kernels
    elements = kernel.config["XBLOCK"] // (32 * kernel.config["num_warps"])
    assert kernel.ptx.count("mul.wide.u32 p") == 10 * elements // 2 and "st.shared" not in kernel.ptx
    assert "tl.randint4x" in tk.inspect(three, x, target="mi300x").kernels[-1].source
    torch.manual_seed(0)
    results = torch.stack([each.double() for each in three(torch.full((COUNT,), 1.001))])
    correlations = torch.stack([*results, *results.roll(1, 1)]).corrcoef()
    assert (correlations - torch.eye(6)).abs().max() < 4.5 / math.sqrt(COUNT)


def test_the_distributions():
    torch.manual_seed(0)
    uniform, normal, integers, _ = (each.flatten().double() for each in draws(torch.ones(200, COUNT // 200)))
    ranks = (torch.arange(COUNT) + 0.5) / COUNT
    for quantiles in (uniform, torch.special.ndtr(normal)):  # Kolmogorov and Smirnov's test, at a level of 0.001
        assert (quantiles.sort().values - ranks).abs().max() < 1.95 / math.sqrt(COUNT)
    counts = (integers + 3).long().bincount()
    assert len(counts) == 10 and ((counts - COUNT / 10) ** 2 / (COUNT / 10)).sum() < 27.9  # chi-squared, likewise
    correlations = torch.stack([uniform, uniform.roll(1), uniform.roll(200), normal, integers]).corrcoef()
    assert (correlations - torch.eye(5)).abs().max() < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8])
def test_stochastic_rounding_is_unbiased_and_keeps_what_is_exact(dtype):
    torch.manual_seed(0)
    tiny = torch.finfo(dtype).smallest_normal * 0.3 if dtype.is_floating_point else 0.3
    for value in (1.001, -37.7, tiny):
        results = rounded(torch.full((COUNT,), value), dtype).double()
        low, high = results.unique().tolist()
        assert low < value < high and abs(results.mean() - value) < 4 * (high - low) / 2 / math.sqrt(COUNT)
        assert torch.tensor((low + high) / 2).to(dtype).item() in (low, high)  # they are neighbours
    special = [0.0, -0.0, 1.0, -96.0] + [math.nan, math.inf, -math.inf] * dtype.is_floating_point
    exact = torch.tensor(special).repeat(500)
    torch.testing.assert_close(rounded(exact, dtype).float(), exact.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_numbers_follow_torchs_seed_and_only_a_seed_is_saved(backend):
    twice = torch.compile(lambda x: (dropout(x), dropout(x)), fullgraph=True, backend=backend)
    x, saved = torch.ones(1000, requires_grad=True, device="cuda" if backend == "inductor" else "cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.manual_seed(1)
        first, second = twice(x)
    assert all(t.numel() <= 2 or t.data_ptr() == x.data_ptr() for t in saved)
    assert not torch.equal(first, second) and not torch.equal(first, twice(x)[0])
    torch.manual_seed(1)
    assert torch.equal(first, twice(x)[0])
    assert torch.equal(torch.autograd.grad((first + 3 * second).sum(), x)[0], first + 3 * second)


@pytest.mark.contract
def test_inductor_draws_a_seed_for_each_call_and_keeps_it_for_the_backward():
    x = torch.ones(1000, requires_grad=True)
    first, second = tk.emulate(lambda x: (dropout(x), 3 * dropout(x)), x, backward=True)
    assert not torch.equal(3 * first, second) and torch.equal(x.grad, first + second)


def test_vmap_export_and_check():
    x = torch.ones(2, 100)
    assert torch.equal(*torch.vmap(dropout, randomness="same")(x))
    assert not torch.equal(*torch.vmap(dropout, randomness="different")(x))
    assert torch.equal(torch.func.grad(lambda x: rounded(x, torch.bfloat16).sum())(x), x)

    class Model(torch.nn.Module):
        def forward(self, x):
            return dropout(x)

    exported = torch.export.export(Model(), (x,)).run_decompositions().module()
    assert not torch.equal(exported(x), exported(x))
    tk.check(dropout, x, vary=(), forms=("eager", "gpu"), target="h100").assert_ok()
    assert "toolkit_philox" in repr(dropout.loop_ir(x))


def test_an_op_that_draws_only_sometimes_must_say_so():
    def noisy(x):
        return x + ops.rand() if x.dtype == torch.float16 else x

    x = torch.zeros(9, dtype=torch.float16)
    assert "random=True" in refusal(lambda: tk.pointwise(noisy)(x))
    assert tk.pointwise(noisy, random=True)(x).unique().numel() > 1
    assert "one integer" in refusal(lambda: dropout(x, rng_seed=0.5))
    assert "no integer from 3 up to 3" in refusal(lambda: tk.pointwise(lambda x: ops.randint(3, 3))(x))
    assert "nearest or stochastic" in refusal(lambda: tk.pointwise(lambda x: ops.cast(x, x.dtype, rounding="up"))(x))
