"""Tuning hand-written kernels: no config can win by being wrong, and nothing of the user's is lost."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import triton

import toolkit as tk
from tests.autotune import kernels
from tests.autotune.kernels import add_one, covering
from toolkit import memory
from toolkit.errors import ToolkitWarning

pytestmark = pytest.mark.gpu


def statuses(tuning, by):
    return dict(zip(tuning.trials[by], tuning.trials.status, strict=True))


def vectors(n=1000):
    return torch.randn(n, device="cuda"), torch.zeros(n, device="cuda"), n


def test_trials_of_an_atomic_sum_do_not_pile_up(tune):
    x, total = torch.ones(8, device="cuda"), torch.zeros(1, device="cuda")
    tuning = tune(kernels.atomic_sum, x, total, 8, grid=covering(8), space={"BLOCK": [2, 8]})
    assert set(tuning.trials.status) == {"ok"} and total.item() == 0
    tuning.compiled(x, total, 8)
    assert total.item() == 8


def test_trials_of_an_update_in_place_do_not_pile_up(tune):
    x = torch.ones(4, device="cuda")
    tuning = tune(kernels.double, x, 4, grid=covering(4), space={"BLOCK": [2, 4]})
    assert x.tolist() == [1] * 4
    tuning.compiled(x, 4)
    assert x.tolist() == [2] * 4


def test_two_configs_that_each_write_half_are_both_rejected(tune):
    with pytest.warns(ToolkitWarning, match="No config of add_one passed"):
        tuning = tune(add_one, *vectors(), grid=(1,), space={"BLOCK": 1024, "FAULT": ["first half", "second half"]})
    assert list(tuning.trials.status) == ["wrong"] * 2 and tuning.trials.median_us.isna().all()
    with pytest.raises(tk.ToolkitError, match="leaves 500 elements of out unwritten"):
        _ = tuning.compiled


@pytest.mark.parametrize("blocks", [[512, 256, 8], [8, 512]])
def test_a_config_that_skips_the_tail_is_rejected_even_over_a_right_answer(tune, blocks):
    x, _, n = vectors()
    tuning = tune(add_one, x, x + 1, n, grid=lambda meta: (n // meta["BLOCK"],), space={"BLOCK": blocks})
    assert statuses(tuning, "BLOCK") == {block: "ok" if block == 8 else "wrong" for block in blocks}
    assert tuning.best == {"BLOCK": 8}


def test_skipping_the_tail_in_place_loses_against_a_majority(tune):
    x = torch.randn(1000, device="cuda")
    space = [{"BLOCK": 512, "num_warps": 2}, {"BLOCK": 512, "num_warps": 4}, {"BLOCK": 8, "num_warps": 1}]
    with pytest.warns(ToolkitWarning, match="give different results"):
        tuning = tune(kernels.double, x, 1000, grid=lambda meta: (1000 // meta["BLOCK"],), space=space)
    assert statuses(tuning, "BLOCK") == {512: "wrong", 8: "ok"}


def test_a_reference_decides_what_a_vote_cannot(tune):
    settings = {"grid": (1,), "space": {"BLOCK": 1024, "FAULT": ["adds two", ""]}}
    with pytest.warns(ToolkitWarning) as caught:
        assert tune(add_one, *vectors(), **settings).best is None
    assert any("Pass reference=" in str(warning.message) for warning in caught)
    tuning = tune(add_one, *vectors(), reference=lambda x, out, n: x + 1, **settings)
    assert statuses(tuning, "FAULT") == {"adds two": "wrong", "": "ok"}


def test_an_output_that_every_config_fills_in_part_is_accepted_aloud(tune):
    values, places = torch.randn(10, device="cuda"), torch.arange(0, 30, 3, device="cuda")
    out = torch.zeros(30, device="cuda")
    with pytest.warns(ToolkitWarning, match="leaves 20 elements of out unwritten"):
        tuning = tune(kernels.scatter, values, places, out, 10, grid=covering(10), space={"BLOCK": [4, 16]})
    assert set(tuning.trials.status) == {"ok"}


def test_the_search_and_the_process_outlive_stray_stores_and_a_hang(tune):
    x, out, n = vectors()
    neighbour, before = torch.full((4096,), 7.0, device="cuda"), x.clone()
    expected = {"overruns": "out-of-bounds", "wild": "crashed", "hangs": "timeout", "": "ok"}
    tuning = tune(add_one, x, out, n, grid=covering(n), space={"BLOCK": 512, "FAULT": [*expected]}, timeout_s=2)
    assert statuses(tuning, "FAULT") == expected
    assert all(tuning.trials.reason[tuning.trials.status != "ok"])
    tuning.compiled(x, out, n)
    assert torch.equal(out, before + 1) and (neighbour == 7).all()


@pytest.mark.parametrize("layout", ["contiguous", "padded", "offset"])
def test_a_mutated_gigabyte_is_restored_through_the_host(tune, monkeypatch, layout):
    rows, width = 16384, 16384
    storage = torch.randn(rows * (width + 64) + 3, device="cuda")
    stride, offset = width + 64 * (layout == "padded"), 3 * (layout == "offset")
    x, before = storage.as_strided((rows, width), (stride, 1), offset), storage.cpu()
    monkeypatch.setattr(memory, "WORKER_BYTES", 1 << 50)  # as on a GPU with no room to spare
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    tuning = tune(kernels.double_rows, x, width, stride, grid=(rows,), space={"BLOCK": [1024, 4096]})
    assert set(tuning.trials.status) == {"ok"}
    assert torch.cuda.max_memory_allocated() - resting < 256 << 20
    assert (x.shape, x.stride(), x.storage_offset()) == ((rows, width), (stride, 1), offset)
    assert torch.equal(storage.cpu(), before)


def test_the_same_code_first_and_last_is_a_tie(tune):
    x, out, n = vectors(1 << 24)
    space = [{"BLOCK": 1024, "FAULT": "first"}, *({"BLOCK": b} for b in (32, 64)), {"BLOCK": 1024, "FAULT": "last"}]
    (kernel,) = tune(add_one, x, out, n, grid=covering(n), space=space, strategy="exhaustive").kernels
    assert kernel.winner.config == space[0] and [tie.config for tie in kernel.ties] == space[-1:]


def test_a_winner_serves_misaligned_and_other_sizes(tune, tmp_path):
    x = torch.randn(5000, device="cuda")
    tuning = tune(
        add_one, x[:1024], torch.empty(1024, device="cuda"), 1024, grid=covering(1024), space={"BLOCK": [512]}
    )
    pinned = tk.load(tuning.save(tmp_path / "t.json")).apply(add_one)
    for view in (x[1:1025], x[:4999]):
        out = torch.empty(len(view), device="cuda")
        pinned[covering(len(view))](view, out, len(view))
        assert torch.equal(out, view + 1)


def test_an_autotune_list_is_searched_and_its_options_reach_the_launch(tune):
    configs = [triton.Config({"BLOCK": 4096}, num_warps=1, num_stages=2, maxnreg=regs) for regs in (32, 40)]
    kernel = triton.autotune(configs, key=[], reset_to_zero=["total"])(kernels.atomic_sum)
    x, total = torch.ones(10000, device="cuda"), torch.full((1,), torch.nan, device="cuda")
    tuning = tune(kernel, x, total, 10000, grid=covering(10000))
    assert set(tuning.trials.status) == {"ok"} and (tuning.trials.registers <= tuning.trials.maxnreg).all()
    launched = tuning.compiled(x, total.zero_(), 10000)
    assert total.item() == 10000 and launched.metadata.maxnreg == tuning.best["maxnreg"]


def test_a_kernel_from_a_cell_follows_an_edited_helper(tune, cell, tmp_path):
    helper = "@triton.jit\ndef scale(v):\n    return {} * v\n"
    cell(helper.format(2))
    kernel = cell(
        "@triton.jit\ndef scaled(x, out, BLOCK: tl.constexpr):\n"
        "    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)\n    tl.store(out + at, scale(tl.load(x + at)))\n"
    )["scaled"]
    x, out, _ = vectors(256)
    settings = {"grid": covering(256), "space": {"BLOCK": [64, 128]}, "store": tmp_path / "trials.sqlite"}
    first = tune(kernel, x, out, **settings)
    kernel[(1,)](x, out, 256)  # Triton now remembers the old helper
    assert tune(kernel, x, out, **settings).trials.from_store.all()
    cell(helper.format(3))
    edited = tune(kernel, x, out, **settings)
    edited.compiled(x, out)
    assert not edited.trials.from_store.any() and torch.equal(out, 3 * x)
    with pytest.warns(ToolkitWarning, match="a helper has changed"):
        assert not first.apply(kernel).pinned().pinned


def test_an_interrupt_returns_the_best_so_far(tune):
    class Impatient:
        def __init__(self, space, seed):
            pass

        def propose(self, times_us, pending, count):
            if len(times_us) >= 2:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(5)
            return [] if pending else [len(times_us)]

    x, out, n = vectors()
    tuning = tune(add_one, x, out, n, grid=covering(n), space={"BLOCK": [32, 64, 128, 256, 512]}, strategy=Impatient)
    assert tuning.record.ended == "interrupt" and list(tuning.trials.BLOCK) == [32, 64]
    tuning.compiled(x, out, n)
    assert torch.equal(out, x + 1)


def test_after_a_kill_only_new_trials_run(tune, tmp_path):
    script = f"""
