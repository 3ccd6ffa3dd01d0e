"""Which configs are right, and which one wins: the whole tuner, on emulated values and recorded times."""

import warnings

import pytest
import torch

import toolkit as tk
from tests.autotune import kernels
from tests.autotune.emulated import EmulatedGpu, recorded_times, with_emulated_gpu
from toolkit.autotune import rewrites
from toolkit.autotune.select import finalists
from toolkit.autotune.select.final_comparison import fastest
from toolkit.errors import ToolkitWarning
from toolkit.records.timing import Timing

pytestmark = pytest.mark.filterwarnings("ignore::toolkit.errors.ToolkitWarning")

TIMES = recorded_times("bias_gelu")
SPACE = {"XBLOCK": [256, 1024], "num_warps": [1, 2]}
# Inductor's own candidates have four or eight warps, and count as slow here, so that there is something to win.
BEST, SECOND = sorted(((block, warps) for block in (256, 1024) for warps in (1, 2)), key=TIMES.get)[:2]


def gpu(after_launch=lambda source, config, tensors: None):
    emulated = EmulatedGpu("bias_gelu", after_launch)
    emulated.times = {key: time_us for key, time_us in TIMES.items() if key[1] <= 2}
    emulated.times[1, 1] = 2 * max(emulated.times.values())
    return emulated


def place(config):
    return config["XBLOCK"], config["num_warps"]


def wave(x):
    return x.sin() * 3


def test_the_fastest_right_config_wins_forward_and_backward_and_is_what_launches(tmp_path):
    def skip_the_tail(source, config, tensors):
        if place(config) == BEST:
            tensors[-1][-1] = 0

    x, emulated = torch.randn(4096, requires_grad=True), gpu(skip_the_tail)

    def work(tune):
        tuning = tune(wave, x, backward=True, space=SPACE, variants=False)
        assert x.grad is None
        launched = []
        for fast in (tuning.compiled, tk.load(tuning.save(tmp_path / "t.json")).apply(wave)):
            emulated.launches.clear()
            (gradient,) = torch.autograd.grad(fast(x).sum(), x)
            torch.testing.assert_close(gradient, 3 * x.double().cos().float())
            launched += map(place, emulated.launches)
        return tuning.record, launched

    record, launched = with_emulated_gpu(emulated, work)
    assert launched == [SECOND] * 4 and [kernel.direction for kernel in record.kernels] == ["forward", "backward"]
    for kernel in record.kernels:
        assert [place(trial.config) for trial in kernel.trials if trial.status != "ok"] == [BEST]
        assert (place(kernel.winner.config), kernel.winner.timing.median_us) == (SECOND, pytest.approx(TIMES[SECOND]))
    assert record.tuned.median_us == pytest.approx(2 * TIMES[SECOND]) and record.speedup > 2


def test_a_faster_rewrite_wins_only_if_it_is_as_close_to_float64():
    def work(tune):
        @rewrites.rewrite
        def rough_sine(kernel):
            rewrites.need(kernel.replace("tl_math.sin($x)", "tl_math.sin($x) * 1.00002"), "a sine")

        @rewrites.rewrite
        def same_sine(kernel):
            rewrites.need(kernel.replace("tl_math.sin($x)", "-tl_math.sin(-$x)"), "a sine")

        return tune(wave, torch.randn(4096), space={"XBLOCK": 1024, "num_warps": 2}).record

    emulated = gpu()
    emulated.speedup = lambda source: 3 if "1.00002" in source else 2 if "-tl_math" in source else 1
    (kernel,) = with_emulated_gpu(emulated, work).kernels
    assert {trial.status for trial in kernel.trials if trial.variant == "rough_sine"} == {"inaccurate"}
    assert kernel.winner.variant in ("same_sine", "evict_first+same_sine") and kernel.winner.error < 1e-7


def test_finalists_that_keep_failing_do_not_crowd_out_a_slower_winner():
    """One slow config of the rewrite is accurate, so its others are timed. More of them fail than three finals hold."""

    def blur(source, config, tensors):
        if "-tl_math" in source and place(config) != (1024, 1):
            tensors[-1].mul_(1.00002)

    def work(tune):
        @rewrites.rewrite
        def same_sine(kernel):
            rewrites.need(kernel.replace("tl_math.sin($x)", "-tl_math.sin(-$x)"), "a sine")

        finalists.FINALISTS = 1
        return tune(wave, torch.randn(4096), space={"XBLOCK": [256, 512, 1024], "num_warps": [1, 2]}).record

    emulated = gpu(blur)
    emulated.times = {(block, warps): 100.0 for block in (256, 512, 1024) for warps in (1, 2)}
    emulated.times |= {(512, 2): 50.0, (1024, 1): 1000.0}
    emulated.speedup = lambda source: 10 if "-tl_math" in source else 1
    (kernel,) = with_emulated_gpu(emulated, work).kernels
    assert min(trial.median_us for trial in kernel.trials if trial.status == "ok") < 50
    assert (kernel.winner.variant, place(kernel.winner.config)) == ("default", (512, 2))


