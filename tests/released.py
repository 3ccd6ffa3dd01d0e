"""What a release promises, read through the public API alone, so that this file runs on every release.

To record a release, run it from a checkout of that commit:  PYTHONPATH=. python .../tests/released.py FOLDER
"""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl

import toolkit as tk

SAMPLES = Path(__file__).parent / "samples"
MODULES = ["toolkit", "toolkit.ops", "toolkit.library", "toolkit.errors", "toolkit.autotune.rewrites"]
NAMED_IN_THE_DOCS = [
    "toolkit.autotune.cluster.RayExecutor",
    "toolkit.autotune.executors.LocalExecutor",
    "toolkit.benchmarks.strategies.landscapes",
    "toolkit.codegen.Target",
    "toolkit.emulator.launching.run_generated",
    "toolkit.emulator.ptx.forms.all_forms",
]


def parameters(thing):
    """[name, kind] of each, and its default where that is a plain value."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return []
    plain = (type(None), bool, int, float, str, tuple, torch.dtype)
    default = lambda p: [] if p.default is p.empty else [repr(p.default) if isinstance(p.default, plain) else "..."]
    name = lambda p: {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, p.name)
    return [[name(p), p.kind.name, *default(p)] for p in found]


def members(label, thing):
    for name in {*dir(thing), *getattr(thing, "__dataclass_fields__", ())} - {*dir(Exception), *dir(tuple)}:
        if not name.startswith("_"):
            member = inspect.getattr_static(thing, name, None)
            yield f"{label}.{name}", parameters(member) if inspect.isfunction(member) else []


def exported(module):
    own = [name for name, value in vars(module).items() if "toolkit" in str(getattr(value, "__module__", ""))]
    return [f"{module.__name__}.{name}" for name in getattr(module, "__all__", own) if not name.startswith("_")]


def api():
    """The parameters of every public name: of modules, of their classes, and of what the tools return."""
    found = {}
    for path in [*(name for module in MODULES for name in exported(pkgutil.resolve_name(module))), *NAMED_IN_THE_DOCS]:
        thing = pkgutil.resolve_name(path)
        found[path] = parameters(thing)
        found.update(members(path, thing) if inspect.isclass(thing) else ())
    results = {path.name.split(".")[0]: tk.load(path) for path in SAMPLES.glob("*.v1.json")}
    compilation, tuning = results["compilation"], results["tuning"]
    results |= {
        "compilation.kernels[]": compilation.kernels[0],
        "compilation.graphs[]": compilation.graphs[0],
        "tuning.kernels[]": tuning.kernels[0],
        "tuning.kernels[].winner": tuning.kernels[0].winner,
        "tk.pointwise()": tk.library.gelu_tanh,
    }
    for label, result in results.items():
        found.update(members(label, result))
    usage = subprocess.check_output([sys.executable, "-m", "toolkit.benchmarks", "--help"], text=True).split("\n\n")[0]
    found |= {f"python -m toolkit.benchmarks {word}": [] for word in re.findall(r"--\w+|(?<=[{,])\w+", usage)}
    return dict(sorted(found.items()))


@triton.jit
def doubled(value):
    return 2 * value


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, doubled(tl.load(x + at, at < n)), at < n)


def step(rows, long_rows, a, b):
    return rows.softmax(-1), long_rows.var(-1), rows.t() + a.t()[:1], long_rows.flatten().cumsum(0), (a @ b).relu()


def tunings(store):
    """A function with a kernel of each kind, a backward pass with its rewrites, and a hand-written kernel."""
    meta = lambda *shape: torch.empty(shape, device="meta")
    settings = {"target": "h100", "store": store, "budget_s": 500}
    templates = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    args = meta(256, 512), meta(512, 16384), meta(256, 64), meta(64, 128)
    return {
        "kinds": tk.tune(step, *args, options=templates, variants=False, trials=1, **settings),
        "backward": tk.tune(torch.tanh, meta(2**24).requires_grad_(), backward=True, trials=3, **settings),
        "hand-written": tk.tune(scale, meta(4000), meta(4000), 4000, grid=(4,), space={"BLOCK": [1024]}, **settings),
    }


def keys(tunings):
    return {name: [[kernel.kind, kernel.key] for kernel in tuning.kernels] for name, tuning in tunings.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in api().items())
    (folder / "api.json").write_text(f"{{\n{lines}\n}}\n")
    found = {"torch": torch.__version__, "keys": keys(tunings(folder / "trials.sqlite"))}
    (folder / "keys.json").write_text(json.dumps(found, indent=1) + "\n")
