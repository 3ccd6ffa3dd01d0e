"""`depthwise_convolution` and `fused_depthwise`, and `max_pool_gradient`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolkit as tk
from tests.passes.harness import check, check_emulated, randn
from toolkit import passes
from toolkit._seam.inductor.pooling import max_pool_with_offsets
from toolkit.passes.builtin import depthwise_launches as launches


def images(*shape, dtype=torch.float32, grad=True):
    return randn(*shape, dtype=dtype, grad=False).contiguous(memory_format=torch.channels_last).requires_grad_(grad)


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding"),
    [
        ((3, 12, 7, 9), (3, 3), 1, [1, 1]),
        ((1, 2, 3, 5), (7, 7), 1, [3, 3]),
        ((2, 3, 1, 1), (5, 3), 1, [4, 2]),
        ((2, 4, 8, 10), (3, 3), 2, [0, 0]),  # no window holds the last row and column
        ((1, 4, 21, 9), (5, 4), 2, [2, 1]),
        ((2, 2, 6, 7), (4, 3), 2, [3, 2]),
    ],
    ids=str,
)
@pytest.mark.usefixtures("emulated_launches")
def test_the_kernels_at_the_edges_of_images_strips_and_tiles(shape, window, stride, padding):
    x, w, b = images(*shape), randn(shape[1], 1, *window, dtype=torch.float32), randn(shape[1], dtype=torch.float32)
    wide = [each.detach().double().requires_grad_() for each in (x, w, b)]
    y = F.conv2d(*wide, stride, padding, 1, shape[1])
    gradient = torch.randn(y.shape)
    with torch.no_grad():
        got = [launches.depthwise(x, w, b, stride, padding)]
        for function in (launches.depthwise_input_gradient, launches.depthwise_weight_gradient):
            got.append(function(gradient, x, w, stride, padding))
    expected = [y, *torch.autograd.grad(y, wide[:2], gradient.double())]
    torch.testing.assert_close(got, [each.float() for each in expected], atol=1e-4, rtol=1e-5)


def test_only_plain_depthwise_windows_are_replaced_under_dynamic_shapes():
    def several(x, w, b):
        changed = F.conv2d(x, w[:4, :1], b, 2, 1, groups=4).sin()
        settings = {"dilation": 2}, {"stride": 3}, {"stride": (1, 2)}, {"padding": 3}
        x, w = x.detach(), w.detach()
        others = [F.conv2d(x, w[:4, :1], groups=4, **each) for each in settings]
        return changed, others, F.conv2d(x, w[:, :1], groups=4), F.conv2d(x, w, groups=2)

    x, w, b = (
        images(3, 4, 9, 11, dtype=torch.bfloat16),
        *(randn(*s, dtype=torch.bfloat16) / 4 for s in [(8, 2, 3, 3), (4,)]),
    )
    matches = check_emulated(["depthwise_convolution"], several, x, *map(nn.Parameter, (w, b)), dynamic=True)
    assert matches == {"depthwise_convolution": 3}


@pytest.mark.contract
def test_a_kernel_gets_its_exact_strides_and_its_output_is_not_copied():
    x, w = images(2, 6, 5, 5, grad=False)[:, :4], randn(4, 1, 3, 3, dtype=torch.float32, grad=False)
    convolve = lambda x, w: F.conv2d(x, w, groups=4)
    fast = passes.apply(convolve, ["depthwise_convolution"])
    torch.testing.assert_close(tk.emulate(fast, x, w), convolve(x, w))
    kinds = [kernel.kind for kernel in tk.inspect(fast, images(2, 4, 5, 5, grad=False), w, target="h100").kernels]
    assert kinds == ["pointwise", "hand_written"]  # the first lays out the weights


def norm():
    layer = nn.BatchNorm2d(4).eval()
    for each in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        each.data.uniform_(0.5, 2)
    return layer.requires_grad_(False)


def test_norms_and_activations_are_fused_unless_something_else_needs_them():
    depthwise = lambda stride=1, bias=True: nn.Conv2d(4, 4, 3, stride, 1, groups=4, bias=bias).requires_grad_(False)
    first = [norm(), nn.ReLU6(True), depthwise(), norm(), nn.Hardswish(True)]
    fused = nn.Sequential(*first, norm(), nn.SiLU(), depthwise(2, bias=False), norm(), nn.ReLU(True))
    layer, before, after, training = depthwise(), norm(), norm(), norm().train()

    def several(x):
        shared = before(x).relu()
        partly = after(layer(shared))  # only this norm is fused
        written = before(x := x.clone())
        x.add_(1)
        return fused(x), shared, partly.relu(), partly, after(y := layer(x)) + y, layer(written), training(layer(x))

    fast, x = passes.apply(several, ["fused_depthwise"]), images(2, 4, 7, 6, grad=False) * 3
    torch.testing.assert_close(tk.emulate(fast, x), several(x), atol=1e-4, rtol=1e-5)
    assert fast.matches == {"fused_depthwise": 3}


def test_pooling_sends_gradients_where_eager_does_with_ties_and_uneven_edges():
    settings = (3, 2, 1), (2,), ((3, 2), (1, 3), (1, 0), 1, True), (3, 2, 0, 1, True), (5, 2, 2)
    x = randn(2, 3, 10, 13, grad=False).round().requires_grad_()
    check("max_pool_gradient", lambda x: [F.max_pool2d(x, *each) for each in settings], x, matches=len(settings))


def test_pooling_under_dynamic_shapes_and_in_the_emulator():
    layer = nn.MaxPool2d((3, 1), 2, (1, 0))
    check("max_pool_gradient", lambda x: layer(x), randn(2, 3, 10, 13), dynamic=True, then=[randn(4, 3, 12, 17)])
    x = images(2, 8, 9, 6, dtype=torch.bfloat16)
    assert check_emulated(["max_pool_gradient"], lambda x: layer(x.relu()).sin(), x) == {"max_pool_gradient": 1}


@pytest.mark.contract
def test_pooling_offsets_count_along_the_rows_of_a_window():
    x = torch.tensor([[[0.0, 1, 2], [9, 3, 4]]])
    assert [t.item() for t in max_pool_with_offsets(x, (2, 3), (1, 1), (0, 0), False)] == [9, 3]


def test_other_pooling_stays():
    def others(x):
        wide, dilated = F.max_pool2d(x, 5, 1), F.max_pool2d(x, 2, dilation=2)
        return wide, dilated, F.max_pool2d(x, 2, return_indices=True), F.max_pool2d(x.detach(), 2)

    check("max_pool_gradient", others, randn(2, 3, 8, 8), matches=0)
