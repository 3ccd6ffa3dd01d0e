"""`chunked_loss`: the same loss and gradients, with the logits never whole."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.passes.harness import check, check_accuracy, check_emulated, randn
from toolkit import passes

NAME, CLASSES = "chunked_loss", 21


def arguments(length=5, dtype=torch.float64, classes=CLASSES, features=8):
    labels = torch.randint(classes, (3, length))
    labels[0, 1], labels[1, 2], labels[2, 3] = -100, classes - 1, 0
    return (
        randn(3, length, features, dtype=dtype),
        randn(classes, features, dtype=dtype),
        randn(classes, dtype=dtype),
        labels,
    )


def loss(**options):
    return lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).flatten(0, 1), y.flatten(), **options)


def shifted(x, w, b, y):
    logits = F.linear(x, w)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), y[..., 1:].reshape(-1))


def capped(x, w, b, y):
    logits = torch.tanh(F.linear(x, w, b) / 3.0) * 3.0
    logits = logits if x.dtype == torch.float64 else logits.float()
    return F.cross_entropy(logits.view(-1, w.size(0)), F.pad(y, (0, 1), value=-100)[..., 1:].reshape(-1))


CHUNKED = {
    "mean": loss(),
    "sum": loss(reduction="sum"),
    "none, smoothed": loss(reduction="none", label_smoothing=0.1),
    "a class ignored": lambda x, w, b, y: loss(ignore_index=0, label_smoothing=0.2)(x, w, b, y.clamp(min=0)),
    "tied": lambda x, w, b, y: loss()(F.embedding(y.clamp(min=0), w) * x, w, b, y),
    "matmul": lambda x, w, b, y: F.cross_entropy((x @ w.T)[:, -1] * 0.5, y[:, -1]),
    "frozen weight": lambda x, w, b, y: loss()(x, w.detach(), None, y),
    "frozen input": lambda x, w, b, y: loss()(x.detach(), w, b, y),
    "shifted": shifted,
    "capped": capped,
}


@pytest.mark.parametrize("fn", CHUNKED.values(), ids=CHUNKED)
def test_it_fires(fn):
    check(NAME, fn, *arguments())


def test_it_fires_under_dynamic_shapes():
    check(NAME, shifted, *arguments(), dynamic=True, then=arguments(11))


def test_all_rows_ignored_and_classes_ruled_out_keep_their_meaning():
    x, w, b, y = arguments()
    ruled_out = b.detach().index_fill(0, torch.arange(8, 16), -math.inf).requires_grad_()
    traced = check(NAME, loss(), x, w, ruled_out, y.clamp(max=7), then=(x, w, b, torch.full_like(y, -100)))
    assert traced.call(x, w, b, torch.full_like(y, CLASSES)).isnan()


def used_again(x, w, b, y):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1)), logits.logsumexp(-1)


def edited(x, w, b, y):
    logits = F.linear(x, w, b)
    logits[..., 3] = 0
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1))


LEFT = {
    "used again": used_again,
    "edited": edited,
    "class weights": lambda x, w, b, y: loss(weight=b.detach().abs())(x, w, b, y),
    "probabilities": lambda x, w, b, y: F.cross_entropy(F.linear(x[0], w), b.softmax(0).expand(5, -1)),
    "classes sliced": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[0, :, 1:], y[0].clamp(max=9)),
    "classes regrouped": lambda x, w, b, y: F.cross_entropy(F.linear(x, w).view(21, 15), y.new_ones(21)),
    "few classes": lambda x, w, b, y: loss()(x, w[:8], None, y.clamp(max=7)),
}


@pytest.mark.parametrize("fn", LEFT.values(), ids=LEFT)
def test_it_does_not_fire(fn):
    check(NAME, fn, *arguments(), matches=0)


def test_it_is_as_accurate_under_autocast():
    def mixed(x, w, b, y):
        with torch.autocast("cpu", torch.bfloat16):
            return loss()(x, w * 0.3, b, y)

    check_accuracy(NAME, mixed, *arguments(40, torch.float32, classes=250, features=32))


def test_it_is_as_accurate_in_the_emulator():
    assert check_emulated([NAME], capped, *arguments(16, torch.bfloat16, classes=41, features=16)) == {NAME: 1}


def largest_held(wrapper):
    """The most bytes that a wrapper's own buffers hold at once."""
    held, peak = {}, 0
    for line in wrapper[wrapper.index("def call(") :].splitlines():
        if new := re.search(r"(\w+) = empty_strided_cuda\(\((.*?)\), \(.*\), torch\.(\w+)\)", line):
            held[new[1]] = math.prod(map(int, re.findall(r"\d+", new[2]))) * getattr(torch, new[3]).itemsize
        elif (reuse := re.search(r"(\w+) = .*; del (\w+)  # reuse", line)) and reuse[2] in held:
            held[reuse[1]] = held.pop(reuse[2])
        elif line.strip().startswith("del "):
            for name in re.findall(r"\w+", line):
                held.pop(name, None)
        peak = max(peak, sum(held.values()))
    return peak


def test_inductor_never_holds_the_logits():
    rows, classes = 8192, 32001
    x, w = (torch.empty(n, 128, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (rows, classes))
    fn = lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y)
    y = torch.empty(rows, dtype=torch.int64, device="meta")
    compiled = tk.inspect(passes.apply(fn, [NAME]), x, w, y, target="h100", backward=True)
    peaks = [largest_held(str(graph.wrapper)) / (rows * classes * 2) for graph in compiled.graphs]
    assert len(peaks) == 2 and all(0.1 < peak < 0.35 for peak in peaks), peaks
