"""e8m0 and e2m1, and the MX quantisers, bit for bit against plain PyTorch."""

import math

import pytest
import torch

import toolkit as tk
from tests.lowering.harness import device_of, each_form, randn, refusal, run
from toolkit import library, ops
from toolkit.benchmarks.language import plain_mxfp8

E8M0, PAIR = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def e2m1_bytes(x):
    """The nearest entry of the table. Even codes are listed first, so they win ties."""
    codes = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = codes[(x.double().abs().clamp(max=6)[..., None] - E2M1[codes]).abs().argmin(-1)]
    nibbles = torch.where(x.isnan(), 0, nearest + 8 * x.signbit())
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()


@tk.define
def conversions(x, scales, pairs):
    casts = [ops.cast(x, E8M0, rounding=mode) for mode in ("nearest", "down", "up")]
    return *casts, ops.pack_e2m1(x[::2], x[1::2]), scales.float(), *ops.unpack_e2m1(pairs)


def as_bits(tensor):
    tensor = tensor.cpu()
    if tensor.dtype in (E8M0, PAIR):
        return tensor.view(torch.uint8)
    return torch.where(tensor.float().isnan(), -1, tensor.float().view(torch.int32))


@each_form
def test_casts_and_quantisers_are_exact(form):
    edges = [2.0**-149, 2.0**-127, 1.2 * 2**-127, 2.0**-126, 2.0**127, 1.7 * 2**127, -0.0, 1e-9, math.inf, math.nan]
    x = torch.cat([torch.arange(-64, 64) / 8, torch.tensor(edges), randn(50, grad=False) * 4])
    every = torch.arange(256, dtype=torch.uint8)
    blocks = randn(6, 64, grad=False) * torch.tensor([1, 1e30, 1e-38, 0, 1, 1])[:, None]
    blocks[4, 3], blocks[4, 40], blocks[5, 0] = math.nan, math.inf, 510
    blocks = blocks.bfloat16()

    def program(x, scales, pairs, blocks):
        return *conversions(x, scales, pairs), *library.quantize_mxfp8(blocks), *library.quantize_mxfp4(blocks)

    args = [each.to(device_of(form)) for each in (x, every, every, blocks)]
    results = run(form, program, args[0], args[1].view(E8M0), args[2].view(PAIR), args[3], dynamic=form != "cpp")

    def codes(exponents, finite):
        return torch.where(finite, exponents.clamp(-127, 127) + 127, 255).byte().view(E8M0)

    logs, signed = x.double().abs().log2(), torch.cat([E2M1, -E2M1])
    groups = blocks.double().unflatten(1, (2, 32))
    scales = codes(groups.abs().amax(2).log2().floor() - 2, groups.isfinite().all(2))
    expected = [
        codes((x.double().abs() * 4 / 3).log2().floor(), x.abs() < 1.5 * 2**127),
        codes(logs.floor(), x.isfinite()),
        codes(logs.ceil(), x.isfinite()),
        e2m1_bytes(x).view(PAIR),
    ]
    expected += [every.view(E8M0).float(), signed[every.long() % 16], signed[every.long() // 16], *plain_mxfp8(blocks)]
    expected += [e2m1_bytes((groups / scales.double()[..., None]).flatten(1)).view(PAIR), scales]
    assert [each.dtype for each in results] == [each.dtype for each in expected]
    torch.testing.assert_close([*map(as_bits, results)], [*map(as_bits, expected)])


def test_stochastic_e2m1_is_unbiased():
    torch.manual_seed(0)
    both = tk.pointwise(lambda x: ops.unpack_e2m1(ops.pack_e2m1(x, -x, rounding="stochastic")))
    low, high = both(torch.full((10_000,), 4.5))
    assert low.unique().tolist() == [4, 6] and abs(low.mean() - 4.5) < 0.04 and abs(high.mean() + 4.5) < 0.04


@pytest.mark.contract
def test_a_quantiser_is_one_kernel():
    x = torch.empty(1024, 8192, dtype=torch.bfloat16, device="meta")
    compilation = tk.inspect(
        lambda x, y: (library.quantize_mxfp8(x), library.quantize_mxfp4(y)), x, x[1:], target="h100"
    )
    assert len(compilation.kernels) == 2 and not compilation.extern_calls


def test_they_work_with_vmap_gradients_and_check():
    x = randn(3, 64)
    data, scales = torch.vmap(library.quantize_mxfp8)(x)
    torch.testing.assert_close([*map(as_bits, (data.detach(), scales))], [*map(as_bits, plain_mxfp8(x.detach()))])
    scaled = tk.pointwise(lambda x: (x * ops.cast(x, E8M0).float(), ops.cast(x, E8M0)))
    assert torch.equal(torch.autograd.grad(scaled(x)[0].sum(), x)[0], x.detach().to(E8M0).float())
    data, scales = library.quantize_mxfp4(x)
    tk.check(library.quantize_mxfp4, x.detach(), vary=(), forms=("eager", "gpu"), target="h100").assert_ok()
    dequantize = tk.pointwise(lambda pair, scale: ops.unpack_e2m1(pair)[0] * scale.float())
    report = tk.check(dequantize, data[:, :2], scales, vary=("sizes", "layouts"), forms="eager")
    assert report.ok and set(report.table()["eager"]) == {"ok"}


def test_what_has_no_meaning_is_refused():
    x = torch.ones(4)
    assert "ops.pack_e2m1" in refusal(lambda: tk.pointwise(lambda x: x.to(PAIR))(x))
    assert "ops.cast" in refusal(lambda: tk.pointwise(lambda x: x.to(E8M0) * x)(x))
    assert "multiple of 32" in refusal(lambda: library.quantize_mxfp8(x))
