"""The PTX evaluator against what a GPU computed. `record_ptx.py` makes the recording."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.emulator import ptx_cases
from toolkit.emulator import ptx
from toolkit.emulator.floats import BF16, F16, F32, F64
from toolkit.emulator.ptx.forms import FAMILIES

FORMATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64}


@cache
def recording():
    return ptx_cases.read()[1]


def evaluated(case, inputs, **options):
    dtypes = [getattr(torch, name) for name in case.outputs]
    outputs = ptx.evaluate(case.asm, case.constraints, inputs, dtypes, case.pack, **options)
    return [output.view(torch.uint8).numpy().view(f"u{output.itemsize}") for output in outputs]


def unsigned(tensor):
    return tensor.view(torch.uint8).numpy().view(f"u{tensor.itemsize}").astype(np.uint64)


def differences(case, inputs, recorded):
    for ours, theirs in zip(evaluated(case, inputs), recorded, strict=True):
        if (wrong := np.flatnonzero(ours != theirs)).size:
            given = [f"{unsigned(tensor)[wrong[0]]:#x}" for tensor in inputs] if case.pack == 1 else "..."
            yield f"{case.name} on {given}: {ours[wrong[0]]:#x}, not {theirs[wrong[0]]:#x} ({wrong.size} differ)"


def test_the_recording_has_every_form_that_an_h100_runs():
    assert list(recording()) == ptx_cases.all_cases()
    assert len({case.name for case in recording()}) > 5000


@pytest.mark.parametrize("opcode", [*sorted(FAMILIES), "program"])
def test_the_evaluator_agrees_with_the_gpu(opcode):
    cases = {case: data for case, data in recording().items() if re.split(r"\W", case.name)[0] == opcode}
    assert cases
    faults = []
    for case, (inputs, recorded) in cases.items():
        faults += (beyond_the_bound if ptx.approximate_instructions(case.asm) else differences)(case, inputs, recorded)
    assert faults == []


def halves(bits, kind):
    bits = bits.astype(np.uint64)
    parts = np.concatenate([bits & 0xFFFF, bits >> 16]) if kind.endswith("x2") else bits
    return FORMATS[kind.removesuffix("x2")].decode(parts)


def beyond_the_bound(case, inputs, recorded):
    """The GPU must lie between the evaluator's two extremes, and agree on NaN, infinity and the sign of zero."""
    kind = case.inputs[0]
    with np.errstate(all="ignore"):
        gpu, x = halves(recorded[0], kind), halves(unsigned(inputs[0]), kind)
        low, exact, high = (halves(evaluated(case, inputs, skew=skew)[0], kind) for skew in (-1, 0, 1))
    fine = ((low <= gpu) & (gpu <= high)) | (np.isnan(gpu) & np.isnan(exact))
    fine &= (x != 0) | np.isnan(exact) | (np.signbit(gpu) == np.signbit(exact))
    if not fine.all():
        i = np.flatnonzero(~fine)[0]
        yield f"{case.name} at {x[i]!r}: {gpu[i]!r} is not in [{low[i]!r}, {high[i]!r}] ({(~fine).sum()} are not)"


@pytest.mark.parametrize(
    ("name", "function", "x", "bound"),
    [  # the PTX manual's bounds
        ("tanh.approx.f32", torch.tanh, 0.7, 2**-11 * 0.6043678),
        ("sin.approx.f32", torch.sin, 0.01, 2**-20.5),
        ("cos.approx.f32", torch.cos, 300.0, 2**-14.7),
        ("lg2.approx.f32", torch.log2, 1.01, 2**-22),
        ("ex2.approx.f32", torch.exp2, 0.3, 2 * 2**-23),
        ("rcp.approx.f32", torch.reciprocal, 0.7, 2**-23),
    ],
)
def test_skew_spans_the_manuals_bound_around_the_true_value(name, function, x, bound):
    x = torch.tensor([x])
    true = function(x.double()).item()
    for skew in (-1, 0, 1):
        (y,) = ptx.evaluate(f"{name} $0, $1;", "=f,f", [x], [torch.float32], skew=skew)
        assert y.item() == pytest.approx(true + skew * bound, rel=2**-24, abs=0)


def test_the_manual_page_lists_every_instruction():
    page = (Path(__file__).parents[2] / "docs" / "ptx.md").read_text()
    table = page[page.index("## Instructions") : page.index("## Accuracy")]
    assert set(FAMILIES) <= set(re.findall(r"`([a-z]\w*)", table))
