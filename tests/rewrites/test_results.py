"""Every variant that is offered computes what eager PyTorch does in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.rewrites.harness import LOOPED, Case, eager, in_batches
from toolkit.autotune.rewrites.kernel import REWRITES

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INF, NAN = float("inf"), float("nan")
TOLERANCE = {BF16: 1e-2, F16: 1.5e-3, F32: 2e-5}
generator, chance = torch.Generator().manual_seed(0), random.Random(0)


def normal(*shape, dtype=F32):
    return torch.randn(shape, generator=generator).to(dtype)


def logits(length, dtype, gap=0):
    """Eleven rows, which start at every offset from a 16-byte boundary where the length is odd."""
    x = 3 * normal(11, length + gap, dtype=dtype)[:, :length]
    x = torch.empty_strided(x.shape, (length + gap, 1), dtype=dtype).copy_(x)
    x[1] = -INF
    x[2, : length - 1] = -INF
    x[3, 0] = x[4, -1] = NAN
    x[5, length // 2] = INF
    x[6] -= 1000
    x[7, 0] = x[8, -1] = 12
    return x


def softmax(x):
    return x.softmax(-1)


def cross_entropy(x, labels):
    return F.cross_entropy(x.to(torch.promote_types(x.dtype, F32)), labels, reduction="none")


def layer_norm(x, weight):
    return F.layer_norm(x, weight.shape, weight, weight)


def layer_norm_backward(grad, x, weight, mean, rstd):
    return torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, weight, [True] * 3)


def group_norm(groups):
    return lambda x, weight: F.silu(F.group_norm(x, groups, weight, weight))


def channels_last(*shape, dtype=F32):
    return (normal(*shape, dtype=dtype) + 3).contiguous(memory_format=torch.channels_last)


def every_size(dtype):
    sizes = torch.cat([torch.logspace(-4, 2, 500), torch.tensor([0, 0.0625, 80, 90, 6e4, INF, NAN])])
    return torch.cat([sizes, -sizes]).to(dtype)


def normalise_in_place(x):
    return x.div_(x.abs().amax(-1, keepdim=True))


def variance_rows():
    x = normal(6, 333) + torch.tensor([0, 100, 0, 0, 0, 0])[:, None]
    x[2, 5], x[3], x[4, 0] = NAN, 7.0, 1000
    return x


def activations(x):
    return x.tanh(), F.gelu(x, approximate="tanh"), F.gelu(x), x.sigmoid(), F.silu(x), (x / 8).exp()


def small_divisors():
    return normal(4, 128) * torch.tensor([1, 1e-40, 1e36, 0])[:, None]


MIXED = {"triton.mix_order_reduction": True, "triton.mix_order_reduction_non_strict_mode": True}
LABELS = torch.tensor([0, 1, 2, -100, 5, 6, 7, 0, 200, 3, 4])
CASES = {
    "cross_entropy": Case(cross_entropy, (logits(1031, BF16), LABELS), "block_max peel_rows", options=LOOPED),
    "softmax_aligned": Case(softmax, (logits(512, F16),), "one_pass quick_exp", "peel_rows row_pieces", LOOPED),
    "softmax_float32": Case(softmax, (logits(323, F32),), "one_pass row_pieces peel_rows", "quick_exp", LOOPED),
    "softmax_under_pdl": Case(
        softmax, (logits(323, BF16),), "one_pass peel_rows", options=LOOPED | {"triton.enable_pdl": True}
    ),
    "softmax_short": Case(softmax, (logits(100, BF16),), "row_pieces row_reciprocal"),
    "softmax_past_a_power": Case(softmax, (logits(129, F16),), "peel_rows row_pieces"),
    "softmax_of_a_slice": Case(lambda x: x[:, 3:-2].log_softmax(-1), (logits(206, BF16),), "peel_rows"),
    "softmax_padded": Case(softmax, (logits(203, F16, gap=5),), "peel_rows", options=LOOPED),
    "odd_size": Case(lambda x, b: x * b, (normal(7, 331, dtype=BF16), normal(331, dtype=BF16)), "whole_blocks"),
    "odd_size_dynamic": Case(
        lambda x: x * 3, (normal(1025),), "whole_blocks", dynamic=True, more_args=((normal(1024),), (normal(7),))
    ),
    "softmax_dynamic": Case(
        softmax,
        (logits(301, BF16),),
        "peel_rows",
        "one_pass row_pieces",
        LOOPED,
        dynamic=True,
        more_args=tuple((logits(length, BF16),) for length in (2, 7, 8, 9, 15, 17)),
    ),
    "two_widths": Case(
        lambda a, b, w: ((a * b * w).sum(-1), (a + b).amin(-1), (a > 2).any(-1)),
        (normal(9, 203, dtype=BF16), normal(9, 203), normal(203)),
        "peel_rows",
        options=LOOPED,
    ),
    "positions": Case(
        lambda x: (x * torch.arange(x.shape[1], device=x.device)).sum(-1), (normal(9, 131),), "peel_rows"
    ),
    "argmax": Case(lambda x: x.argmax(-1), (normal(9, 203),), unwanted="peel_rows", options=LOOPED),
    "scan": Case(lambda x: x.cumsum(-1), (normal(5, 203),), unwanted="peel_rows one_pass scan_in_runs", options=LOOPED),
    "strided_scans": Case(
        lambda x: (x.cumsum(1), (x > 0).cumsum(1), x.sum(1)), (normal(2, 30, 20),), "scan_in_runs", options=LOOPED
    ),
    "in_place": Case(normalise_in_place, (normal(9, 203),), "one_pass peel_rows", options=LOOPED),
    "layer_norm": Case(layer_norm, (normal(7, 384, dtype=F16), normal(384, dtype=F16)), "one_pass", options=LOOPED),
    "variance": Case(lambda x: torch.var_mean(x, -1), (variance_rows(),), "shared_count prefetch", options=LOOPED),
    "layer_norm_backward": Case(
        layer_norm_backward,
        (normal(70, 192), normal(70, 192), normal(192), normal(70, 1), normal(70, 1)),
        "hoist_loads row_pieces",
        "peel_rows",
        {**MIXED, "split_reductions": True},
    ),
    "group_norm": Case(
        group_norm(4),
        (channels_last(2, 40, 8, 12, dtype=F16), normal(40, dtype=F16)),
        "join_channels quick_sigmoid",
        options=LOOPED,
    ),
    "group_norm_odd": Case(group_norm(6), (channels_last(3, 18, 7, 5), normal(18)), "join_channels", options=LOOPED),
    "bags": Case(
        lambda table, ids: (table[ids].sum(1), table[ids].amax(1)),
        (normal(50, 24), torch.randint(-50, 50, (7, 11), generator=generator)),
        "looped",
    ),
    "group_scales": Case(
        lambda x, s: (x * s[..., None]).sum((1, 2)), (normal(11, 7, 16), normal(11, 7)), "group_loads"
    ),
    "upsample": Case(
        lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), (normal(2, 6, 5, 7, dtype=BF16),), "share_planes"
    ),
    "pool": Case(lambda x: F.avg_pool2d(x, 3, 2, 1), (normal(2, 3, 9, 11),), "share_planes"),
    "odd_planes": Case(lambda x: F.avg_pool2d(x, 3, 2, 1), (normal(1, 3, 9, 11),), unwanted="share_planes"),
    "scale_channels": Case(
        lambda x, s: x * s.abs().rsqrt(), (normal(2, 3, 1536), normal(3, 1)), "uniform_index evict_first"
    ),
    "scatter": Case(
        lambda x, at, y: x.index_add(0, at, y),
        (normal(3, 512), torch.tensor([0, 2, 2, 1]), normal(4, 512)),
        unwanted="uniform_index share_planes",
    ),
    "activations": Case(activations, (every_size(F16),), "quick_tanh quick_erf quick_sigmoid quick_exp"),
    "activations_float32": Case(activations, (normal(999),), unwanted="quick_tanh quick_erf quick_sigmoid quick_exp"),
    "approximate": Case(
        lambda x: (x.tanh(), x.sigmoid(), x.exp() / (x * x + 2)),
        (normal(999),),
        "approx_tanh approx_sigmoid approx_exp approx_divide",
        approximate=True,
    ),
    "small_divisors": Case(lambda x: x / x.abs().amax(-1, keepdim=True), (small_divisors(),), "row_reciprocal"),
    "clamp": Case(lambda x: x.clamp(-1, 20).amax(-1), (logits(64, F32),), "native_max"),
    "transpose": Case(
        lambda x, s: (x.mT * s.abs().rsqrt()).contiguous(), (normal(3, 96, 160), normal(3, 160, 1)), "uniform_index"
    ),
}
for _number in range(4):
    _length, _dtype = 8 * chance.randrange(9, 80) + chance.choice([-1, 1, 2, 4]), chance.choice([BF16, F16, F32])
    _rows = logits(_length, _dtype, gap=chance.choice([0, 3, 8]))
    CASES[f"random_{_number}"] = Case(softmax, (_rows,), "row_reciprocal", options=LOOPED if _number % 2 else {})


@pytest.fixture(scope="module")
def results(request):
    return in_batches(CASES, request, test_variants_equal_eager)


ON_EVERY_TORCH = ("cross_entropy", "softmax_short", "group_norm")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.contract] * (name in ON_EVERY_TORCH)) for name in CASES]
)
def test_variants_equal_eager(results, name):
    case, outcomes = CASES[name], [outcome for outcome in results(name) if outcome.names]
    offered = {step for outcome in outcomes for step in outcome.names}
    assert set(case.wanted.split()) <= offered
    assert not set(case.unwanted.split()) & offered
    assert case.approximate or not any(REWRITES[step].approximate for step in offered)
    for outcome in outcomes:
        for got, expected in zip(outcome.outputs, eager(case, outcome.args), strict=True):
            rtol = TOLERANCE.get(got.dtype, 0)
            # Sums cancel, so some of the error is absolute. Each activation must hold its relative error.
            atol = 2e-7 if name == "activations" else 1e-6 if "softmax" in name else 2e-5 if rtol else 0
            label = f"{outcome.names} with {outcome.config}"
            torch.testing.assert_close(
                got.double(),
                expected.to(got.dtype).double(),
                rtol=rtol,
                atol=atol,
                equal_nan=True,
                msg=lambda message, label=label: f"{label}: {message}",
            )


def test_each_rewrite_has_a_case():
    wanted = {step for case in CASES.values() for step in case.wanted.split()}
    assert wanted == {name for name, rewrite in REWRITES.items() if rewrite.built_in}