import os, signal, torch, toolkit as tk
from tests.autotune.kernels import add_one, covering
class Doomed:
    def __init__(self, space, seed): pass
    def propose(self, times_us, pending, count):
        if len(times_us) == 2: os.kill(os.getpid(), signal.SIGKILL)
        return [] if pending else [len(times_us)]
tk.tune(add_one, torch.randn(1000, device="cuda"), torch.zeros(1000, device="cuda"), 1000, grid=covering(1000),
        space={{"BLOCK": [32, 64, 128]}}, strategy=Doomed, store={json.dumps(str(tmp_path / "s.sqlite"))})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    tuning = tune(
        add_one, *vectors(), grid=covering(1000), space={"BLOCK": [32, 64, 128, 256]}, store=tmp_path / "s.sqlite"
    )
    assert dict(zip(tuning.trials.BLOCK, tuning.trials.from_store, strict=True)) == {
        32: True,
        64: True,
        128: False,
        256: False,
    }


def test_a_sweep_times_each_winner_on_the_next_shape(tune, tmp_path):
    grid = lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)
    sweep = tune(
        add_one, sweep={"small": vectors(64), "large": vectors(1 << 20)}, grid=grid, space={"BLOCK": [32, 1024]}
    )
    assert sweep["small"].best in [finalist.config for finalist in sweep["large"].kernels[0].finalists]
    loaded = tk.load(sweep.save(tmp_path / "sweep.json"))
    assert list(loaded.table().changed) == [False, sweep["small"].best != sweep["large"].best]
    assert "Recorded on" in repr(loaded["large"]) and loaded.plot().axes
