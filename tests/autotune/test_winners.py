"""Inspecting a tuned function, and tk.diff of a tuning, show the winners rather than Inductor's kernels."""

import warnings
from dataclasses import replace

import pytest
import torch

import toolkit as tk
from tests.autotune.records import as_if_won
from toolkit.benchmarks.strategies import landscapes
from toolkit.errors import ToolkitWarning


def normaliser(x):
    return x.float().log_softmax(-1)[:, 0]


def test_inspection_shows_a_pinned_rewrite_on_its_own_gpu_alone():
    x = torch.empty(2048, 50257, dtype=torch.bfloat16, device="meta")
    config = {"XBLOCK": 1, "R0_BLOCK": 2048, "num_warps": 2, "num_stages": 1}
    tuning = as_if_won(normaliser, x, variant="block_max+peel_rows", **config)
    with warnings.catch_warnings(action="ignore", category=ToolkitWarning):  # this machine may have no H100
        pinned = tuning.apply(normaliser)

    default, tuned = (tk.inspect(fn, x, target="h100") for fn in (normaliser, pinned))
    kernel = tuned.kernels[0]
    assert (kernel.config, kernel.config_basis, kernel.binary.warps) == (config, "tuned", 2)
    assert "LDG.E.128" in kernel.sass.replace(".EF", "") and "LDG.E.128" not in default.kernels[0].sass
    assert "narrow-access" in {f.code for f in default.findings} - {f.code for f in tuned.findings}
    assert kernel.bytes_moved == default.kernels[0].bytes_moved
    assert "load bytes: 2 -> 16" in repr(tk.diff(default, tuned))
    with pytest.warns(ToolkitWarning, match="made on NVIDIA H100"):
        assert tk.inspect(pinned, x, target="a100").kernels[0].config_basis != "tuned"


def test_a_tuning_is_compared_with_its_defaults(tmp_path):
    tuning = landscapes()["cross_entropy"]
    (kernel,), difference = tuning.kernels, tk.diff(tuning.save(tmp_path / "t.json"))
    changes = {change.what: (change.before, change.after) for change in difference.kernels[0].changes}
    assert changes["time"] == tuple(f"{one.timing.median_us:.1f} µs" for one in (kernel.baseline, kernel.winner))
    assert changes.keys() >= {name for name, value in kernel.winner.config.items() if value != kernel.default[name]}
    assert "Recorded on NVIDIA H200" in repr(difference) and not difference.kernels[0].source

    rewritten = replace(
        kernel, source="def k(x):\n    y = (x)\n    a(y)", winning_source="def k(x):\n    y = x\n    b(y)"
    )
    lines = tk.diff(replace(tuning.record, kernels=(rewritten,))).kernels[0].source.splitlines()
    assert [line for line in lines if line[0] in "+-"] == ["-    a(y)", "+    b(y)"]
    with pytest.raises(tk.ToolkitError, match="two compilations or one tuning"):
        tk.diff(3)


@pytest.mark.gpu
def test_on_a_gpu_inspection_shows_what_was_timed(tune):
    x = torch.randn(2048, 50257, dtype=torch.bfloat16, device="cuda")
    tuning = tune(normaliser, x, trials=2)
    expected, pins = tuning.compiled(x), tuning.compiled.pinned()
    kernel = tk.inspect(tuning.compiled, x).kernels[0]
    assert tuning.compiled.pinned() == pins
    winner = tuning.trials.query("is_winner").iloc[0]
    assert (kernel.config_basis, kernel.registers) == ("tuned", winner.registers)
    assert kernel.config.items() >= tuning.kernels[0].winner.config.items() and torch.equal(
        tuning.compiled(x), expected
    )
