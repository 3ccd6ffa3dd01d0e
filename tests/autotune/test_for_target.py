"""With no GPU, tk.tune compiles a space in worker processes, and reports resources and no times."""

import os
import signal
import time

import pytest
import torch
import triton

import toolkit as tk
from tests.autotune.kernels import add_one, covering
from toolkit.autotune.executors import LocalExecutor

X, OUT = torch.zeros(2, 4096).unbind()


def compile_space(tune, kernel=add_one, x=X, **settings):
    return tune(kernel, x, OUT, 4000, **{"grid": covering(4000), "target": "h100", **settings})


@pytest.mark.contract
def test_a_hand_written_kernel_is_specialised_as_a_launch_would_be(tune):
    space = [{"BLOCK": 512}, {"BLOCK": 100}, {"BLOCK": 4096, "num_warps": 1, "maxnreg": 32}]
    trials = compile_space(tune, space=space).trials
    assert list(trials.status) == ["compiled", "compile-error", "compiled"] and trials.median_us.isna().all()
    assert trials.load_bytes[0] == 16 and "power of 2" in trials.reason[1]
    assert trials.registers[2] <= 32 and trials.spills[2] > 0
    assert compile_space(tune, x=X[1:], space=space[:1]).trials.load_bytes[0] == 4


def test_a_function_is_compiled_forward_and_backward_and_nothing_wins(tune):
    x = torch.empty(512, 1024, device="meta", requires_grad=True)
    tuning = tune(lambda x: x.softmax(-1), x, backward=True, target="a100", trials=2, variants=False)
    assert [(kernel.direction, kernel.kind) for kernel in tuning.kernels] == [
        ("forward", "persistent reduction"),
        ("backward", "persistent reduction"),
    ]
    assert set(tuning.trials.status) == {"compiled"} and tuning.trials.is_default.sum() == 2
    assert tuning.best is None and tuning.speedup is None and "nothing was timed" in repr(tuning)
    with pytest.raises(tk.ToolkitError, match="nothing won"):
        _ = tuning.compiled


def test_a_wider_space_runs_only_new_trials_and_an_edited_helper_all(tune, cell, tmp_path):
    helper = "@triton.jit\ndef scale(v):\n    return {} * v\n"
    cell(helper.format(2))
    kernel = cell(
        "@triton.jit\ndef scaled(x, out, n, BLOCK: tl.constexpr):\n"
        "    at = tl.arange(0, BLOCK)\n    tl.store(out + at, scale(tl.load(x + at)))\n"
    )["scaled"]
    stored = lambda blocks, **more: list(
        compile_space(tune, kernel, space={"BLOCK": blocks}, store=tmp_path / "s", **more).trials.from_store
    )
    assert stored([64]) == [False]
    assert stored([64, 128]) == [True, False]
    assert stored([64], target="a100") == [False]
    cell(helper.format(3))
    assert stored([64, 128]) == [False, False]


def test_an_autotune_list_with_heuristics_pruning_and_constraints(tune):
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
    prune = {"early_config_prune": lambda configs, named, **_: [c for c in configs if c.kwargs["BLOCK"] > 32]}
    kernel = triton.autotune(configs, [], prune)(triton.heuristics({"FAULT": lambda named: ""})(add_one))
    tuning = compile_space(
        tune, kernel, space={"num_warps": [1, 2]}, constraints=lambda c: c["BLOCK"] * c["num_warps"] == 128
    )
    assert tuning.trials[["BLOCK", "num_warps"]].values.tolist() == [[64, 2], [128, 1]]


def test_a_grid_past_the_gpus_limit_is_pruned_with_the_reason(tune):
    trials = compile_space(
        tune, space={"BLOCK": [1, 2]}, grid=lambda meta: (1, triton.cdiv(65537, meta["BLOCK"]))
    ).trials
    assert list(trials.status) == ["pruned", "compiled"] and "65,537 blocks along y" in trials.reason[0]


def test_an_amd_option_is_part_of_a_config_there(tune):
    assert list(compile_space(tune, space={"BLOCK": 256, "waves_per_eu": 2}, target="mi300x").trials.status) == [
        "compiled"
    ]


def test_a_compiler_that_dies_fails_its_own_trial_alone(tune, cell):
    kernel = cell(
        "@triton.constexpr_function\ndef fragile(block):\n"
        "    return __import__('os')._exit(1) if block == 64 else block\n"
        "@triton.jit\ndef kernel(x, out, n, BLOCK: tl.constexpr):\n    tl.store(out, fragile(BLOCK))\n"
    )["kernel"]
    trials = compile_space(tune, kernel, space={"BLOCK": [64, 32]}, executor=LocalExecutor(workers=1)).trials
    assert list(trials.status) == ["compile-error", "compiled"] and "crashed" in trials.reason[0]


