"""Tunings as text, HTML, tables, code and plots."""

from dataclasses import replace

import pytest
import triton

import toolkit as tk
from toolkit.autotune.result import Tuning
from toolkit.autotune.sweep import Sweep
from toolkit.benchmarks.strategies import landscapes
from toolkit.records.timing import Timing
from toolkit.records.tuning import SweepRecord, Trial


@pytest.fixture(scope="module")
def recorded():
    return landscapes()


def test_a_recorded_tuning_names_its_gpu_wherever_it_shows(recorded):
    tuning = recorded["rms_norm"]
    texts = [repr(tuning), tuning._repr_html_()]
    for kind in ("heatmap", "resources", "progress", "roofline", "speedup"):
        figure = tuning.plot(kind)
        assert figure._repr_png_().startswith(b"\x89PNG")
        texts.append(figure.get_supxlabel())
    assert all("Recorded on NVIDIA H200, torch 2.11.0" in text for text in texts)


def test_the_heat_map_holds_the_least_time_of_each_pair_and_marks_both_configs(recorded):
    tuning = recorded["rms_norm"]
    axes = tuning.plot("heatmap", x="R0_BLOCK", y="num_warps").axes[0]
    least = tuning.trials.pivot_table("median_us", "num_warps", "R0_BLOCK", "min")
    assert axes.images[0].get_array().filled(0).tolist() == least.fillna(0).values.tolist()
    assert [line.get_label() for line in axes.lines] == ["winner", "Inductor's choice"]


def test_the_winner_is_code_that_runs(recorded):
    tuning = recorded["rms_norm"]
    config = eval(tuning.code(), {"triton": triton})
    fastest = tuning.trials.loc[tuning.trials.median_us.idxmin()]
    assert (config.kwargs["R0_BLOCK"], config.num_warps) == (fastest.R0_BLOCK, fastest.num_warps) and fastest.is_winner


def test_text_from_a_file_stays_text(recorded):
    hostile = "<script>alert(1)</script>\nimport os $\\frac{$"
    (kernel,) = recorded["rms_norm"].kernels
    trials = (*kernel.trials, Trial({hostile: hostile, "status": 1}, "crashed", reason=hostile))
    kernel = replace(kernel, name=hostile, explanation=hostile, trials=trials)
    tuning = Tuning(replace(recorded["rms_norm"].record, name=hostile, notes=(hostile,), kernels=(kernel,)))
    assert "<script" not in tuning._repr_html_() and "\nimport os" not in tuning.code()
    assert tuning.plot()._repr_png_() and tuning.trials.status.iloc[-1] == "crashed"


def test_a_sweep_shows_where_the_winner_changes(recorded):
    first, other = recorded["rms_norm"].record, recorded["softmax_wide"].record
    other = replace(other, kernels=(replace(other.kernels[0], name=first.kernels[0].name),))
    sweep = Sweep(SweepRecord({"a": first, "b": first, "c": other}, "recorded"))
    assert list(sweep.table().changed) == [False, False, True]
    assert len(sweep.plot().axes[0].lines) == 2 and "3 shapes" in sweep._repr_html_()


def test_times_of_different_gpus_are_not_drawn_together(recorded):
    tuning = recorded["rms_norm"]
    elsewhere = Tuning(replace(tuning.record, platform=replace(tuning.record.platform, card="NVIDIA L4")))
    with pytest.raises(tk.ToolkitError, match="different GPUs"):
        tuning.plot("progress", beside=[elsewhere])


@pytest.mark.parametrize("choices", [{"kind": "pie"}, {"kernel": 9}, {"x": "ZBLOCK"}, {"kind": "resources", "x": "y"}])
def test_an_unknown_plot_kernel_or_axis_is_refused(recorded, choices):
    with pytest.raises(tk.ToolkitError, match="no (plot|kernel|parameter|resource)"):
        recorded["rms_norm"].plot(**choices)


def test_a_tie_allows_for_noise():
    steady, noisy = Timing(100, 99.9, 100.1, 41), Timing(102, 97, 107, 41)
    assert steady.ties(replace(steady, median_us=100.1)) and steady.ties(noisy)
    assert not steady.ties(Timing(102, 101.9, 102.1, 41))
