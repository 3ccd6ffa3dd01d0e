"""How long `tk.inspect` takes with no GPU. `cpu_s` counts the child processes too.

Each run of GPT-2 gets a new process and empty caches: `python -m toolkit.benchmarks.inspection inspect|compile`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import toolkit as tk
from toolkit.records.benchmark import Figures

NEEDS_GPU = False


def timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and the seconds on the wall clock and of the CPU."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    result = work()
    return result, time.perf_counter() - wall, sum(os.times()[:4]) - cpu


def one_kernel() -> Figures:
    """The median of five kernels that no cache has seen. `shown_s` adds the binary, registers and findings."""
    x = torch.randn(1024, 4096)

    def measure(scale: float) -> tuple[float, ...]:
        c, wall_s, cpu_s = timed(lambda: tk.inspect(lambda x: (x * scale).softmax(-1), x, target="h100"))
        _, showing_s, showing_cpu_s = timed(lambda: repr(c))
        if len(c.kernels) != 1 or not c.kernels[0].registers:
            raise AssertionError(f"expected one compiled kernel, and got\n{c}")
        return wall_s, wall_s + showing_s, cpu_s + showing_cpu_s

    _, *warm = (measure(n + time.time() % 1) for n in range(6))
    inspect_s, shown_s, cpu_s = map(statistics.median, zip(*warm, strict=True))
    return {"inspect_s": inspect_s, "shown_s": shown_s, "cpu_s": cpu_s, "target_s": 1.5}


def _gpt2_once(how: str) -> dict[str, float]:
    """Forward and backward of the 12-layer model on 128 tokens. The plain compile is for the CPU: there is no GPU."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model, ids = GPT2LMHeadModel(GPT2Config(use_cache=False)).train(), torch.randint(50257, (1, 128))

    def loss(ids: torch.Tensor) -> torch.Tensor:
        return model(ids, labels=ids).loss

    if how == "compile":
        _, wall_s, _ = timed(lambda: torch.compile(loss)(ids).backward())
        return {"wall_s": wall_s}
    c, generating_s, _ = timed(lambda: tk.inspect(loss, ids, target="h100", backward=True))
    summary, showing_s, _ = timed(lambda: repr(c))
    if {graph.direction for graph in c.graphs} != {"forward", "backward"} or not all(k.registers for k in c.kernels):
        raise AssertionError(f"expected both passes, compiled, and got\n{summary}")
    launches = sum(len(k.launches) for k in c.kernels)
    sizes = {"kernels": len(c.kernels), "launches": launches, "summary_lines": len(summary.splitlines())}
    return {"inspect_s": generating_s, "shown_s": generating_s + showing_s, **sizes}


def _cold(how: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        caches = {f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("TORCHINDUCTOR", "TRITON", "TOOLKIT")}
        # Inductor keeps its precompiled headers under the temporary folder, wherever its cache is.
        environment = {**os.environ, **caches, "TMPDIR": folder}
        run = subprocess.run([sys.executable, "-m", __name__, how], capture_output=True, text=True, env=environment)
    if run.returncode:
        raise RuntimeError(run.stderr.strip().splitlines()[-1])
    return json.loads(run.stdout.splitlines()[-1])


def gpt2() -> Figures:
    """`ratio` is inspecting for an H100 and showing the summary, with every binary, over a cold torch.compile."""
    ours, plain_s = _cold("inspect"), _cold("compile")["wall_s"]
    return {**ours, "plain_compile_s": plain_s, "ratio": ours["shown_s"] / plain_s, "target_ratio": 1.3}


CASES = {case.__name__: case for case in (one_kernel, gpt2)}

if __name__ == "__main__":
    print(json.dumps(_gpt2_once(sys.argv[1])))
