"""`tk.profile` with no GPU: the zoo on meta tensors beside what an H200 measured, and a model of 8B weights."""

import resource
from functools import partial

import toolkit as tk
from toolkit.benchmarks.inspection import timed
from toolkit.benchmarks.zoo import ZOO, TextModel
from toolkit.records.benchmark import Figures

NEEDS_GPU = False

# Recorded on an H200 under default torch.compile, with torch 2.11, Triton 3.6 and transformers 5.17: ms, and peak GB.
# Other versions compile other graphs. The time is a step's wall time, under CUDA graphs where that was less; for
# efficientnet it is the sum of the kernels.
RECORDED = {
    "llama": (77.8, 9.3),
    "llama_padded": (75.4, 9.3),
    "gemma2": (42.6, 8.2),
    "gpt2": (44.3, 11.7),
    "bert": (64.8, 19.4),
    "bert_padded": (35.6, 7.7),
    "t5": (53.4, 14.2),
    "vit": (36.4, 9.3),
    "swin": (28.9, 8.1),
    "convnext": (29.3, 7.6),
    "resnet50": (20.1, 5.8),
    "efficientnet": (18.2, 3.7),
    "llama_decode": (1.91, 2.6),
    "mobilenet_infer": (5.30, 0.64),
}
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def _estimate(name: str) -> Figures:
    model, args, backward = ZOO[name]("meta")
    p, (gpu_ms, peak_gb) = tk.profile(model, *args, target="h200", backward=backward), RECORDED[name]
    return {
        "gpu_ms": p.gpu_ms,
        "over_recorded_time_x": p.gpu_ms / gpu_ms,
        "peak_gb": p.peak_gb,
        "over_recorded_peak_x": p.peak_gb / peak_gb,
        "findings": ", ".join(finding.code for finding in p.findings[:5]),
    }


def llama_8b() -> Figures:
    """A training step of 32 layers on 4,096 tokens. Run it alone, since `host_gb` counts the largest child."""
    model, args, backward = TextModel("llama", "CausalLM", 1, 4096, 32, config=_LLAMA_8B)("meta")
    p, wall_s, cpu_s = timed(lambda: tk.profile(model, *args, target="h100", backward=backward))
    held_kb = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {"gpu_ms": p.gpu_ms, "peak_gb": p.peak_gb, "wall_s": wall_s, "cpu_s": cpu_s, "host_gb": held_kb / 1e6}


CASES = {name: partial(_estimate, name) for name in ZOO} | {"llama_8b": partial(llama_8b)}
