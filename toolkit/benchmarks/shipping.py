"""How much of a tuning's gain reaches a job: a Trainer script, generate, DDP and FSDP2, AOTInductor, and other sizes.

They need the `models` extra.
"""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import toolkit as tk
from toolkit._seam.inductor import packaging
from toolkit.numerics.distances import relative_difference
from toolkit.records.benchmark import Figures

NEEDS_GPU = True

_QUIET: dict[str, Any] = {"store": False, "progress": False}
_TRAINER_RUNS = 2
_SERVE = """
import sys, torch
sys.modules["toolkit"] = None
torch.save(torch._inductor.aoti_load_package("model.pt2")(torch.load("ids.pt")), "served.pt")
"""


def _llama(dtype: torch.dtype = torch.bfloat16) -> Any:
    import transformers

    torch.compiler.reset()
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 2}
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=8192)).to(dtype).eval()


class _LogProbabilities(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.model(input_ids=ids, use_cache=False).logits
        return logits.float().log_softmax(-1).gather(-1, ids[..., None])


def _ids(rows: int, length: int) -> Tensor:
    return torch.randint(8192, (rows, length), device="cuda")


def _python(folder: str, *arguments: str) -> str:
    """Runs to its end, and gives what it wrote to stderr."""
    path = os.pathsep.join([str(Path(tk.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path}
    run = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if run.returncode:
        print(run.stderr[-6000:], file=sys.stderr)
        raise AssertionError(f"python {' '.join(arguments):.60} ended with {run.returncode}")
    return run.stderr


def trainer() -> Figures:
    """An unedited script through the command line. Its first run with each plan fills the caches.

    The Trainer's own time on the host differs by a millisecond a step between processes, so each side's best counts.
    """
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_name("trainer_job.py"), folder)
        job = "trainer_job.py", "figures.json"

        def figures(*command: str) -> dict[str, Any]:
            began = time.time()
            _python(folder, *command, *job)
            found = json.loads(Path(folder, "figures.json").read_text())
            return found | {"start_s": found["first_step_ended"] - began}

        _python(folder, "-m", "toolkit", "tune", "--set", "store=False", *job)
        commands = (), ("-m", "toolkit", "run", "--strict", "tuning.json")
        runs = [figures(*command) for command in commands * (1 + _TRAINER_RUNS)][2:]
        default, tuned = (min(runs[side::2], key=lambda run: run["step_ms"]) for side in (0, 1))
        record = tk.load(Path(folder, "tuning.json")).record
    loss_difference = max(abs(a / b - 1) for a, b in zip(tuned["losses"], default["losses"], strict=True))
    if not loss_difference < 0.01:
        raise AssertionError(f"the losses differ by up to {loss_difference:.2g}")
    reported_ms = (record.default.median_us - record.tuned.median_us) / 1e3
    gained_ms = default["step_ms"] - tuned["step_ms"]
    return {
        "default_us": 1e3 * default["step_ms"],
        "toolkit_us": 1e3 * tuned["step_ms"],
        "reported_x": record.speedup,
        **({"gain_kept_percent": 100 * gained_ms / reported_ms} if reported_ms > 0 else {}),
        "loss_error": loss_difference,
        "default_start_s": default["start_s"],
        "toolkit_start_s": tuned["start_s"],
    }


def generate() -> Figures:
    """Greedy decoding of a left-padded batch in float32, whose tokens must be those of eager PyTorch."""
    from toolkit import shipping

    model, ids = _llama(torch.float32), _ids(4, 32)
    mask = torch.arange(32, device="cuda") >= torch.tensor([0, 5, 17, 30], device="cuda")[:, None]
    settings = {"attention_mask": mask.long(), "max_new_tokens": 24, "do_sample": False, "pad_token_id": 0}
    run = partial(model.generate, ids, **settings, cache_implementation="static")
    expected = run(disable_compile=True)
    tuning = shipping.capture(run).tune(budget_s=10, **_QUIET)
    with tuning.install() as installed:
        tuned = run()
    model.forward = tk.substitute(model.forward, {torch.rsqrt: lambda x: 1 / x.sqrt()})
    if not (torch.equal(tuned, expected) and torch.equal(run(disable_compile=True), expected)):
        raise AssertionError("the tokens differ from eager PyTorch's")
    return {"covered_percent": 100 * installed.coverage.share, "matches": sum(model.forward.matches.values())}


def ranks() -> Figures:
    """One rank on NCCL. A step that was tuned with no wrapper trains under DDP and FSDP2, with the same losses."""
    from torch.distributed.fsdp import fully_shard

    model, ids = _LogProbabilities(_llama(torch.float32)), _ids(8, 512)
    tuning = tk.tune(model, ids, backward=True, budget_s=10, **_QUIET)

    def losses(trained: Any) -> Tensor:
        optimizer, found = torch.optim.SGD(trained.parameters(), lr=0.1), []
        for _ in range(4):
            (loss := -trained(ids).mean()).backward()
            optimizer.step(), optimizer.zero_grad()  # type: ignore[func-returns-value]
            found.append(loss.detach())
        return torch.stack(found)

    expected, figures = losses(copy.deepcopy(model)), Figures()
    wrappers: dict[str, Any] = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": fully_shard}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        dist.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        for name, wrap in wrappers.items():
            with tuning.install() as installed:
                error = relative_difference([losses(torch.compile(wrap(copy.deepcopy(model))))], [expected])
            if not error < 1e-4:
                raise AssertionError(f"under {name} the losses differ by {error:.2g}")
            figures |= {f"{name}_covered_percent": 100 * installed.coverage.share, f"{name}_error": error}
    return figures


@torch.no_grad()
def export() -> Figures:
    """The package gives its result in a process with no toolkit, and is timed here, in turns with the tuned model."""
    model, ids = _LogProbabilities(_llama()), _ids(16, 1024)
    tuning = tk.tune(model, ids, budget_s=10, **_QUIET)
    with tempfile.TemporaryDirectory() as folder:
        path = tuning.export(model, (ids,), Path(folder, "model.pt2"))
        torch.save(ids, Path(folder, "ids.pt"))
        _python(folder, "-c", _SERVE)
        error = relative_difference([torch.load(Path(folder, "served.pt"))], [tuning.compiled(ids)])
        package = packaging.load(str(path))
    if not error < 0.01:
        raise AssertionError(f"the package's result is {error:.2g} from the tuned model's")
    result = tk.bench({"default": torch.compile(model), "toolkit": tuning.compiled, "package": package}, ids)
    times = {f"{name}_us": result[name].median_us for name in ("default", "toolkit", "package")}
    return {**times, "package_over_toolkit_x": times["toolkit_us"] / times["package_us"], "package_error": error}


@torch.no_grad()
def sizes() -> Figures:
    """A sweep over three lengths, beside torch.compile(dynamic=True) at five others."""
    model = _LogProbabilities(_llama())
    shapes = {length: (_ids(16, length),) for length in (128, 512, 2048)}
    sweep = tk.tune(model, sweep=shapes, dynamic=True, budget_s=10, **_QUIET)
    contenders, figures = {"default": torch.compile(model, dynamic=True), "toolkit": sweep.compiled}, {}
    for length in (700, 200, 384, 1100, 1792):
        result = tk.bench(contenders, _ids(16, length))
        if (difference := result["toolkit"].difference) is None or not difference < 0.01:
            raise AssertionError(f"at {length} the result is {difference} from the default's")
        figures[f"at_{length}_x"] = result["default"].median_us / result["toolkit"].median_us
    return {**figures, "covered_percent": 100 * sweep.compiled.coverage.share}


CASES = {"trainer": trainer, "generate": generate, "ranks": ranks, "export": export, "sizes": sizes}
