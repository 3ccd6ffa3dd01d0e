"""Hand-written kernels against eager PyTorch. With a GPU the same tests run on it, which checks their expectations."""

import math

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice

from toolkit.emulator.launching import run_jit

pytestmark = pytest.mark.contract


def on_gpu(kernel, grid, *args, **kwargs):
    moved = [arg.cuda() if torch.is_tensor(arg) else arg for arg in args]
    kernel[grid](*moved, **kwargs)
    for arg, copy in zip(args, moved, strict=True):
        if torch.is_tensor(arg):
            arg.copy_(copy)


@pytest.fixture(params=[run_jit, pytest.param(on_gpu, marks=pytest.mark.gpu)], ids=["emulated", "gpu"])
def launch(request):
    torch.manual_seed(0)
    return request.param


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def apply(a, b, out, n, F: tl.constexpr, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, F(tl.load(a + i, i < n), tl.load(b + i, i < n, 1.0)), i < n)


def mapped(launch, function, a, b=None, dtype=None):
    out = torch.zeros(a.shape, dtype=dtype or a.dtype)
    launch(apply, (triton.cdiv(len(a), 64),), a, a if b is None else b, out, len(a), function)
    return out


@triton.jit
def plus(a, b):
    return a + b


@triton.jit
def first(a, b):
    return a


@triton.jit
def arcsine(a, b):
    return libdevice.asin(a)


@triton.jit
def product(a, b, out, M: tl.constexpr, PRECISION: tl.constexpr):
    at = tl.arange(0, M)[:, None] * M + tl.arange(0, M)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


def test_bf16_adds_as_numbers_not_as_bits(launch):
    assert mapped(launch, plus, torch.tensor([1.5], dtype=torch.bfloat16)).tolist() == [3.0]
    a, b = torch.randn(2, 1000).bfloat16()
    same(mapped(launch, plus, a, b), a + b)


def test_libdevice_gives_a_value(launch):
    assert mapped(launch, arcsine, torch.tensor([0.5])).item() == pytest.approx(math.pi / 6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int8])
