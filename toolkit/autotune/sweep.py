"""One tuning for each of several shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from toolkit.autotune.result import Tuning
from toolkit.autotune.settings import Settings
from toolkit.errors import ToolkitError
from toolkit.records import display
from toolkit.records.base import Result
from toolkit.records.tuning import DEFAULT, Config, SweepRecord
from toolkit.views import sweep as views


class Sweep(Result[SweepRecord]):
    """`sweep[label]` is that shape's Tuning."""

    def __init__(self, record: SweepRecord, live: Mapping[str, Tuning] | None = None) -> None:
        super().__init__(record)
        if record.basis == "recorded":
            self.record = replace(record, tunings={k: replace(t, basis="recorded") for k, t in record.tunings.items()})
        self.tunings = dict(live or {label: Tuning(tuning) for label, tuning in self.record.tunings.items()})

    def __getitem__(self, label: object) -> Tuning:
        return self.tunings[str(label)]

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
