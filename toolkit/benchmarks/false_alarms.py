"""`tk.accuracy` on the zoo, on a GPU. No model has a fault, so a culprit or a gap is a false alarm."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import toolkit as tk
from toolkit.benchmarks.zoo import ZOO
from toolkit.paths import cache_dir
from toolkit.records.benchmark import Figures

NEEDS_GPU = True
SIDE_BY_SIDE = True  # its seconds are then upper bounds


def _report(name: str, model: Any, args: Any, backward: bool) -> Figures:
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    report = tk.accuracy(model, *args, backward=backward)
    figures: Figures = {"rows": len(report.record.rows), "with_compiling_s": time.perf_counter() - start}
    report.save(cache_dir("benchmarks") / f"{name}_accuracy.json")
    if report.culprit or report.gaps:
        raise AssertionError(repr(report))
    return figures | {"peak_gb": torch.cuda.max_memory_allocated() / 1e9}


def _clean(name: str) -> Figures:
    """At its full depth, and an eighth of its batch."""
    torch.manual_seed(0)
    spec: Any = ZOO[name]
    return _report(name, *replace(spec, batch=max(spec.batch // 8, 1))())


def _cost() -> Figures:
    """GPT-2 at its full batch, beside the compilation and the peak of its plain step."""
    torch.manual_seed(0)
    model, args, backward = ZOO["gpt2"]()
    start, compiled = time.perf_counter(), torch.compile(model)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        compiled(*args).backward()
        model.zero_grad()
    plain: Figures = {"plain_compile_s": time.perf_counter() - start}
    plain["plain_peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return _report("cost", model, args, backward) | plain


CASES = {"cost": _cost} | {name: partial(_clean, name) for name in ZOO}