def test_the_budget_and_an_interrupt_each_keep_what_is_done(tune):
    class Impatient:
        def __init__(self, space, seed):
            pass

        def propose(self, times_us, pending, count):
            if times_us:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(30)
            return []

    space = {"BLOCK": [32, 64, 128, 256], "num_stages": range(1, 30)}
    for settings, ending in [({"budget_s": 1e-3}, "budget"), ({"strategy": Impatient}, "interrupt")]:
        tuning = compile_space(tune, space=space, **settings)
        assert tuning.record.ended == ending and 1 <= len(tuning.trials) < 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"space": [triton.Config({"BLOCK": 64}, pre_hook=print)]}, "has a pre_hook"),
        ({"space": {"BLOCK": 64, "waves_per_eu": 2}}, "'waves_per_eu' is no parameter of add_one"),
        ({"space": {"BLOCK": 64, "num_consumer_groups": 2}}, "'num_consumer_groups' is no parameter"),
        ({"space": {"BLOCK": 64, "ptx_options": "-o /tmp/x"}}, "takes text"),
        ({"space": {"BLOCK": 64}, "budget": 3}, "'budget' is no parameter of add_one, no option of tk.tune"),
        ({"space": {"num_warps": 4}}, "gets no value for BLOCK"),
        ({"space": {"BLOCK": 64, "n": 3}}, "both an argument and part of the space"),
        ({"space": {"BLOCK": []}}, "at least one value"),
        ({"space": {"BLOCK": [torch.float32]}}, "cannot be part of a config"),
        ({"space": {"BLOCK": range(10**12)}}, "the limit is 50,000"),
        ({}, "nothing to search"),
        ({"space": {"BLOCK": 64}, "grid": None}, "needs its grid"),
        ({"space": {"BLOCK": 64}, "grid": lambda meta: (meta["TYPO"],)}, "grid or a heuristic fails"),
        ({"space": {"BLOCK": 64}, "constraints": lambda c: False}, "No config meets"),
        ({"space": {"BLOCK": 64}, "constraints": lambda c: c["TYPO"]}, "A constraint raised"),
        ({"strategy": "annealing"}, "no strategy 'annealing'"),
        ({"budget_s": float("nan")}, "number above zero"),
        ({"trials": 0}, "not a count"),
        ({"executor": "slurm"}, "is unknown"),
        ({"target": "h1000"}, "no target"),
    ],
)
def test_bad_input_is_refused_by_name(tune, settings, message):
    with pytest.raises(tk.ToolkitError, match=message):
        compile_space(tune, **settings)


def test_tensors_that_are_not_on_a_gpu_get_advice_and_no_times():
    with pytest.raises(tk.ToolkitError, match='With target="h100" it compiles'):
        tk.tune(torch.sin, X)


def test_load_width_is_that_of_the_loop_rather_than_of_a_stray_load(tune):
    x, scale = torch.empty(2048, 50257, dtype=torch.bfloat16, device="meta"), torch.empty(2048, device="meta")
    settings = {"target": "h100", "trials": 1, "variants": False}
    assert set(tune(lambda x, scale: (x.float().sum(1) * scale).sin(), x, scale, **settings).trials.load_bytes) == {2}


def test_a_variants_source_holds_its_helpers(tune):
    x = torch.empty(2048, 50257, dtype=torch.bfloat16, device="meta")
    space = {"XBLOCK": 1, "R0_BLOCK": 2048, "num_warps": 16}
    sources = tune(lambda x: x.float().log_softmax(-1)[:, 0], x, target="h100", space=space).kernels[0].variant_sources
    assert all("def fold_softmax(" in sources[name] for name in sources if "block_max" in name)
    assert any("block_max" in name for name in sources)


def test_a_gather_counts_the_rows_that_it_reads_and_leaves_other_kernels_their_rewrites(tune):
    meta = lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype, device="meta")
    args = meta(4_000_000, 1024), meta(16, dtype=torch.int64), meta(64, 5001)
    tuning = tune(lambda table, ids, x: (table[ids], x.softmax(-1)), *args, target="h100", trials=1)
    gather, softmax = sorted(tuning.kernels, key=lambda kernel: kernel.kind)
    assert gather.bytes_moved == 2 * 16 * 1024 * 2 + 16 * 8 and softmax.bytes_moved == 2 * 64 * 5001 * 2
    assert softmax.variant_sources


def test_in_deterministic_mode_sums_and_scans_keep_inductors_config(tune):
    x, options = torch.empty(1 << 22, device="meta"), {"deterministic": True}
    tuning = tune(lambda x: (x.cumsum(0), x.view(1024, -1).sum(1)), x, target="h100", options=options)
    assert {kernel.kind: len(kernel.trials) for kernel in tuning.kernels} == {"split scan": 1, "reduction": 1}


def test_keywords_that_share_an_options_name_go_through_kwargs(tune):
    logits, labels = torch.empty(8, 100, device="meta"), torch.empty(8, dtype=torch.int64, device="meta")
    settings = {"target": "h100", "trials": 1, "variants": False}
    assert tune(torch.nn.functional.cross_entropy, logits, kwargs={"target": labels}, **settings).kernels
