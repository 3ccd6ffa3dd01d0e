"""Saved results to explore, and larger or stranger ones made from them."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import toolkit
from toolkit.records import files
from toolkit.records.compilation import Step
from toolkit.records.kernel import Launch, Origin, Place
from toolkit.records.timing import Timing
from toolkit.records.tuning import Finalist, Trial

RMS_NORM = Path(toolkit.__file__).parent / "benchmarks" / "landscapes" / "rms_norm.json"
ADD_RELU = Path(__file__).parent.parent / "samples" / "compilation.v1.json"
# Its winner is rewritten, and like all files of the first release it lacks the winner's helpers.
CROSS_ENTROPY = Path(__file__).parent / "cross_entropy.json"


def chain(length):
    """The sample's kernel, `length` times in a row, each from a Python line of its own."""
    c = files.read(ADD_RELU)
    nodes = [Origin(f"n{at}", "aten.relu.default", place=Place("m.py", at + 1, f"step({at})")) for at in range(length)]
    kernel = replace(c.kernels[0], module="", binary=replace(c.kernels[0].binary, stages={}))
    kernels = [
        replace(
            kernel,
            name=f"link_{at}",
            origins=(node,),
            line_origins=tuple(place and 0 for place in kernel.line_origins),
            launches=(Launch((node.node,), (f"op{at}",)),),
            findings=tuple(replace(finding, kernel=f"link_{at}") for finding in kernel.findings),
        )
        for at, node in enumerate(nodes)
    ]
    steps = [Step((f"op{at}",), (f"n{at}",), "", (at - 1,) if at else ()) for at in range(length)]
    graph = replace(c.graphs[0], nodes=tuple(nodes), steps=tuple(steps))
    return replace(c, graphs=(graph,), kernels=tuple(kernels), findings=())


def crowded():
    """10,000 trials of two variants, with made-up figures. A tenth are wrong, and a rewrite wins."""
    t, draw = files.read(RMS_NORM), random.Random(0)
    trials = [
        Trial({"A": a, "B": b, "C": c}, "ok", variant, draw.uniform(10, 90), "", draw.randrange(16, 255))
        if c
        else Trial({"A": a, "B": b, "C": c}, "wrong", variant, reason="it skips the tail")
        for variant, a, b, c in itertools.product(("default", "peel"), range(25), range(20), range(10))
    ]
    trials[-1] = best = replace(trials[-1], median_us=5.0)
    kernel = replace(
        t.kernels[0],
        trials=tuple(trials),
        default=trials[1].config,
        finalists=(Finalist(best.config, "peel", Timing.of([5.0])),),
        source="def k(x, A: int, B: int, C: int):\n    slow(x)\n    store(x)",
        winning_source="def k(x, A: int, B: int, C: int):\n    head(x)\n    fast(x)\n    store(x)",
    )
    return replace(t, kernels=(kernel,))
