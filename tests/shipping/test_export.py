"""An exported package holds the plan, and runs where the toolkit cannot be imported."""

import subprocess
import sys

import pytest
import torch

import toolkit as tk
from tests.autotune.records import as_if_won
from tests.shipping.support import Planned, replacing, transpose_first
from tests.shipping.test_install import X, emulated, wave
from toolkit import shipping
from toolkit._seam.inductor.interception import on_autotune_block
from toolkit.compiler.switching import KernelSwitch
from toolkit.patching import Patches

aten = torch.ops.aten
SERVE = """
import sys, torch
sys.modules["toolkit"] = None
torch.save(torch._inductor.aoti_load_package("model.pt2")(torch.load("x.pt")), "y.pt")
"""


@tk.pointwise
def softsign(x):
    return x / (1 + abs(x))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return torch.tanh(torch.mm(self.weight, x)).sin()


def served(folder, x):
    torch.save(x, folder / "x.pt")
    subprocess.run([sys.executable, "-c", SERVE], cwd=folder, check=True)
    return torch.load(folder / "y.pt")


def test_substitutions_ops_and_passes_are_inside_the_package(tmp_path):
    model, x = Model(), torch.randn(4, 9)
    tuning = Planned(transpose_first, replacing("post_grad", aten.sin.default, aten.cos.default))
    fast, sizes = tk.substitute(model, {torch.tanh: softsign}), [{1: torch.export.Dim("columns")}]
    tuning.export(fast, (torch.randn(4, 5),), tmp_path / "model.pt2", dynamic_shapes=sizes, strict=True)
    expected = torch.nn.functional.softsign(model.weight.double().t() @ x.double()).cos()
    torch.testing.assert_close(served(tmp_path, x), expected.float())
    assert fast.matches == {torch.tanh: 1} and [file.name for file in tmp_path.glob("*.pt2")] == ["model.pt2"]


def test_a_failed_export_leaves_the_file_that_was_there(tmp_path):
    (path := tmp_path / "model.pt2").write_text("older")
    with pytest.raises(tk.ToolkitError, match="size|dim"):
        shipping.export(Model(), (torch.ones(3, 3),), path)
    for arguments, message in (((X, path), "a tuple"), (((X,), tmp_path / "model.so"), "ends in .pt2")):
        with pytest.raises(tk.ToolkitError, match=message):
            Planned().export(wave, *arguments)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


@pytest.mark.contract
def test_winners_launch_in_the_block_whose_binaries_are_packaged():
    tuned = as_if_won(wave, X, XBLOCK=32).tuned_plan()

    def zeros(size, stride, device, dtype, *rest):
        return torch.zeros(size, dtype=dtype)  # the block makes its arguments with the GPU's own generator

    def work(blocks):
        with Patches() as patches:
            patches.set(
                torch._inductor.select_algorithm.AlgorithmSelectorCache, generate_example_value=staticmethod(zeros)
            )
            on_autotune_block(patches, KernelSwitch(tuned.plan).add)
            torch.compile(wave, options={"triton.autotune_at_compile_time": True})(X)
        return blocks

    in_the_block, in_the_wrapper = emulated(work)
    assert in_the_block == 32 != in_the_wrapper
