"""The state of the search over one kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from toolkit.autotune.jobs import Job, Launchable
from toolkit.autotune.space import Space, identity
from toolkit.autotune.strategies import Sampler
from toolkit.records.target import MAX_GRID
from toolkit.records.timing import TIE_FRACTION
from toolkit.records.tuning import DEFAULT, Config, Finalist, KernelTuning, Trial

_ENOUGH, _PATIENCE = 40, 20


class Pruned(Exception):
    """A config that cannot work, for a reason that is known before it is compiled."""


def check_grid(grid: Sequence[int]) -> None:
    for axis, size, limit in zip("xyz", grid, MAX_GRID, strict=True):
        if not 0 <= size <= limit:
            raise Pruned(f"its grid has {size:,} blocks along {axis}, and the limit is {limit:,}")


@dataclass(eq=False)
class VariantSearch:
    """The search over one variant's configs. `candidate` raises Pruned for one that cannot work."""

    name: str
    space: Space
    candidate: Callable[[Config], Launchable]
    key: str = ""
    source: str = ""
    explanation: str = ""
    sampler: Sampler = field(init=False)
    stalled: bool = False  # it has nothing to propose until a result comes in

    @property
    def is_settled(self) -> bool:
        """Whether it has had a fair number of results, and the latest of them have gained nothing that counts."""
        times = list(self.sampler.times_us.values())
        return len(times) >= _ENOUGH and min(times[:-_PATIENCE]) <= (1 + TIE_FRACTION) * min(times)


@dataclass(eq=False)
class Task:
    """A kernel, its arguments and what is known so far. With no `job` it is only compiled.

    `trusted` says that what its outputs should be is known: from Inductor's own config or from the user's function.
    `conditions` is all that a stored trial depends on, beside the kernel and the platform.
    """

    about: KernelTuning
    variants: list[VariantSearch]
    job: Job | None
    conditions: str
    trusted: bool
    reference: Launchable | None = None
    favoured: Sequence[Config] = ()
    trials: dict[tuple[str, str], Trial] = field(default_factory=dict)
    built: dict[tuple[str, str], Launchable] = field(default_factory=dict)
    finalists: list[Finalist] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    started: int = 0
    tried_beyond: set[tuple[str, str]] = field(default_factory=set)  # configs outside a variant's space
    abandoned: bool = False
    stake_us: float | None = None  # what a step loses in this kernel, where that was measured

    def put(self, trial: Trial) -> None:
        self.trials[trial.variant, identity(trial.config)] = trial

    def variant(self, name: str) -> VariantSearch:
        return next(variant for variant in self.variants if variant.name == name)

    def candidate(self, trial: Trial) -> Launchable:
        built = self.built.get((trial.variant, identity(trial.config)))
        return built or self.variant(trial.variant).candidate(trial.config)

    def with_status(self, *statuses: str) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.status in statuses]

    @property
    def leader(self) -> Trial | None:
        return min(self.with_status("ok"), key=lambda trial: trial.median_us or 0, default=None)

    @property
    def default_trial(self) -> Trial | None:
        return self.trials.get((DEFAULT, identity(self.about.default or {})))

    @property
    def weight_us(self) -> float:
        """Its stake, or else the time that a call spends in it: a guess until its default has run."""
        if self.stake_us is not None:
            return self.stake_us
        measured = self.default_trial.median_us if self.default_trial else None
        return max(self.about.launches, 1) * (measured or 2 + self.about.bytes_moved / 2e6)

    def is_hopeless(self, variant: VariantSearch) -> bool:
        """Whether a variant has been tried enough, and lies too far behind another, to be worth more trials."""
        best_us = min(other.sampler.best_us for other in self.variants)
        tried = len(variant.sampler.times_us) - variant.space.required
        margin = math.inf if tried < 4 else 2.0 if tried < 14 else 1.15 if tried < 30 else 1.04
        return variant.sampler.best_us > margin * best_us
