"""Where Inductor would time its candidates on a GPU. The ranks that it gets here are never shown as times."""

from collections.abc import Callable
from typing import Any

from torch._inductor import config, scheduler, select_algorithm, utils
from torch._inductor.codegen import multi_kernel
from torch._inductor.fx_passes import pad_mm

from toolkit.patching import Patches

_TIMES_TEMPLATE_FUSION = hasattr(config, "benchmark_template_fusion")


def decide_untimed(patches: Patches, announce: Callable[[str], None], should_pad: Callable[..., bool]) -> None:
    """The first candidate wins, epilogues are fused, and a matmul is padded if `should_pad(left, right)`."""

    def rank(self: Any, name: str, nodes: Any, layout: Any, gen: Any, key: Any, choices: Any, *a: Any, **k: Any) -> Any:
        return {choice: 1.0 + place for place, choice in enumerate(choices)}

    patches.set(
        select_algorithm.AlgorithmSelectorCache, do_autotuning=rank, make_precompile_fn=lambda *a, **k: lambda: {}
    )
    patches.set(
        config, **{"benchmark_template_fusion" if _TIMES_TEMPLATE_FUSION else "benchmark_epilogue_fusion": False}
    )

    @patches.around(scheduler.Scheduler, "speedup_by_fusion")
    def fuse_untimed(original: Any, *args: Any, **kwargs: Any) -> Any:
        if config.benchmark_fusion:
            announce("benchmark_fusion is on, and a GPU would time each fusion: all legal ones are made")
        with config.patch(benchmark_fusion=False):
            return original(*args, **kwargs)

    patches.set(multi_kernel.MultiKernelCall, benchmark_sub_kernels=lambda self, *a, **k: [1.0] * len(self.kernels))

    @patches.around(pad_mm, "should_pad_bench_key")
    def pad_untimed(original: Any, match: Any, left: Any, right: Any, *args: Any, **kwargs: Any) -> str:
        return "pad" if should_pad(left, right) else "leave"

    # With no clock rates to read, every misaligned matmul reaches the point where a GPU would time it.
    patches.set(pad_mm, is_mm_compute_bound=lambda *a, **k: True, get_cached_should_pad=lambda key: key == "pad")
    patches.set(utils, get_gpu_dram_gbps=lambda *a: 2000)
