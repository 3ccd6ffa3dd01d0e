"""What a GPU decides with a stopwatch, decided with none. The stand-in ranks are never shown as times."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config, scheduler, select_algorithm, utils
from torch._inductor.codegen import multi_kernel
from torch._inductor.fx_passes import pad_mm

from toolkit._seam.patching import Patches

# Each is told, in words, of every guess.
listeners: list[Callable[[str], None]] = []


def announce(guess: str) -> None:
    for listener in listeners:
        listener(guess)


def guess_timings(patches: Patches) -> None:
    """The first candidate wins, epilogues are fused, and a matmul is padded where its tensor cores need it."""

    def rank(self: Any, name: str, nodes: Any, layout: Any, gen: Any, key: Any, choices: Any, *a: Any, **k: Any) -> Any:
        return {choice: 1.0 + place for place, choice in enumerate(choices)}

    patches.set(
        select_algorithm.AlgorithmSelectorCache, do_autotuning=rank, make_precompile_fn=lambda *a, **k: lambda: {}
    )
    timed_fusion = [
        name for name in ("benchmark_template_fusion", "benchmark_epilogue_fusion") if hasattr(config, name)
    ]
    patches.set(config, **{timed_fusion[0]: False})

    @patches.around(scheduler.Scheduler, "speedup_by_fusion")
    def fuse_untimed(original: Any, *args: Any, **kwargs: Any) -> Any:
        if config.benchmark_fusion:
            announce("benchmark_fusion is on, and a GPU would time each fusion: all legal ones are made")
        with config.patch(benchmark_fusion=False):
            return original(*args, **kwargs)

    patches.set(multi_kernel.MultiKernelCall, benchmark_sub_kernels=lambda self, *a, **k: [1.0] * len(self.kernels))

    @patches.around(pad_mm, "should_pad_bench_key")
    def pad_untimed(original: Any, match: Any, left: Any, right: Any, *args: Any, **kwargs: Any) -> str:
        return _guess_padding(left, right)

    # With no clock rates to read, every misaligned matmul reaches the point where a GPU would time it.
    patches.set(pad_mm, is_mm_compute_bound=lambda *a, **k: True, get_cached_should_pad=lambda key: key == "pad")
    patches.set(utils, get_gpu_dram_gbps=lambda *a: 2000)


def _guess_padding(left: torch.Tensor, right: torch.Tensor) -> str:
    """Half-precision rows that are not 16-byte multiples slow cuBLAS by more than a large matmul's copies cost."""
    sizes = left.shape[-2], left.shape[-1], right.shape[-1]
    m, k, n = (size if isinstance(size, int) else size.node.hint or 1 for size in sizes)
    rows = [stride for t in (left, right) for stride in t.stride()[-2:] if isinstance(stride, int) and stride != 1]
    misaligned = any(size % 8 for size in (*rows, n))
    pad = left.element_size() == 2 and misaligned and m * k * n / (m * k + k * n + m * n) > 150
    announce(f"the {m} x {k} x {n} matmul is {'' if pad else 'not '}padded; a GPU may time both forms")
    return "pad" if pad else "leave"