class Tagged(torch.Tensor):
    """A subclass that adds nothing."""


@pytest.mark.parametrize("fault", ["nan", "interrupt", "out of memory"])
def test_winners_that_do_not_pass_the_check_of_the_whole_step_are_dropped(fault):
    """The step returns nothing, so only its mutated argument can show a fault."""

    def in_the_step_alone(source, config, tensors):
        if not emulated.in_worker and config["num_warps"] <= 2:
            if fault != "nan":
                raise KeyboardInterrupt if fault == "interrupt" else torch.OutOfMemoryError
            tensors[-1].fill_(torch.nan)

    def step(weight, gradient):
        weight.sub_(gradient, alpha=0.1)

    def work(tune):
        weight, gradient = torch.ones(4096).as_subclass(Tagged), torch.ones(4096)
        tuning = tune(step, weight, gradient, space=SPACE, variants=False)
        assert weight.eq(1).all()
        tuning.compiled(weight, gradient)
        assert weight.eq(0.9).all()
        return tuning.record

    emulated = gpu(in_the_step_alone)
    record = with_emulated_gpu(emulated, work)
    (kernel,), (note,) = record.kernels, record.notes
    assert kernel.winner.config == kernel.default and record.speedup == 1
    assert ("so they are not used" if fault == "nan" else "before the winners were checked") in note
    assert (record.ended == "interrupt") == (fault == "interrupt")


def test_winners_that_passed_that_check_stay_if_there_is_no_room_to_time_the_step():
    def no_room(calls, before):
        raise torch.OutOfMemoryError

    emulated = gpu()
    emulated.time_functions = no_room
    record = with_emulated_gpu(emulated, lambda tune: tune(wave, torch.randn(4096), space=SPACE, variants=False).record)
    assert place(record.kernels[0].winner.config) == BEST and record.tuned is None
    assert "before the whole function was timed" in record.notes[0]


@pytest.mark.parametrize(
    ("tuned_us", "kept"),
    [([9, 8], 1), ([8.01, 8], 0), ([11, 12], None), ([10.01, 12], 0), ([], None)],
    ids=["another shape wins", "a tie goes to Inductor's shape", "all are slower", "a tie with default", "none passed"],
)
def test_a_function_is_never_left_slower_than_default(tuned_us, kept):
    tuned = [Timing.of([time_us] * 5) for time_us in tuned_us]
    assert fastest(Timing.of([10] * 5), tuned, ["default", "split-more"]) == kept


def statuses(tuning, by="FAULT"):
    return dict(zip(tuning.trials[by], tuning.trials.status, strict=True))


def test_configs_of_a_hand_written_kernel_that_disagree_are_judged_by_what_they_write():
    def work(tune):
        x = torch.randn(1000)
        tail = tune(kernels.add_one, x, x + 1, 1000, grid=lambda c: (1000 // c["BLOCK"],), space={"BLOCK": [512, 8]})
        halves = {"BLOCK": 1024, "FAULT": ["first half", "second half"]}
        neither = tune(kernels.add_one, x, x + 1, 1000, grid=(1,), space=halves)
        settings = {"grid": (1,), "space": {"BLOCK": 1024, "FAULT": ["adds two", ""]}}
        undecided = tune(kernels.add_one, x, x + 1, 1000, **settings)
        decided = tune(kernels.add_one, x, x + 1, 1000, reference=lambda x, out, n: x + 1, **settings)
        return statuses(tail, "BLOCK"), statuses(neither), undecided.best, statuses(decided)

    tail, neither, undecided, decided = with_emulated_gpu(gpu(), work)
    assert tail == {512: "wrong", 8: "ok"} and set(neither.values()) == {"wrong"}
    assert undecided is None and decided == {"adds two": "wrong", "": "ok"}


def test_a_stored_failure_ends_with_a_longer_time_limit_or_an_edited_helper_of_the_reference(cell, tmp_path):
    def work(tune):
        x, out = torch.ones(2, 1024).unbind()
        settings = {"grid": (1,), "space": {"BLOCK": 1024}, "store": tmp_path / "s"}

        def status(**more):
            with warnings.catch_warnings(action="ignore", category=ToolkitWarning):
                trials = tune(kernels.add_one, x, out, 1024, **settings, **more).trials
            return trials.status[0], trials.from_store[0]

        limits = [status(timeout_s=1e-6), status(timeout_s=5), status(timeout_s=5)]
        cell("def offset():\n    return 2\n")
        reference = cell("def reference(x, out, n):\n    return x + offset()\n")["reference"]
        edits = [status(reference=reference), status(reference=reference)]
        cell("def offset():\n    return 1\n")
        return limits, [*edits, status(reference=reference)]

    limits, edits = with_emulated_gpu(gpu(), work)
    assert limits == [("timeout", False), ("ok", False), ("ok", True)]
    assert edits == [("wrong", False), ("wrong", True), ("ok", False)]
