"""Which configs to try next. A strategy sees indices into a space and times, and nothing of the GPU."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import numpy as np

from toolkit.autotune import surrogate
from toolkit.autotune.space import Space, identity
from toolkit.errors import ToolkitError
from toolkit.machine import require

Times = Mapping[int, float]


class Strategy(Protocol):
    """What `strategy=` builds from `(space, seed)`."""

    def propose(self, times_us: Times, pending: Collection[int], count: int) -> list[int]:
        """Up to `count` new indices. A failed config's time is infinite. With nothing pending, [] ends the search."""


class Exhaustive:
    """Every config, in the order of the space."""

    def __init__(self, space: Space, seed: int) -> None:
        self.order = list(range(len(space)))

    def propose(self, times_us: Times, pending: Collection[int], count: int) -> list[int]:
        untried = (index for index in self.order if index not in times_us and index not in pending)
        return list(itertools.islice(untried, count))


class Random(Exhaustive):
    """Every config, in a seeded random order."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        random.Random(seed).shuffle(self.order)


class CoordinateDescent:
    """From the best config so far, one step along each axis; then along two at once. Ends at a local best."""

    def __init__(self, space: Space, seed: int) -> None:
        axes = space.axes
        ranks = [[values.index(config.get(name)) for name, values in axes.items()] for config in space.configs]
        self.ranks = np.array(ranks).reshape(len(space), len(axes))
        self.start = Random(space, seed)

    def propose(self, times_us: Times, pending: Collection[int], count: int) -> list[int]:
        if not any(map(math.isfinite, times_us.values())):
            return [] if pending else self.start.propose(times_us, pending, 1)
        steps = np.abs(self.ranks - self.ranks[min(times_us, key=times_us.__getitem__)])
        for reach in (1, 2):
            near = np.flatnonzero((steps.max(axis=1, initial=0) == 1) & (steps.sum(axis=1) == reach)).tolist()
            if unknown := [index for index in near if index not in times_us]:
                return [index for index in unknown if index not in pending][:count]
        return []


class ModelGuided:
    """A random start, then the configs that a Gaussian process over the results finds most promising."""

    START, FITTED, CONSIDERED = 8, 200, 4000

    def __init__(self, space: Space, seed: int) -> None:
        self.start = Random(space, seed)
        self.points = surrogate.features(space)
        self.chance = np.random.default_rng(seed)

    def propose(self, times_us: Times, pending: Collection[int], count: int) -> list[int]:
        if len(times_us) < self.START:
            # Many idle cores must not spend the whole search before the first results are in.
            return self.start.propose(times_us, pending, min(count, max(2 * self.START - len(pending), 0)))
        untried = np.setdiff1d(np.arange(len(self.points)), [*times_us, *pending])
        if len(untried) > self.CONSIDERED:
            untried = self.chance.choice(untried, self.CONSIDERED, replace=False)
        tried = sorted(times_us, key=times_us.__getitem__)[: self.FITTED]
        times = [times_us[index] for index in tried]
        return surrogate.most_promising(self.points, tried, times, sorted(pending), untried, count)


class Optuna:
    """Optuna's TPE sampler, over the rank of each parameter's value."""

    def __init__(self, space: Space, seed: int) -> None:
        import optuna

        self.space, self.axes, self.rest = space, space.axes, Random(space, seed)
        self.places = {identity({n: c.get(n) for n in self.axes}): i for i, c in enumerate(space.configs)}
        self.ranges = {n: optuna.distributions.IntDistribution(0, len(values) - 1) for n, values in self.axes.items()}
        self.told: set[int] = set()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        finally:
            optuna.logging.set_verbosity(verbosity)

    def propose(self, times_us: Times, pending: Collection[int], count: int) -> list[int]:
        import optuna

        for index in sorted(times_us.keys() - self.told):
            ranks = {name: values.index(self.space.configs[index].get(name)) for name, values in self.axes.items()}
            self.study.add_trial(optuna.create_trial(params=ranks, distributions=self.ranges, value=times_us[index]))
            self.told.add(index)
        chosen: list[int] = []
        for _ in range(4 * count):  # it may draw a config that is taken, or outside the space
            trial = self.study.ask(self.ranges)
            self.study.tell(trial, state=optuna.trial.TrialState.FAIL)
            drawn = self.places.get(identity({name: self.axes[name][rank] for name, rank in trial.params.items()}))
            if drawn is not None and drawn not in times_us and drawn not in pending and drawn not in chosen:
                chosen.append(drawn)
            if len(chosen) == count:
                break
        return chosen + self.rest.propose(times_us, [*pending, *chosen], count - len(chosen))


StrategyFactory = Callable[[Space, int], Strategy]

STRATEGIES: dict[str, StrategyFactory] = {
    "model": ModelGuided,
    "exhaustive": Exhaustive,
    "random": Random,
    "coordinate": CoordinateDescent,
    "optuna": Optuna,
}


def lookup(strategy: Any) -> tuple[str, StrategyFactory]:
    """The name and the factory that `strategy=` means."""
    if callable(strategy):
        return getattr(strategy, "__name__", "custom"), strategy
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise ToolkitError(f"There is no strategy {strategy!r:.40}. Name one of {', '.join(STRATEGIES)}, or a class.")
    if strategy == "optuna":
        require('strategy="optuna"', "optuna")
    return strategy, STRATEGIES[strategy]


class Sampler:
    """One strategy at work on one space: the required configs first, none twice, and at most `limit` in all."""

    def __init__(self, space: Space, factory: StrategyFactory, seed: int, limit: int | None) -> None:
        self.space, self.strategy = space, factory(space, seed)
        self.limit = len(space) if limit is None else limit
        self.times_us: dict[int, float] = {}
        self.pending: set[int] = set()

    def take(self, count: int) -> list[int]:
        """Indices to try now. They stay pending until `tell`."""
        taken = self.pending | self.times_us.keys()
        chosen = [index for index in range(self.space.required) if index not in taken][:count]
        room = min(count, min(self.limit, len(self.space)) - len(taken)) - len(chosen)
        if room > 0:
            proposed = self.strategy.propose(self.times_us, self.pending | set(chosen), room)[:room]
            if len({*proposed} - taken - {*chosen}) < len(proposed) or not {*proposed} <= {*range(len(self.space))}:
                raise ToolkitError(f"The strategy proposed {proposed}. It must return new indices into space.configs.")
            chosen += proposed
        self.pending.update(chosen)
        return chosen

    def tell(self, index: int, median_us: float | None) -> None:
        self.pending.discard(index)
        self.times_us[index] = math.inf if median_us is None else median_us

    @property
    def best_us(self) -> float:
        return min(self.times_us.values(), default=math.inf)
