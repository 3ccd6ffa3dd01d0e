"""The tuner on whole training steps: forward, loss and backward in bf16, without the optimiser."""

import copy
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import toolkit as tk
from toolkit.benchmarks import liger
from toolkit.benchmarks.models import Decoder, ResNet
from toolkit.numerics.distances import relative_difference
from toolkit.records.benchmark import Figures

NEEDS_GPU = True


def _step(model: Any, *args: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(model(*args), list(model.parameters()))


def _compare(model: nn.Module, args: tuple[Tensor, ...], rivals: Mapping[str, Any]) -> Figures:
    torch.compiler.reset()
    start = time.perf_counter()
    tuning = tk.tune(model, *args, backward=True, passes=False, store=False, progress=False)
    tuning_s = time.perf_counter() - start
    models = {"eager": model, "default": torch.compile(model, dynamic=False), "toolkit": tuning.compiled, **rivals}
    steps: dict[str, Callable[..., Any]] = {name: partial(_step, one) for name, one in models.items()}

    def joined(gradients: tuple[Tensor, ...]) -> list[Tensor]:
        return [torch.cat([gradient.flatten() for gradient in gradients])]

    exact = joined(_step(copy.deepcopy(model).double(), *(a.double() if a.is_floating_point() else a for a in args)))
    errors = {name: relative_difference(joined(steps[name](*args)), exact) for name in steps}
    del exact
    if not errors["toolkit"] <= 1.5 * errors["default"]:
        raise AssertionError(f"the gradients' distances from float64 are {errors}")
    result = tk.bench(steps, *args, rounds=15)
    times = {name: result[name].median_us for name in steps}
    kernels_us = sum(k.launches * k.baseline.timing.median_us for k in tuning.record.used if k.baseline)
    return {
        **{f"{name}_us": time_us for name, time_us in times.items()},
        "toolkit_over_default_x": times["default"] / times["toolkit"],
        "kernels": len(tuning.record.used),
        "in_kernels_percent": 100 * kernels_us / times["default"],
        "toolkit_s": tuning_s,
        **{f"{name}_error": error for name, error in errors.items()},
    }


def gpt() -> Figures:
    """Six layers of width 768, on 16 sequences of 1,024 tokens."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Decoder(depth=6, width=768, context=1024, vocabulary=50257).bfloat16()
        args = tuple(torch.randint(50257, (16, 1024)) for _ in range(2))
    rivals: dict[str, Any] = {}
    if layers := liger.layers():
        with_liger = copy.deepcopy(model)
        with_liger.layers = layers
        rivals = {"liger": with_liger, "liger_compiled": torch.compile(with_liger, dynamic=False)}
    return _compare(model, args, rivals)


def resnet() -> Figures:
    """ResNet-18, channels last, on 128 images of 224 x 224."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = ResNet(classes=1000).bfloat16().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = torch.randn(128, 3, 224, 224, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
        labels = torch.randint(1000, (128,))
    return _compare(model, (images, labels), {})


CASES = {"gpt": gpt, "resnet": resnet}
