"""Strategies, replayed on landscapes that were recorded on an H200."""

import math

import pytest

import toolkit as tk
from toolkit.autotune.space import Space, product
from toolkit.autotune.strategies import STRATEGIES, Sampler
from toolkit.benchmarks import strategies as benchmark


@pytest.fixture(scope="module")
def landscape():
    return benchmark.landscapes()["softmax_wide"]


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    if request.param == "optuna":
        pytest.importorskip("optuna")
    return request.param


def test_the_default_strategy_ends_within_one_percent_after_48_trials():
    figures = benchmark.replayed("model")
    assert figures["landscapes"] == 17 and figures["above_best_percent"] < 1
    assert benchmark.replayed("random")["above_best_percent"] > 3  # so the landscapes are not simply flat


def test_a_replay_starts_from_inductors_choice_and_invents_no_time(landscape, strategy):
    replay = landscape.replay(strategy, trials=30, seed=1)
    (found,), (whole,) = replay.kernels, landscape.kernels
    assert found.trials[0].config == whole.default and 3 < len(found.trials) <= 30
    assert all(trial in whole.trials and found.trials.count(trial) == 1 for trial in found.trials)
    assert replay.speedup >= 1 and "Replayed from times recorded on NVIDIA H200" in repr(replay)
    assert landscape.replay(strategy, trials=30, seed=1).record == replay.record


def test_an_exhaustive_replay_finds_the_recorded_best(landscape):
    assert landscape.replay("exhaustive", trials=None).trials.median_us.min() == landscape.trials.median_us.min()


@pytest.mark.parametrize("axes", [{"A": [1]}, {"A": [0, 1, 2], "MODE": ["x", "y", None], "FLAG": [True, False]}])
@pytest.mark.parametrize("time_us", [None, 5.0])
def test_a_search_ends_on_odd_spaces_where_all_fail_or_all_tie(strategy, axes, time_us):
    configs = product(axes)
    sampler = Sampler(Space.of(configs[:1], configs), STRATEGIES[strategy], 0, None)
    while batch := sampler.take(3):
        for index in batch:
            sampler.tell(index, time_us)
    assert sampler.best_us == (time_us or math.inf)
    assert len(sampler.times_us) == len(configs) or (strategy == "coordinate" and time_us)


def test_a_users_strategy_is_used_and_held_to_the_rules(landscape):
    class Backwards:
        def __init__(self, space, seed):
            self.left = list(range(space.required, len(space)))

        def propose(self, times_us, pending, count):
            return [self.left.pop() for _ in range(count)]

    class Stuck(Backwards):
        def propose(self, times_us, pending, count):
            return [0]

    assert landscape.replay(Backwards, trials=20).record.strategy == "Backwards"
    with pytest.raises(tk.ToolkitError, match="must return new indices"):
        landscape.replay(Stuck)


def test_beyond_a_space_lie_the_missing_neighbours_alone():
    space = Space.of([], ({"a": a, "b": b} for a in (1, 2, 4) for b in (1, 2, 4) if a * b <= 4))
    assert space.beyond({"a": 1, "b": 1}) == []
    assert space.beyond({"a": 2, "b": 2}) == [{"a": 4, "b": 2}, {"a": 2, "b": 4}]
