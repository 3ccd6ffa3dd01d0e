"""Record what plain torch.compile generates on a real GPU: `python -m tests.codegen.recording FILE [FULL [NAME...]]`.

FILE gets digests, as in tests/codegen/recorded.json; FULL gets the wrappers themselves. The toolkit has no part
in this. Kernels are generated but not compiled or launched, except where Inductor times them in order to choose.
"""

import hashlib
import itertools
import json
import multiprocessing
import re
import sys
import traceback

import torch
from torch._inductor import config, graph
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from torch.utils._pytree import tree_leaves

from tests.codegen.programs import CASES

REAL = {method: getattr(CachingAutotuner, method) for method in ("precompile", "run")}
KERNEL = re.compile(r"(?s)^(\w+) = async_compile\.triton\('\w+', '''(.*?)''', device_str='cuda'\)", re.M)


def digest(text):
    """Comments hold paths and counters, and the backend's hash names the driver."""
    text = re.sub(r"(?m)^\s*#.*\n|'backend_hash': '\w+', ", "", text)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def summary(wrapper):
    """Each kernel's whole module (signature, hints and body), and the code that allocates and launches."""
    launching = wrapper.partition("del async_compile")[2].partition("\nrunner = ")[0]
    kernels = {name: digest(module.replace(name, "kernel")) for name, module in KERNEL.findall(wrapper)}
    return {"kernels": kernels, "calls": digest(launching)}


def attention_cases():
    """(dtype, head size, key heads, query length, key length, mask, causal, dropout, training)."""
    masks = (None, "bool", "float", "learnt", "3d")
    sizes = [(64, 8, 64, 64), (64, 2, 64, 64), (20, 8, 64, 64), (256, 8, 64, 64), (512, 8, 8, 8), (64, 8, 1, 64)]
    sizes += [(64, 8, 1, 1), (64, 8, 32, 64)]
    rows = itertools.product(("float32", "bfloat16", "float64"), sizes, masks, (False, True), (0.0, 0.1), (False, True))
    return [(dtype, *size, mask, causal, *rest) for dtype, size, mask, causal, *rest in rows if not (mask and causal)]


def attention_arguments(case, device):
    dtype, dim, key_heads, rows, columns, mask, causal, dropout, training = case
    made = {"dtype": getattr(torch, dtype), "device": device}
    q = torch.empty(2, 8, rows, dim, **made, requires_grad=training)
    k = torch.empty(2, key_heads, columns, dim, **made)
    masks = {
        "bool": lambda: torch.empty(rows, columns, dtype=torch.bool, device=device),
        "float": lambda: torch.empty(2, 1, rows, columns, **made),
        "learnt": lambda: torch.empty(2, 8, rows, columns, **made, requires_grad=True),
        "3d": lambda: torch.empty(1, rows, columns, **made),
    }
    return q, k, k, masks[mask]() if mask else None, dropout, causal, key_heads != 8


def record_gpu():
    import triton

    gpu = torch.cuda.get_device_properties(0)
    calls = (attention_arguments(case, "cuda") for case in attention_cases())
    return {
        "version": 1,
        "card": gpu.name,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "properties": {
            name: getattr(gpu, name) for name in dir(gpu) if type(getattr(gpu, name)) is int and "pci" not in name
        },
        "attention_backends": "".join(str(torch._fused_sdp_choice(*call[:-1], enable_gqa=call[-1])) for call in calls),
    }


def record(name):
    torch._dynamo.reset()
    wrappers = []
    graph.GraphLowering.save_output_code = wrappers.append
    config.compile_threads = 1
    case = CASES[name]("cuda")
    for method, real in REAL.items():
        setattr(CachingAutotuner, method, real if case.options else lambda *args, **kwargs: None)
    outputs = torch.compile(case.fn, dynamic=case.dynamic, options=case.options)(*case.args)
    if case.backward:
        output = tree_leaves(outputs)[0]
        output.backward(torch.ones_like(output))
    return wrappers


def main(path, full_path=None, *chosen):
    longest_first = sorted(chosen or CASES, key=lambda name: not name.startswith(("gpt", "resnet", "vit", "mm_t")))
    names = [None, *longest_first]
    found = {}
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        for name, result in pool.imap_unordered(named, names):
            found[name] = result
            wrappers = {name: found[name] for name in CASES if found.get(name)}
            programs = {name: list(map(summary, texts)) for name, texts in wrappers.items()}
            for file, content in ((path, {**found.get(None, {}), "programs": programs}), (full_path, wrappers)):
                if file:
                    with open(file, "w") as opened:
                        json.dump(content, opened, indent=1)
    print(f"recorded {len(wrappers)} of {len(CASES)} programs")


def named(name):
    try:
        with fresh_cache():
            return name, record(name) if name else record_gpu()
    except Exception:
        print(f"{name} failed: {traceback.format_exc()}")
        return name, {}


if __name__ == "__main__":
    main(*sys.argv[1:])
