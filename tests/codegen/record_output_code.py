"""Records the files that this torch writes when it is asked for its generated code. It needs no GPU.

python -m tests.codegen.record_output_code tests/samples
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import torch

import toolkit as tk
from tests.codegen import handwritten

ROOT = Path(__file__).parents[2]


def train(table, ids, weight):
    rows = table[ids]
    scores = (rows @ weight).softmax(-1)
    return scores.sort().values


def serve(x):
    y = torch.empty_like(x)
    handwritten.scale[(8,)](x, y, 1024, BLOCK=128)
    return y.view(-1)[1:].cumsum(0)


def rows(x, gain):
    return (x * gain).sum(1)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def inspect_training(**options):
    args = meta(500, 64), meta(2048, dtype=torch.int64), meta(64, 1001).detach()
    return tk.inspect(train, *args, target="h100", backward=True, options=options)


def facts(c):
    """What a reader of the files must find, as `tk.inspect` saw it inside Inductor."""
    kernels = {
        f"{k.graph} {k.name}": {
            "kind": k.kind,
            "bytes": None if k.is_cpp else k.bytes_moved,
            "signature": [[a.name, a.type, a.role, a.divisible_by_16, a.mutated] for a in k.arguments],
            "launches": len(k.launches),
        }
        for k in c.kernels
    }
    return {"kernels": kernels, "calls": [[call.name, call.kind, call.flops] for call in c.extern_calls]}


def python_lines(c):
    return [sorted({o.place.text for o in k.origins if o.place}) for k in c.kernels]


def slow(c):
    codes = "narrow-access", "atomics", "fallback", "rereads"
    return sorted([f.code, f.kernel or "", f.line or 0] for f in c.findings if f.code in codes)


PROGRAMS = {
    "train": inspect_training,
    "serve": lambda: tk.inspect(serve, torch.ones(32, 32), target="h100"),
    "dynamic": lambda: tk.inspect(rows, meta(300, 1001).detach(), meta(1001).detach(), target="h100", dynamic=True),
    "cpu": lambda: tk.inspect(rows, torch.ones(64, 100), torch.ones(100), target="cpu"),
    "cpp_wrapper": lambda: torch.compile(torch.sin, options={"cpp_wrapper": True})(torch.ones(8)),
}


def record(samples):
    version = ".".join(torch.__version__.split(".")[:2])
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(f"{samples}/output_code.{version}.zip", "w") as out:

        def keep(name, text):
            for path, stand_in in ((folder, "/job"), (str(ROOT), "/job"), (sysconfig.get_path("purelib"), "/lib")):
                text = text.replace(path, stand_in)
            out.writestr(name, text, zipfile.ZIP_DEFLATED, 9)

        for name in PROGRAMS:
            (job := Path(folder, name)).mkdir()
            settings = {"TORCH_COMPILE_DEBUG": "1", "TORCH_LOGS": "output_code", "PYTHONPATH": str(ROOT)}
            settings |= {f"{owner}_CACHE_DIR": f"{job}/cache" for owner in ("TOOLKIT", "TORCHINDUCTOR")}
            command = [sys.executable, "-m", __spec__.name, "--run", name]
            run = subprocess.run(
                command, cwd=job, env=os.environ | settings, capture_output=True, text=True, check=True
            )
            keep(f"{name}/expected.json", run.stdout)
            keep(f"{name}/job.log", run.stderr)
            for file in sorted(job.glob("torch_compile_debug/*/torchinductor/*/*")):
                keep(str(file.relative_to(folder)), file.read_text())
            for file in job.glob("cache/kernels/*.py") if name == "serve" else ():
                if "triton_per_" in (text := file.read_text()):
                    keep(f"{name}/kernel.py", text)


if __name__ == "__main__":
    if sys.argv[1] != "--run":
        record(sys.argv[1])
    elif not isinstance(c := PROGRAMS[sys.argv[2]](), torch.Tensor):
        print(json.dumps({"facts": facts(c), "python_lines": python_lines(c), "slow": slow(c)}))
