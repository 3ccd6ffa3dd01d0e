"""One tuning for each of several shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

from toolkit.autotune.result import Tuning
from toolkit.autotune.settings import Settings
from toolkit.autotune.shippable import Shippable
from toolkit.errors import ToolkitError
from toolkit.records import display
from toolkit.records.base import Result
from toolkit.records.tuning import DEFAULT, Config, SweepRecord
from toolkit.views import sweep as views

if TYPE_CHECKING:
    from toolkit.compiler.plan import TunedPlan


class Sweep(Result[SweepRecord], Shippable):
    """`sweep[label]` is that shape's Tuning. With `dynamic=True` the sweep itself applies, to every size.

    >>> fast = tk.tune(model, sweep={n: (ids[:, :n],) for n in (128, 512, 2048)}, dynamic=True).compiled
    """

    def __init__(self, record: SweepRecord, live: Mapping[str, Tuning] | None = None) -> None:
        super().__init__(record)
        if record.basis == "recorded":
            self.record = replace(record, tunings={k: replace(t, basis="recorded") for k, t in record.tunings.items()})
        self.tunings = dict(live or {label: Tuning(tuning) for label, tuning in self.record.tunings.items()})

    def __getitem__(self, label: object) -> Tuning:
        return self.tunings[str(label)]

    @cached_property
    def compiled(self) -> Any:
        """The function as one compilation, in which each kernel launches the winner of the nearest swept size."""
        from toolkit.compiler import callables

        original, own = callables.split(next(iter(self.tunings.values())).compiled)
        return self.apply(callables.apply(original, replace(own, tuned=None)))

    def apply(self, fn: Any, options: Mapping[str, Any] | None = None, strict: bool = False) -> Any:
        """`fn` as one compilation that picks winners by size. Outside the swept range it is right too, and warns."""
        from toolkit._seam.inductor.backend import check_options
        from toolkit.compiler import callables
        from toolkit.compiler.plan import Plan

        if not callable(fn):
            raise ToolkitError(f"Apply a sweep to the function or module that was tuned, not a {type(fn).__name__}.")
        return callables.apply(fn, Plan(check_options(options), tuned=replace(self.tuned_plan(), strict=strict)))

    def tuned_plan(self) -> "TunedPlan":
        """One compilation has one set of passes and settings: those that won on most shapes, or else on the last."""
        if not all(tuning.record.dynamic for tuning in self.tunings.values()):
            raise ToolkitError(
                "This sweep has static sizes. Use sweep[label] for one shape, or tune with dynamic=True."
            )
        plans = [tuning.tuned_plan() for tuning in reversed(self.tunings.values())]
        chosen = max(plans, key=lambda one: sum(one.plan.settings == other.plan.settings for other in plans))
        return reduce(
            lambda merged, other: other.beside(merged), [each for each in plans if each is not chosen], chosen
        )

    def table(self) -> "display.DataFrame":
        """A row for each kernel and shape. `changed` marks a winner that measurably beats the previous shape's."""
        return display.frame(views.rows(self.record))

    def plot(self, kernel: str | None = None) -> Any:
        """Each winner's time on every shape."""
        return views.plot(self.record, kernel)


def run(shapes: Any, settings: Settings, tune_one: Callable[[Sequence[Any], Settings], Tuning]) -> Sweep:
    """Earlier winners are finalists on each later shape, so a winner changes only when it really loses."""
    if not isinstance(shapes, Mapping) or not shapes or not all(isinstance(a, (tuple, list)) for a in shapes.values()):
        raise ToolkitError('sweep= maps a label to a tuple of arguments, such as {"1k": (x,), "4k": (y,)}.')
    tunings: dict[str, Tuning] = {}
    favoured: dict[str, list[Config]] = {}
    for label, args in shapes.items():
        try:
            tunings[str(label)] = tuning = tune_one(args, replace(settings, favoured=favoured))
        except KeyboardInterrupt:
            if not tunings:
                raise
            break
        for kernel in tuning.record.used:
            if kernel.winner and kernel.winner.variant == DEFAULT:
                favoured[kernel.name] = [kernel.winner.config, *favoured.get(kernel.name, ())]
        if tuning.record.ended == "interrupt":
            break
    records = {label: tuning.record for label, tuning in tunings.items()}
    return Sweep(SweepRecord(records, "compiled" if settings.target else "measured"), tunings)
