"""A sweep with dynamic sizes is one compilation, whose kernels launch the winner of the nearest size."""

import warnings
from dataclasses import replace

import pytest
import torch

import toolkit as tk
from tests.shipping.test_install import emulated
from toolkit.autotune.sweep import Sweep
from toolkit.errors import ToolkitWarning
from toolkit.records.timing import Timing
from toolkit.records.tuning import Finalist, SweepRecord

BLOCKS = {64: 1, 256: 2, 2048: 4}  # by the length of a row


def normalised(x):
    return x.softmax(-1)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """As if each length had another winner, of which one is a rewrite."""
    settings = {"target": "h100", "trials": 1, "variants": False, "store": False, "progress": False}
    compiled = tk.tune(normalised, sweep={n: (torch.ones(4, n),) for n in BLOCKS}, dynamic=True, **settings)
    tunings = {}
    for length, block in BLOCKS.items():
        (kernel,) = (record := compiled[length].record).kernels
        won = Finalist(
            kernel.default | {"XBLOCK": block}, "row_reciprocal" if block == 2 else "default", Timing.of([1.0])
        )
        tunings[str(length)] = replace(record, basis="measured", kernels=(replace(kernel, finalists=(won,)),))
    return tk.load(Sweep(SweepRecord(tunings)).save(tmp_path_factory.mktemp("sweep") / "sweep.json"))


@pytest.mark.contract
def test_one_compilation_is_right_at_every_size_and_warns_outside_the_range(sweep):
    def check(fn, length):
        x = torch.randn(4, length)
        torch.testing.assert_close(fn(x), normalised(x.double()).float())

    def work(blocks):
        fast = sweep.apply(normalised, strict=True)
        with warnings.catch_warnings(action="error", category=ToolkitWarning):
            for length in (1000, 64, 100, 200, 2048):  # the first is none of the sweep's, and gives the size hints
                check(fast, length)
        with pytest.warns(ToolkitWarning, match="r0_numel is 5,000, and was swept from 64 to 2,048"):
            check(fast, 5000)
        with sweep.install(strict=True):
            check(torch.compile(normalised), 300)
        with warnings.catch_warnings(action="error", category=ToolkitWarning):
            check(sweep[64].apply(normalised), 700)
        return blocks, len(fast.switch.wrappers), {pin.variant for pin in fast.pinned().pinned}

    assert emulated(work) == ([4, 1, 1, 2, 4, 4, 2, 1], 1, {"default", "row_reciprocal"})


def test_inspection_shows_the_winner_for_its_size_and_a_static_sweep_is_refused(sweep):
    with warnings.catch_warnings(action="ignore", category=ToolkitWarning):  # this machine is not the sweep's
        fast = sweep.apply(normalised)
    (kernel,) = tk.inspect(fast, torch.ones(4, 300), target="h100").kernels
    assert (kernel.config_basis, kernel.config["XBLOCK"]) == ("tuned", 2)
    static = {label: replace(tuning, dynamic=False) for label, tuning in sweep.record.tunings.items()}
    with pytest.raises(tk.ToolkitError, match="static sizes"):
        Sweep(SweepRecord(static)).apply(normalised)
