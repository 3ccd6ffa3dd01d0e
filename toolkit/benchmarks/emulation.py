"""How long the emulator and `tk.check` take with no GPU. `cpu_s` counts the child processes too."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import toolkit as tk
from toolkit import ops
from toolkit.benchmarks.inspection import timed
from toolkit.library import tanh_approx
from toolkit.records.benchmark import Figures
from toolkit.records.target import TARGETS

NEEDS_GPU = False


def _million(fn: Callable[..., torch.Tensor], reference: Callable[..., torch.Tensor], dtype: torch.dtype) -> Figures:
    """The whole call, which generates the kernel anew, and the kernel's share of it."""
    from toolkit.compiler.call import Call
    from toolkit.compiler.compiling import compile
    from toolkit.compiler.places import FakeGpu
    from toolkit.compiler.plan import Plan
    from toolkit.emulator.launching import run_generated
    from toolkit.emulator.observer import Launches

    x, y = torch.randn(2, 1 << 20, generator=torch.Generator().manual_seed(0)).to(dtype)
    tk.emulate(fn, x[:64], y[:64])  # the first call of a process imports Inductor
    result, wall_s, cpu_s = timed(lambda: tk.emulate(fn, x, y))
    torch.testing.assert_close(result, reference(x.double(), y.double()).to(dtype))
    seconds: list[Any] = []

    def on_launch(kernel: Any, args: tuple[Any, ...]) -> None:
        seconds.append(timed(lambda: run_generated(kernel, args))[1])

    def run(compiled: Callable[..., Any]) -> list[Any]:
        compiled(x, y)
        return seconds

    launches = Launches(on_launch, by_hand=lambda launch: None)
    (kernel_s,) = compile(Call(fn, (x, y)), Plan(dynamic=False), FakeGpu(TARGETS["h100"]), [launches], run)
    return {"wall_s": wall_s, "cpu_s": cpu_s, "kernel_s": kernel_s, "target_s": 3}


def pointwise_million() -> Figures:
    def fused(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.gelu(x * y + 1).tanh()

    return _million(fused, fused, torch.float32)


def asm_bf16_million() -> Figures:
    return _million(lambda x, y: tanh_approx(x * y) + x, lambda x, y: torch.tanh(x * y) + x, torch.bfloat16)


def check_pointwise() -> Figures:
    """A default check of an op that no cache has seen, after one that has paid for the compilers' one-time set-up."""
    x, scale = torch.randn(64, 100, generator=torch.Generator().manual_seed(0)), 40 + time.time() % 10
    tk.check(torch.sin, x, vary=(), target="h100").assert_ok()

    @tk.pointwise
    def softcap(x: Any) -> Any:
        return scale * ops.tanh(x / scale)

    report, wall_s, cpu_s = timed(
        lambda: tk.check(softcap, x, reference=lambda x: scale * torch.tanh(x / scale), target="h100")
    )
    return {"wall_s": wall_s, "cpu_s": cpu_s, "cases": len(report.assert_ok().cases), "target_s": 30}


CASES = {case.__name__: case for case in (pointwise_million, asm_bf16_million, check_pointwise)}