def test_dot_gives_the_product(launch, dtype):
    a, b = torch.randint(-7, 8, (2, 32, 32)).to(dtype)
    out = torch.empty(32, 32, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    launch(product, (1,), a, b, out, 32, "ieee" if dtype == torch.float32 else None)
    same(out.double(), a.double() @ b.double())


def test_tf32_dot_drops_the_low_bits(launch):
    a, out = torch.randn(32, 32), torch.empty(32, 32)
    launch(product, (1,), a, torch.eye(32), out, 32, "tf32")
    same(out, (a.view(torch.int32) & -8192).view(torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_round_to_nearest_even_and_fp8_saturates(launch, dtype):
    x = torch.cat([torch.randn(2000) * 10.0 ** torch.randint(-9, 7, (2000,)), torch.arange(600.0)])
    x[:4] = torch.tensor([math.inf, -math.inf, math.nan, -0.0])
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    narrow = mapped(launch, first, x, dtype=dtype)
    same(narrow.float(), x.clamp(-limit, limit).to(dtype).float())
    same(mapped(launch, first, narrow, x, torch.float32), narrow.float())


def test_floats_saturate_into_integers(launch):
    x = torch.tensor([1e20, -1e20, math.nan, -2.7, 2.7])
    assert mapped(launch, first, x, dtype=torch.int32).tolist() == [2**31 - 1, -(2**31), 0, -2, 2]


@triton.jit
def integer_rules(a, b):
    u, v = a.to(tl.uint32), b.to(tl.uint32)
    signed = a // b + a % b * 3 + (a >> 3) + tl.minimum(a, b)
    return signed.to(tl.int64) + (u // v).to(tl.int64) + (u >> 3) + (u < v) + tl.umulhi(u, v) + tl.maximum(u, v)


def test_integers_follow_c(launch):
    a, b = torch.randint(-(2**20), 2**20, (2, 500))
    u, v = a % 2**32, b % 2**32
    high = torch.tensor([x * y >> 32 for x, y in zip(u.tolist(), v.tolist(), strict=True)])
    signed = a.div(b, rounding_mode="trunc") + a.fmod(b) * 3 + (a >> 3) + a.minimum(b)
    expected = signed + u // v + (u >> 3) + (u < v) + high + u.maximum(v)
    same(mapped(launch, integer_rules, a.int(), b.int(), torch.int64), expected)


@triton.jit
def words(a, b):
    return tl.where((a > 0 and not b > 0) or a < -1, min(a, b), max(a, b))


@pytest.mark.filterwarnings("ignore:Logical operators")
def test_python_operators_mean_what_the_compiler_makes_of_them(launch):
    a, b = torch.randn(2, 200)
    same(mapped(launch, words, a, b), torch.where((a > 0) & ~(b > 0) | (a < -1), a.minimum(b), a.maximum(b)))


@triton.jit
def residual(a, b):
    return tl.fma(a, b, -libdevice.mul_rn(a, b))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fma_rounds_once(launch, dtype):
    eps = torch.finfo(dtype).eps
    assert mapped(launch, residual, torch.tensor([1 + eps], dtype=dtype)).item() == eps**2


@triton.jit
def doubled_pairs(a, b):
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $1;", "=r,r,r", [a, b], tl.bfloat16, True, 2)


def test_packed_inline_asm(launch):
    a, b = torch.randn(2, 101).bfloat16()
    same(mapped(launch, doubled_pairs, a, b), (a.double() * b + a).bfloat16())


@triton.jit
def affine(scale1, shift1, scale2, shift2):
    return scale1 * scale2, shift1 * scale2 + shift2


@triton.jit
def larger(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def rows(x, out, N: tl.constexpr):
    i = tl.program_id(0) * 2 * N + tl.arange(0, 2)[:, None] * N + tl.arange(0, N)
    v, step = tl.load(x + i), tl.num_programs(0) * 2 * N
    tl.store(out + i, tl.associative_scan((tl.full(v.shape, 0.5, v.dtype), v), 1, affine)[1])
    tl.store(out + step + i, tl.cumsum(v, 1, reverse=True))
    tl.store(out + 2 * step + i, tl.sort(v, 1))
    tl.store(out + 3 * step + i, v.argmax(1)[:, None] + tl.sum(v) + tl.min(v, 0))
    tl.store(out + 4 * step + i, v.reduce(1, larger, keep_dims=True))
    tl.store(out + 5 * step + i, tl.map_elementwise(larger, v, tl.flip(v, 1)))


def test_reductions_and_scans(launch):
    x, out = torch.randn(3, 2, 16, dtype=torch.float64), torch.empty(6, 3, 2, 16, dtype=torch.float64)
    launch(rows, (3,), x, out, 16)
    lag = torch.arange(16.0) - torch.arange(16.0)[:, None]
    expected = [
        x @ (0.5**lag * (lag >= 0)).double(),
        x.flip(2).cumsum(2).flip(2),
        x.sort(2).values,
        x.argmax(2, keepdim=True) + x.sum((1, 2), keepdim=True) + x.amin(1, keepdim=True),
        x.gather(2, x.abs().argmax(2, keepdim=True)).expand_as(x),
        torch.where(x.abs() > x.flip(2).abs(), x, x.flip(2)),
    ]
    assert_close(out, torch.stack(expected))


@triton.jit
def segments(values, offsets, out, count):
    row = tl.program_id(0)
    if row >= count:
        return
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    tl.atomic_add(out + count, 1.0)
    total = tl.zeros((4,), tl.float32)
    for at in range(start, end, 4):
        lanes: tl.constexpr = 4
        i = at + tl.arange(0, lanes)
        total += tl.load(values + i, i < end, 0)
    while end > 1:
        end //= 2
        total += 0.25
    tl.store(out + row, tl.sum(total) if row % 2 else -tl.sum(total))


def test_programs_that_take_different_paths_each_run_once(launch):
    lengths = [3, 3, 9, 0, 0, 4, 17, 3]
    values, offsets, out = torch.randn(39), torch.tensor([0, *lengths]).cumsum(0), torch.zeros(9)
    launch(segments, (11,), values, offsets, out, 8)
    sums = torch.stack([part.sum() for part in values.split(lengths)]) + offsets[1:].log2().floor()
    assert_close(out, torch.cat([sums * torch.tensor([-1, 1] * 4), torch.tensor([8])]))


@triton.jit
def scatter(bins, x, sums, tops, tickets, counter):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    b, v = tl.load(bins + i), tl.load(x + i)
    tl.atomic_add(sums + b, v, i < 100)
    tl.atomic_max(tops + b, v.to(tl.float32))
    tl.store(tickets + i, tl.atomic_add(counter + b * 0, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_atomics_on_one_address_take_turns(launch, dtype):
    bins, x = torch.randint(5, (128,)), torch.randint(-4, 4, (128,)).to(dtype)
    sums, tops, tickets = torch.zeros(5, dtype=dtype), torch.full((5,), -9.0), torch.zeros(128, dtype=torch.int32)
    launch(scatter, (2,), bins, x, sums, tops, tickets, torch.zeros(1, dtype=torch.int32))
    same(sums, torch.zeros_like(sums).index_add(0, bins[:100], x[:100]))
    same(tops, torch.full((5,), -9.0).scatter_reduce(0, bins, x.float(), "amax"))
    assert sorted(tickets.tolist()) == list(range(128))


@triton.jit
def meet(counter):
    tl.debug_barrier()
    tl.atomic_add(counter, 1)
    while tl.atomic_add(counter, 0) < tl.num_programs(0):
        pass
    tl.debug_barrier()


@triton.jit
def rotate_twice(x, counters):
    me, n = tl.program_id(0), tl.num_programs(0)
    for turn in range(2):
        tl.store(x + (turn + 1) * n + me, tl.load(x + turn * n + (me + 1) % n, volatile=True))
        meet(counters + turn)


def test_programs_can_wait_for_each_other(launch):
    x = torch.arange(15.0).view(3, 5)
    launch(rotate_twice, (5,), x, torch.zeros(2, dtype=torch.int32))
    assert x[2].tolist() == [2, 3, 4, 0, 1]


@triton.jit
def noise(out, seed):
    i = tl.arange(0, 4)
    a, b, c, d = tl.randint4x(seed, i)
    tl.store(out + i, tl.where(i == 0, a, tl.where(i == 1, b, tl.where(i == 2, c, d))))


def test_random_numbers_are_philox(launch):
    def philox(counter, key):
        for _ in range(10):
            left, right = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
            counter = right >> 32 ^ counter[1] ^ key[0], right % 2**32, left >> 32 ^ counter[3] ^ key[1], left % 2**32
            key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
        return counter

    out = torch.zeros(4, dtype=torch.int64)
    launch(noise, (1,), out, 7 << 32 | 5)
    assert (out % 2**32).tolist() == [philox((i, 0, 0, 0), (5, 7))[i] for i in range(4)]


@triton.jit
def tiles(x, out, rows, cols):
    source = tl.make_tensor_descriptor(x, [rows, cols], [cols, 1], [8, 8])
    target = tl.make_tensor_descriptor(out, [rows, cols], [cols, 1], [8, 8])
    at = [tl.program_id(0) * 8, tl.program_id(1) * 8]
    target.store(at, source.load(at) * 2)
    target.atomic_add(at, tl.full((8, 8), 1, tl.float32))


def test_tensor_descriptors_clip_at_the_edges():
    x, out = torch.randn(11, 12), torch.zeros(11, 12)
    run_jit(tiles, (2, 2), x, out, 11, 12)
    same(out, x * 2 + 1)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def describe(out, pair, n, nothing, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    if nothing is None:
        tl.store(out + tl.program_id(0), BLOCK + EVEN + pair[0] * tl.load(pair[1]))


def test_autotuned_kernels_take_their_first_config_or_the_given_one():
    out, grid = torch.zeros(3), lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)
    run_jit(describe, grid, out, (100, torch.tensor(2.0)), 48, None)
    assert out.tolist() == [217, 217, 217]
    run_jit(describe, grid, out, (100, torch.tensor(2.0)), 48, None, BLOCK=32, num_warps=8)
    assert out.tolist() == [232, 232, 217]
