"""On hard data, a variant is as close to eager PyTorch in float64 as Inductor's own kernel, wherever that is sound."""

import pytest
import torch
import torch.nn.functional as F

from tests.rewrites.hard_data import hard_rows
from tests.rewrites.harness import LOOPED, Case, eager, in_batches, run_on_gpu
from toolkit.autotune.rewrites.kernel import REWRITES

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
RTOL = {BF16: 1e-2, F16: 1.5e-3, F32: 4e-5}
ROWS = len(hard_rows(8, F32))
MIXED = {
    "triton.mix_order_reduction": True,
    "triton.mix_order_reduction_non_strict_mode": True,
    "split_reductions": True,
}


def rows(length, dtype=F32):
    return torch.stack(list(hard_rows(length, dtype).values()))


def groups(channels, height, width, dtype=F32):
    """Channels-last images of four groups, each of which holds one row."""
    images = rows(channels * height * width, dtype).view(-1, 4 * channels, height, width)
    return images.contiguous(memory_format=torch.channels_last)


def ramp(*shape):
    return torch.linspace(0.5, 1.5, shape[0]).view(shape)


def layer_norm(x):
    """Eager's float64 kernel rounds the mean of a constant row too, unless the row is moved to zero first."""
    if x.dtype == torch.float64:
        x = x - x[:, :1]
    return F.layer_norm(x, x.shape[1:])


def group_norm(x):
    if x.dtype == torch.float64:
        return layer_norm(x.reshape(ROWS, -1)).view(x.shape)
    return F.group_norm(x, 4)


def normalise_by_hand(x):
    gap = x - x.mean(-1, keepdim=True)
    return gap * (gap.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def layer_norm_backward(grad, x, weight, mean, rstd):
    return torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, weight, [True] * 3)


def activations(x):
    gelus = F.gelu(x, approximate="tanh"), F.gelu(x)
    if x.dtype == torch.float64:  # in the negative tail, eager's 1 + tanh and 1 + erf cancel even in float64
        gelus = x * (1.5957691216057308 * (x + 0.044715 * x**3)).sigmoid(), x / 2 * (-x / 2**0.5).erfc()
    return x.tanh(), *gelus, x.sigmoid(), F.silu(x), (x / 8).exp()


def approximations(x):
    """The divisor stays in the range that `approx_divide` states."""
    return x.tanh(), x.sigmoid(), x.exp(), x / x.abs().clamp(1e-37, 1e37)


def softmax(x):
    return x.softmax(-1)


ELEMENT_BY_ELEMENT = ("activations", "softmax", "divide")  # each result must hold its own relative error
QUICK = "quick_tanh quick_erf quick_sigmoid quick_exp"
CASES = {
    "layer_norm": Case(layer_norm, (rows(1536),), "one_pass row_pieces shared_count prefetch"),
    "layer_norm_odd": Case(layer_norm, (rows(1101, BF16),), "one_pass peel_rows shared_count"),
    "layer_norm_short": Case(layer_norm, (rows(843),), "row_pieces peel_rows"),
    "layer_norm_by_hand": Case(normalise_by_hand, (rows(1700),), "one_pass row_pieces"),
    "variance": Case(lambda x: torch.var_mean(x, -1), (rows(333),), "shared_count", options=LOOPED),
    "variance_dynamic": Case(lambda x: x.var(-1), (rows(300),), "shared_count", options=LOOPED, dynamic=True),
    "group_norm": Case(group_norm, (groups(6, 16, 16),), "join_channels prefetch"),
    "group_norm_odd": Case(group_norm, (groups(3, 7, 5, BF16),), "join_channels", options=LOOPED),
    "softmax": Case(softmax, (rows(323),), "block_max one_pass row_pieces peel_rows row_reciprocal", options=LOOPED),
    "softmax_short": Case(softmax, (rows(100, BF16),), "row_pieces row_reciprocal quick_exp"),
    "log_softmax": Case(lambda x: x.log_softmax(-1), (rows(203, F16),), "block_max peel_rows", options=LOOPED),
    "divide": Case(lambda x: x / x.abs().amax(-1, keepdim=True), (rows(128),), "row_reciprocal native_max"),
    "columns": Case(lambda x: (x.sum(1), x.amax(1), x.amin(1)), (rows(11 * 24).view(-1, 11, 24),), "looped"),
    "strided_scan": Case(lambda x: x.cumsum(1), (rows(30 * 20).view(-1, 30, 20),), "scan_in_runs", options=LOOPED),
    "group_scales": Case(
        lambda x, s: (x * s[..., None]).sum((1, 2)),
        (rows(7 * 16).view(-1, 7, 16), ramp(ROWS * 7).view(ROWS, 7)),
        "group_loads",
    ),
    "layer_norm_backward": Case(
        layer_norm_backward,
        (rows(192), ramp(ROWS * 192).view(ROWS, 192), ramp(192), ramp(ROWS, 1), ramp(ROWS, 1)),
        "hoist_loads row_pieces",
        options=MIXED,
    ),
    "pool": Case(lambda x: F.avg_pool2d(x, 3, 2, 1), (rows(99).view(2, -1, 9, 11),), "share_planes"),
    "scale": Case(lambda x, s: x * s.rsqrt(), (rows(512), ramp(ROWS, 1)), "uniform_index evict_first"),
    "odd_size": Case(lambda x: x.flatten()[:-1] * 3, (rows(33),), "whole_blocks"),
    "activations_bf16": Case(activations, (rows(64, BF16),), QUICK),
    "activations_fp16": Case(activations, (rows(64, F16),), QUICK),
    "approximations": Case(
        approximations, (rows(64),), "approx_tanh approx_sigmoid approx_exp approx_divide", approximate=True
    ),
}


