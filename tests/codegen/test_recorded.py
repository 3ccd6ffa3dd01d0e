"""With no GPU, we generate what plain torch.compile generated on a real GPU (see recording.py)."""

import json
from pathlib import Path

import pytest
import torch

import toolkit as tk
from tests.codegen import recording
from tests.codegen.programs import CASES
from tests.support import on_target
from toolkit.codegen import TARGETS
from toolkit.compiler.fake_gpu import attention

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
GPU = TARGETS["h100"]
same_torch = pytest.mark.skipif(
    torch.__version__.split("+")[0] != RECORDED["torch"].split("+")[0], reason=f"recorded on torch {RECORDED['torch']}"
)
# These few stand for all in `make contract`. `make test-all-torches` compares every program.
QUICK = ("convolutions", "attention_masked", "layer_norm_dynamic", "jagged_dynamic")
# The GPU timed its way to another answer than ours: (the graph, how many of its kernels we lack, the guess).
TIMED = {
    "mm_template": (0, 1, "template of 1 mm call"),
    "mm_template_dynamic": (0, 1, "template of 1 mm call"),
    "gpt_odd_vocabulary": (1, 0, "50257 x 2048 x 768 matmul is padded"),
}


@same_torch
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.contract] * (n in QUICK)) for n in CASES])
def test_kernels_and_launches_equal_the_gpus(name):
    case = CASES[name]("meta")
    c = tk.inspect(case.fn, *case.args, target=GPU, backward=case.backward, dynamic=case.dynamic, options=case.options)
    ours, theirs = [recording.summary(graph.wrapper) for graph in c.graphs], list(RECORDED["programs"][name])
    if name in TIMED:
        at, lacking, guess = TIMED[name]
        made, real = (set(graphs.pop(at)["kernels"].values()) for graphs in (ours, theirs))
        assert len(real - made) == lacking and any(guess in text for text in c.guesses)
    assert ours == theirs


@same_torch
@pytest.mark.contract
def test_attention_takes_the_gpus_backend():
    def choose():
        calls = (recording.attention_arguments(case, "meta") for case in recording.attention_cases())
        return [attention.backend_for(GPU, *call).value for call in calls]

    cases, ours = recording.attention_cases(), on_target(GPU, choose)
    theirs = map(int, RECORDED["attention_backends"])
    assert [case for case, a, b in zip(cases, ours, theirs, strict=True) if a != b] == []


def test_the_description_of_the_gpu_is_the_gpus_own():
    real = RECORDED["properties"]
    ours = on_target(GPU, lambda: vars(torch.cuda.get_device_properties(0)))
    shared = (ours.keys() & real.keys()) - {"total_memory"}  # the driver keeps some for itself
    assert ours["name"] == RECORDED["card"] and len(shared) >= 12
    assert {name: ours[name] for name in shared} == {name: real[name] for name in shared}
