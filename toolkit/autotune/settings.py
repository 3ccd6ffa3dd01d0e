"""The options of one `tk.tune` call, checked."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from toolkit.autotune.space import Constraint
from toolkit.autotune.strategies import StrategyFactory
from toolkit.errors import ToolkitError
from toolkit.numerics.closeness import APPROXIMATION_ERROR
from toolkit.records.target import Target
from toolkit.records.tuning import Config

if TYPE_CHECKING:  # it imports Triton, which reading a saved tuning must not need
    from toolkit.autotune.executors import Executor


@dataclass(frozen=True)
class Settings:
    """See `tune` for the meanings. `favoured` configs, by kernel name, are tried first and win their ties."""

    budget_s: float
    strategy: str
    factory: StrategyFactory
    trials: int | None
    seed: int
    space: Any
    constraints: Sequence[Constraint]
    grid: Any
    reference: Callable[..., Any] | None
    dynamic: bool | None
    options: Mapping[str, Any]
    variants: bool
    approximate: bool | float
    tolerance: float | None
    timeout_s: float
    store: str | os.PathLike[str] | bool
    executor: "Executor"
    target: Target | None
    progress: bool
    passes: Sequence[Any] = ()
    searches_options: bool = False
    cuda_graphs: bool = False
    memory_gb: float | None = None
    graph_budget_s: float = 150
    favoured: Mapping[str, Sequence[Config]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_positive("budget_s", self.budget_s, may_be_infinite=True)
        check_positive("graph_budget_s", self.graph_budget_s, may_be_infinite=True)
        if self.memory_gb is not None:
            check_positive("memory_gb", self.memory_gb)
            if self.target is not None:
                raise ToolkitError("memory_gb= needs a GPU to measure on. With none, tk.profile estimates a peak.")
        if not isinstance(self.cuda_graphs, bool):
            raise ToolkitError(f"cuda_graphs={self.cuda_graphs!r:.40} makes no sense. Pass True or False.")
        check_positive("timeout_s", self.timeout_s)
        if self.timeout_s > 300:
            raise ToolkitError(f"timeout_s={self.timeout_s} is past the limit of 300 s a launch. Tune on less data.")
        check_trials(self.trials, self.seed)
        if not isinstance(self.approximate, bool):
            check_positive("approximate", self.approximate)
        if self.approximate and not self.variants:
            raise ToolkitError("Approximations are variants of a kernel, and variants=False. Drop one of the two.")
        if self.tolerance is not None and self.tolerance != 0:
            check_positive("tolerance", self.tolerance)
        if not all(map(callable, self.constraints)):
            raise ToolkitError('A constraint is a function of a config, such as lambda c: c["BLOCK"] >= 64.')
        if self.reference is not None and not callable(self.reference):
            raise ToolkitError("reference= is a function that does in PyTorch what the kernel does to its arguments.")

    @property
    def slack(self) -> float:
        """The relative error that an approximate variant may add."""
        return APPROXIMATION_ERROR if self.approximate is True else float(self.approximate)


def check_positive(name: str, value: Any, may_be_infinite: bool = False) -> None:
    number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not (number and value > 0 and (may_be_infinite or math.isfinite(value))):
        raise ToolkitError(f"{name}={value!r:.40} makes no sense. Pass a number above zero.")


def check_trials(trials: Any, seed: Any) -> None:
    if trials is not None and not (type(trials) is int and trials > 0):
        raise ToolkitError(f"trials={trials!r:.40} is not a count of configs. Pass a whole number above zero, or None.")
    if not (type(seed) is int and 0 <= seed < 2**32):
        raise ToolkitError(f"seed={seed!r:.40} is no seed. Pass a whole number from 0 to 2**32 - 1.")