def allowance(name, expected, magnitudes, dtype):
    """The error that rounding explains. Where terms cancel, it follows the size of the terms and not of the result."""
    info = torch.finfo(dtype)
    if CASES[name].approximate:
        return 5e-4 * expected.abs() + 2.5e-4
    relative = RTOL[dtype] * expected.abs() + info.tiny * (info.eps if dtype == F16 else 1)
    if name.startswith(ELEMENT_BY_ELEMENT):
        return relative
    if CASES[name].fn in (layer_norm, group_norm):  # a running mean is rounded at each step, but not in a constant row
        x = by_row(CASES[name].args[0])
        spread = (x - x[:, :1]).std(1, keepdim=True)
        relative += finite(4 * torch.finfo(F32).eps * x.mean(1, keepdim=True).abs() / spread)
    return relative + 2e-6 * finite(torch.maximum(expected.abs(), magnitudes.abs())).amax(1, keepdim=True)


def finite(values):
    return values.nan_to_num(0.0, 0.0, 0.0)


def by_row(output):
    return output.double().reshape(ROWS if output.numel() % ROWS == 0 else 1, -1)


def same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def faults(name, outcomes):
    """A line for each row in which a variant is wrong although Inductor's own kernel is sound."""
    case, (inductor, *variants) = CASES[name], outcomes
    labels = list(hard_rows(8, F32))
    references = zip(eager(case, case.args), eager(case, [arg.abs() for arg in case.args]), strict=True)
    for place, (reference, magnitudes) in enumerate(references):
        dtype = inductor.outputs[place].dtype
        expected, theirs = by_row(reference.to(dtype)), by_row(inductor.outputs[place])
        allowed = allowance(name, finite(expected), by_row(magnitudes), dtype)
        their_error = (theirs - expected).abs()
        # The rounding of a large mean moves a whole row by more than `allowed`, and Inductor's result is still sound.
        close = their_error <= allowed + 1e-3 * finite(expected).abs().amax(1, keepdim=True)
        sound = same(theirs, expected) | close
        if name == "variance":  # eager's mean of a row with an infinity is NaN or infinite, depending on its place
            sound &= expected.isfinite() | case.args[0].isnan().any(1, keepdim=True) | (place == 0)
        assert sound.float().mean() > 0.5
        their_error = finite(their_error * close)
        if not name.startswith(ELEMENT_BY_ELEMENT):
            their_error = their_error.amax(1, keepdim=True)
        for variant in variants:
            ours = by_row(variant.outputs[place])
            wrong = sound & ~same(ours, expected) & ~((ours - expected).abs() <= allowed + 4 * their_error)
            for row in wrong.any(1).nonzero().flatten().tolist():
                at = row, wrong[row].nonzero()[0].item()
                yield (
                    f"{variant.names} with {variant.config}, output {place}, row '{labels[row]}': {ours[at]:.9g}, "
                    f"where Inductor gives {theirs[at]:.9g} and eager {expected[at]:.9g}"
                )


def check_constant_rows(case, variants):
    """Inductor's own variance of a huge constant row is NaN under some configs. That of a variant is always zero."""
    x = by_row(case.args[0])
    constant = (x == x[:, :1]).all(1) & x[:, 0].isfinite()
    for variant in variants:
        if {"one_pass", "shared_count", "join_channels"} & set(variant.names):
            zeros, *means = (by_row(output)[constant] for output in variant.outputs)
            assert (zeros == 0).all(), (variant.names, variant.config, zeros[:, 0])
            assert all(torch.equal(mean, x[constant, :1]) for mean in means), (variant.names, variant.config)


def check(name, outcomes):
    assert set(CASES[name].wanted.split()) <= {step for outcome in outcomes for step in outcome.names}
    found = list(faults(name, outcomes))
    assert not found, "\n".join(found)
    if CASES[name].fn in (layer_norm, group_norm) or name.startswith("variance"):
        check_constant_rows(CASES[name], outcomes)


@pytest.fixture(scope="module")
def results(request):
    return in_batches(CASES, request, test_in_the_emulator)


@pytest.mark.parametrize("name", CASES)
def test_in_the_emulator(results, name):
    check(name, results(name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    """A GPU contracts multiplies and adds, divides approximately and sums in another order than the emulator."""
    check(name, run_on_gpu(CASES[name]))


def test_each_rewrite_meets_the_hard_data():
    wanted = {step for case in CASES.values() for step in case.wanted.split()}
    assert wanted == {name for name, rewrite in REWRITES.items() if rewrite.built_in}
