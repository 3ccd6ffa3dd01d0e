"""Microbenchmarks for the shares of a GPU's rates that `records/roofline.py` assumes, a case for each of its rows."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import toolkit as tk
from toolkit.benchmarks.workloads import WORKLOADS
from toolkit.records.benchmark import Figures
from toolkit.records.roofline import LAUNCH_US, Rates
from toolkit.records.work import Work

NEEDS_GPU = True
_LEAST_US = 20  # a shorter call says more about its launch than about its efficiency
_Programs = Iterator[tuple[Callable[..., Any], tuple[Tensor, ...]]]


def _random(device: str, *shape: int) -> Tensor:
    values = torch.randn(shape, device=device, dtype=torch.bfloat16)
    return values.requires_grad_()


def _matmuls(device: str, odd: int) -> _Programs:
    for m, k, n in ((4096, 4096, 4096), (16384, 1024, 1024), (1 << 18, 128, 256), (8, 8192, 8192)):
        yield torch.mm, (_random(device, m, k), _random(device, k, n + odd))


def _convolutions(device: str, shapes: tuple[tuple[int, int, int, int], ...], depthwise: bool = False) -> _Programs:
    for before, after, side, window in shapes:
        images = _random(device, 96, side, side, before).permute(0, 3, 1, 2)
        weight = _random(device, after, window, window, 1 if depthwise else before).permute(0, 3, 1, 2)
        yield partial(F.conv2d, padding=window // 2, groups=before if depthwise else 1), (images, weight)


def _attention(device: str, backend: SDPBackend, masked: bool) -> _Programs:
    def attend(*tensors: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*tensors)  # type: ignore[arg-type]

    for batch, length, width in ((48, 384, 64), (6, 3072, 64), (6, 1536, 128)):
        mask = [_random(device, batch, 1, length, length).detach()] * masked
        yield attend, (*(_random(device, batch, 16, length, width) for _ in range(3)), *mask)


def _scatters(device: str) -> _Programs:
    for rows in (256, 65536):
        yield F.embedding, (torch.randint(rows, (1 << 16,), device=device), _random(device, rows, 512))


def _workloads(device: str) -> _Programs:
    for make in WORKLOADS.values():
        yield make(device)  # type: ignore[misc]


_DEPTHWISE = partial(_convolutions, shapes=((64, 64, 96, 3), (256, 256, 24, 5), (128, 128, 48, 7)), depthwise=True)
PROGRAMS: dict[tuple[str, str], Callable[[str], _Programs]] = {
    ("pointwise", ""): _workloads,
    ("reduction", ""): _workloads,
    ("scatter", ""): _scatters,
    ("matmul", ""): partial(_matmuls, odd=0),
    ("matmul", "misaligned"): partial(_matmuls, odd=1),
    ("convolution", ""): partial(_convolutions, shapes=((64, 64, 64, 3), (256, 256, 16, 3), (64, 256, 64, 1))),
    ("convolution", "few channels"): partial(_convolutions, shapes=((3, 32, 128, 3), (3, 64, 128, 7))),
    ("convolution", "depthwise"): _DEPTHWISE,
    ("convolution", "depthwise backward"): _DEPTHWISE,
    ("attention", "flash"): partial(_attention, backend=SDPBackend.FLASH_ATTENTION, masked=False),
    ("attention", "cudnn"): partial(_attention, backend=SDPBackend.CUDNN_ATTENTION, masked=False),
    ("attention", "cudnn with a mask"): partial(_attention, backend=SDPBackend.CUDNN_ATTENTION, masked=True),
    ("attention", "efficient"): partial(_attention, backend=SDPBackend.EFFICIENT_ATTENTION, masked=False),
    ("attention", "efficient with a mask"): partial(_attention, backend=SDPBackend.EFFICIENT_ATTENTION, masked=True),
}


def _fit(kind: str, form: str) -> Figures:
    """The two shares with the least squared error in the logarithm. Library calls run eagerly, and so unpadded."""
    calls: list[tuple[Rates, Work, float]] = []
    generated = kind in ("pointwise", "reduction", "scatter")
    for fn, args in PROGRAMS[kind, form]("cuda"):
        backward = kind not in ("pointwise", "reduction")
        p = tk.profile(fn, *args, backward=backward, compile=generated).record
        own = [call for call in p.calls if (call.work.kind, call.work.form) == (kind, form)]
        calls += [(p.rates, call.work, call.time_us) for call in own if call.time_us >= _LEAST_US]
    if not calls:
        raise AssertionError(f"no call was a {kind} of the form {form!r}")
    terms = [(work.bytes / rates.bytes_per_us, rates.arithmetic_us(work), time_us) for rates, work, time_us in calls]

    def error(shares: tuple[float, ...]) -> float:
        estimates = ((LAUNCH_US + math.hypot(a / shares[0], b / shares[1]), time_us) for a, b, time_us in terms)
        return math.sqrt(statistics.fmean(math.log(estimate / time_us) ** 2 for estimate, time_us in estimates))

    best = min(itertools.product([n / 100 for n in range(100, 1, -1)], repeat=2), key=error)
    return {
        "calls": len(calls),
        "copy_share": best[0],
        "matmul_share": best[1],
        "spread_percent": 100 * math.expm1(error(best)),
        "estimate_over_measured_x": statistics.median(rates.estimate_us(work) / us for rates, work, us in calls),
    }


CASES = {"_".join(" ".join(key).split()): partial(_fit, *key) for key in PROGRAMS}
