"""How fast the tuner goes through configs, from cold caches and with no worker running."""

import time
from typing import Any

import torch
import triton
import triton.language as tl

import toolkit as tk
from toolkit.autotune.measure.timers import end_idle_workers
from toolkit.autotune.space import product
from toolkit.benchmarks.rivals import cold_caches, from_cold
from toolkit.benchmarks.workloads import WORKLOADS
from toolkit.numerics.distances import relative_difference
from toolkit.records.benchmark import Figures

NEEDS_GPU = True

_SIZE = 4096
_BLOCKS = {"BLOCK_M": [64, 128], "BLOCK_N": [64, 128, 256], "BLOCK_K": [32, 64, 128]}
_OPTIONS = {"num_warps": [4, 8], "num_stages": [2, 3, 4]}


@triton.jit
def square_matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, SIZE, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        total = tl.dot(tl.load(a + rows * SIZE + inner[None, :]), tl.load(b + inner[:, None] * SIZE + columns), total)
    tl.store(out + rows * SIZE + columns, total.to(tl.bfloat16))


def _grid(meta: dict[str, int]) -> tuple[int, int]:
    return _SIZE // meta["BLOCK_M"], _SIZE // meta["BLOCK_N"]


def _exhaust(*args: Any, **settings: Any) -> Any:
    return tk.tune(*args, strategy="exhaustive", budget_s=600, store=False, progress=False, **settings)


def matmul() -> Figures:
    """108 configs of a 4096³ bf16 matmul, beside triton.autotune."""
    a, b, out = torch.randn(3, _SIZE, _SIZE, device="cuda", dtype=torch.bfloat16).unbind()
    args = (a.clone(), b.clone(), out.clone(), _SIZE)
    configs = [triton.Config(blocks, **options) for blocks in product(_BLOCKS) for options in product(_OPTIONS)]
    end_idle_workers()
    ours, our_s = from_cold(lambda: _exhaust(square_matmul, *args, grid=_grid, space=configs).compiled, args)
    if not (error := relative_difference([args[2]], [a.double() @ b.double()])) < 2**-8:
        raise AssertionError(f"the winner lies {error:.2g} from float64")
    theirs, their_s = from_cold(lambda: triton.autotune(configs, key=[])(square_matmul)[_grid], args)
    result = tk.bench({"triton": theirs, "toolkit": ours}, *args)
    return {
        "configs": len(configs),
        "triton_autotune_s": their_s,
        "toolkit_s": our_s,
        "sooner_x": their_s / our_s,
        "triton_winner_us": result["triton"].median_us,
        "toolkit_winner_us": result["toolkit"].median_us,
    }


def generated() -> Figures:
    """Every launch config of a row reduction, a tiled pointwise kernel and a split reduction, one after another."""
    end_idle_workers()
    checked, search_s, start = 0, 0.0, time.perf_counter()
    for name in ("rms_norm", "transpose_add", "column_sum"):
        fn, args = WORKLOADS[name]("cuda")
        with cold_caches():
            tuning = _exhaust(fn, *args, variants=False)
        checked += int((tuning.trials.status == "ok").sum())
        search_s += tuning.record.search_s
    whole_s = time.perf_counter() - start
    return {"configs": checked, "toolkit_s": whole_s, "search_s": search_s, "configs_a_second": checked / search_s}


CASES = {"matmul": matmul, "generated": generated}
