"""The built-in passes on a real GPU, where cuDNN, flash and flex attention are the real kernels."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import assert_accurate, results
from toolkit import passes
from toolkit.numerics.distances import relative_difference

pytestmark = pytest.mark.gpu


def halves(*shapes, scale=1.0):
    return [(torch.randn(shape, device="cuda") * scale).bfloat16().requires_grad_() for shape in shapes]


def attentions(q, k, v, bias, seen):
    causal = torch.ones(200, 200, dtype=torch.bool, device="cuda").tril()
    scores = lambda: q @ k.mT / 8
    return (
        F.scaled_dot_product_attention(q, k, v, causal),
        F.scaled_dot_product_attention(q, k, v, seen.mT),
        (scores() + bias).masked_fill(~seen.mT, -1e30).softmax(-1) @ v,
        (torch.tanh(scores() / 5) * 5).masked_fill(~causal, -math.inf).softmax(-1) @ v,
    )


@pytest.mark.parametrize("backend", [[], *([name] for name in passes.ALTERNATIVES)], ids=str)
def test_attention_with_a_row_that_hides_every_key(backend):
    seen = torch.rand(2, 1, 200, 200, device="cuda") < 0.7
    seen[0, 0, :, 3] = False
    args = *halves(*[(2, 4, 200, 64)] * 3, (4, 200, 200)), seen
    fast = passes.apply(attentions, ["attention_masks", "fused_attention", *backend])
    got = results(fast, args)
    assert_accurate(got, attentions, args)
    assert (fast.matches["attention_masks"], fast.matches["fused_attention"]) == (2, 2)
    assert not got[1][0, :, 3].any()


def test_the_chunked_loss_needs_a_part_of_the_memory():
    loss = lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y)
    args = *halves((8192, 128), (32001, 128), scale=0.3), torch.randint(32001, (8192,), device="cuda")
    fast = passes.apply(loss, ["chunked_loss"])
    assert_accurate(results(fast, args), loss, args)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fast(*args).backward()
    assert torch.cuda.max_memory_allocated() - before < 0.4 * 8192 * 32001 * 2


def test_attention_skips_padding_and_decodes():
    def both(q, k, v, seen):
        last = [each.detach() for each in (q[:, :, -1:], k, v)]
        attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
        return attend(q, k, v, seen), attend(*last, seen[:, :, -1:])

    lengths = torch.tensor([70, 300], device="cuda")[:, None, None, None]
    seen = (torch.arange(300, device="cuda") < lengths).expand(2, 1, 300, 300).tril()
    args = *halves((2, 8, 300, 64), *[(2, 2, 300, 64)] * 2), seen
    fast = passes.apply(both, ["decode_attention", "block_attention"])
    for got, exact in zip(results(fast, args), results(both, args, wide=True), strict=True):
        assert relative_difference([got], [exact]) < 2**-7
    assert fast.matches == {"decode_attention": 1, "block_attention": 1}


@pytest.mark.parametrize(("window", "stride"), [(7, 1), (5, 2), (3, 2)])
def test_depthwise_kernels(window, stride):
    convolve = lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, None, stride, window // 2, groups=72)
    args = halves((5, 30, 27, 72), (72, 1, window, window))
    fast = passes.apply(convolve, ["depthwise_convolution"], dynamic=False)
    assert_accurate(results(fast, args), convolve, args)
    assert fast.matches == {"depthwise_convolution": 3}
