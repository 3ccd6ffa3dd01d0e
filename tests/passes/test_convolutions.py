"""`patch_convolution`, `pad_stem`, `fold_batch_norm` and `convolution_input_gradient`."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import check, check_accuracy, check_emulated, randn


def arguments(height=9, width=13, kernel=(2, 3), dtype=torch.float64, layout=torch.contiguous_format):
    image = randn(2, 3, height, width, dtype=dtype, grad=False).contiguous(memory_format=layout).requires_grad_()
    return image, randn(6, 3, *kernel, dtype=dtype), randn(6, dtype=dtype)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_patches_become_a_matmul_and_the_result_keeps_its_layout(layout):
    fn, args = lambda x, w, b: F.conv2d(x, w, b, stride=(2, 3)), arguments(layout=layout)
    assert check("patch_convolution", fn, *args).call(*args).is_contiguous(memory_format=layout)


def test_patches_under_dynamic_shapes():
    layer = torch.nn.Conv2d(3, 6, 2, 2, dtype=torch.float64)
    check(
        "patch_convolution",
        lambda x: layer(x).flatten(2).mT,
        arguments(8, 12)[0],
        dynamic=True,
        then=arguments(10, 16)[:1],
    )


def test_windows_that_overlap_or_skip_are_no_patches():
    def others(x, w, b):
        settings = {"stride": 2}, {"stride": 3}, {"stride": (2, 3), "padding": 1}, {"stride": (2, 3), "dilation": 2}
        return [F.conv2d(x, w, b, **each) for each in settings], F.conv2d(x, w[:, :1], b, (2, 3), groups=3)

    check("patch_convolution", others, *arguments(), matches=0)


def test_a_stem_is_padded():
    layer = torch.nn.Conv2d(3, 6, 3, 2, 1)
    images = [arguments(size, size + 2, dtype=torch.float32)[:1] for size in (9, 15)]
    check("pad_stem", lambda x: layer(x), *images[0], dynamic=True, then=images[1])
    check("pad_stem", lambda x, w, b: F.conv2d(x, w, b, padding=(1, 0), dilation=2), *arguments(dtype=torch.float32))


def test_wide_and_grouped_convolutions_are_no_stems():
    others = lambda x, w, b: (F.conv2d(x.repeat(1, 2, 1, 1), w.repeat(1, 2, 1, 1)), F.conv2d(x, w[:, :1], groups=3))
    check("pad_stem", others, *arguments(dtype=torch.float32), matches=0)


def normed(x, w, b, mean, variance, gain=None, shift=None, training=False):
    return F.batch_norm(F.conv2d(x, w, b, padding=1), mean, variance, gain, shift, training, eps=0.01).relu_()


def frozen(dtype=torch.float64, **sizes):
    statistics = [randn(6, dtype=dtype), randn(6, dtype=dtype).abs(), randn(6, dtype=dtype), randn(6, dtype=dtype)]
    return [each.detach() for each in (*arguments(dtype=dtype, **sizes), *statistics)]


def test_batch_norm_is_folded_and_follows_its_statistics():
    check("fold_batch_norm", normed, *frozen(), dynamic=True, then=frozen(height=11))
    x, w, _, mean, variance, *_ = frozen()
    check("fold_batch_norm", normed, x, w, None, mean, variance)


def test_batch_norm_stays_in_training_or_if_the_convolution_is_used_again():
    check("fold_batch_norm", normed, *frozen(), True, matches=0)
    x, w, b, *statistics = frozen()
    check("fold_batch_norm", normed, x, w.requires_grad_(), b, *statistics, matches=0)
    again = lambda x, w, b, *statistics: F.batch_norm(y := F.conv2d(x, w, b), *statistics) + y
    check("fold_batch_norm", again, *frozen(), matches=0)


def test_they_are_as_accurate_in_bfloat16():
    check_accuracy("fold_batch_norm", normed, *frozen(torch.bfloat16))

    def stems(x, w, b):
        return F.conv2d(x, w, b, (2, 3)).tanh(), F.conv2d(x, w, b).tanh()

    x, w, b = arguments(dtype=torch.bfloat16, layout=torch.channels_last)
    matches = check_emulated(["patch_convolution", "pad_stem"], stems, x, (w.detach() / 4).requires_grad_(), b)
    assert matches == {"patch_convolution": 1, "pad_stem": 1}


def test_the_input_gradient_of_a_depthwise_convolution_is_a_forward_one_under_dynamic_shapes():
    def several(x, w, b):
        changed = F.conv2d(x, w[:3, :1], b[:3], padding=(2, 0), dilation=(2, 1), groups=3).sin()
        strided, overpadded = F.conv2d(x, w[3:, :1], stride=2, groups=3), F.conv2d(x, w[3:, 1:2], padding=4, groups=3)
        return changed, strided, overpadded, F.conv2d(x, w), F.conv2d(x, w[:, :1], groups=3)

    x, w, b = arguments(dtype=torch.bfloat16, layout=torch.channels_last)
    w = w / 4
    matches = check_emulated(
        ["convolution_input_gradient"], several, x, torch.nn.Parameter(w.detach()), b, dynamic=True
    )
    assert matches == {"convolution_input_gradient": 1}
