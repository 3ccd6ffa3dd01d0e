"""Which changes to compile the whole step with, and which to keep. It takes plain data, and touches no GPU."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from toolkit.errors import ToolkitError
from toolkit.passes import ALTERNATIVES
from toolkit.passes.memory_budget import budget_name
from toolkit.records.timing import Timing
from toolkit.records.tuning import ChangeStatus, ChangeTrial, StepTrial

Changes = tuple[str, ...]
_WORTH = 0.002  # of the step's time: a pass that gains less on its subgraphs is not taken on their word
_BUDGET_TRIES = 3
_CHEAP_SHARE = 0.45  # of a transformer's activations, about so much is computed again with few matmuls or none
_LEAST_SHARE = 0.1  # below it, the backward pass computes so much again at once that the peak rises


@dataclass(frozen=True)
class Measured:
    """A step beside the one that it was timed in turns with. `matches` is by pass.

    `activation_bytes` is what its forward pass leaves for the backward pass.
    """

    trial: StepTrial
    rival: StepTrial | None = None
    matches: dict[str, int] = field(default_factory=dict)
    activation_bytes: int = 0


class StepFailure(NamedTuple):
    status: ChangeStatus
    reason: str


_SUPERSEDED = StepFailure("superseded", "another pass has taken its places")


class Steps(Protocol):
    def measure(self, changes: Changes, rival: Changes | None) -> Measured | StepFailure:
        """Compile the step with these changes, check it, and time it in turns with one that was measured before."""

    def has_time(self) -> bool:
        """Whether another compilation would end within the budget."""


def is_faster(new: Timing, old: Timing) -> bool:
    return new.median_us < old.median_us and not new.ties(old)


class GraphSearch:
    """With `host_counts`, a step's time is its wall time. Under CUDA graphs only the time on the GPU will be left.

    There is no `default` if that ran out of memory.
    """

    def __init__(
        self, steps: Steps, default: Measured | None, rows: Sequence[ChangeTrial], limit_bytes: float, host_counts: bool
    ) -> None:
        self._steps, self._limit, self._host_counts = steps, limit_bytes, host_counts
        self._failures: dict[Changes, StepFailure] = {} if default else {(): StepFailure("too large", "")}
        self._lost: set[str] = set()  # their reasons say why they were once left out
        self.rows = {row.name: row for row in rows}
        self.measured, self.best = [default] if default else [], default

    def run(self, settings: Callable[[StepTrial], Sequence[str]]) -> None:
        """`settings` names the options that a step's launches point to."""
        if winners := self._winners():
            together = self._try(winners, force=self.best is None)
            if self.best is not together and len(winners) > 1 and not (self.best is None and _is_too_large(together)):
                self._try(winners[:1], force=self.best is None)
                self._add_each(winners[1:])
        if not self._fits(self.best):
            self._fit(winners)
        assert self.best is not None
        names = settings(self.best.trial)
        self.rows |= {name: ChangeTrial(name, "setting", "not tried") for name in names}
        self._add_each([*self._untimed(), *names, *self._doubtful()])

    def review(self) -> tuple[ChangeTrial, ...]:
        """The rows as they stand, with those that are kept first."""
        kept, winners = self.kept, self._winners()
        rows = [replace(row, kept=row.name in kept) for row in self.rows.values()]
        for place, row in enumerate(rows):
            if row.kept and row.status != "faster":
                rows[place] = replace(row, status="saves memory", reason=row.reason * (row.name not in self._lost))
            elif not row.kept and self.best and row.name in self.best.trial.changes:
                rows[place] = replace(row, status=_SUPERSEDED.status, reason=_SUPERSEDED.reason)
            elif row.name in winners:
                rows[place] = replace(row, reason="the step failed or lost with all winners, and the budget is spent")
            elif row.status == "not tried" and row.gain_us is not None:
                rows[place] = replace(row, status="no gain")
        return tuple(sorted(rows, key=lambda row: (not row.kept, not row.matches, -(row.gain_us or 0))))

    @property
    def kept(self) -> Changes:
        """In the order in which they apply."""
        matches = self.best.matches if self.best else {}
        return tuple(name for name in (self.best.trial.changes if self.best else ()) if matches.get(name, 1))

    def _open(self) -> list[ChangeTrial]:
        return [row for row in self.rows.values() if row.kind == "pass" and row.status == "not tried"]

    def _step_us(self) -> float:
        return self.measured[0].trial.gpu.median_us if self.measured and self.measured[0].trial.gpu else 0.0

    def _winners(self) -> Changes:
        """Where two want the same place, the earlier one gets it, so the larger gain goes first."""
        rows = [row for row in self._open() if (row.gain_us or 0) > _WORTH * self._step_us()]
        rows = [row for row in rows if row.gain_us and row.gain_us > 0.02 * (row.subgraphs_us or 0)]
        return tuple(row.name for row in sorted(rows, key=lambda row: (row.name in ALTERNATIVES, -(row.gain_us or 0))))

    def _untimed(self) -> list[str]:
        return [row.name for row in self._open() if row.gain_us is None]

    def _doubtful(self) -> list[str]:
        """A subgraph's edges cannot fuse with its neighbours, so what nearly ties there may win in the step."""
        rows = [row for row in self._open() if row.subgraphs_us and row.name not in ALTERNATIVES]
        shares = {
            row.name: (row.gain_us or 0) / (row.subgraphs_us or 1)
            for row in rows
            if (row.subgraphs_us or 0) > 0.02 * self._step_us()
        }
        return sorted((name for name in shares if shares[name] > -0.1), key=lambda name: -shares[name])

    def _add_each(self, names: Sequence[str]) -> None:
        for name in names:
            changes = self.best.trial.changes if self.best else ()
            if name not in changes and self._steps.has_time():
                self._try((*changes, name), force=self.best is None)

    def _fits(self, step: Measured | StepFailure | None) -> bool:
        return isinstance(step, Measured) and step.trial.peak_bytes <= self._limit

    def _try(self, changes: Changes, force: bool = False) -> Measured | StepFailure:
        """The step becomes the best if it is faster and does not stop it from fitting, or with `force` if it runs."""
        base = self.best.trial.changes if self.best else None
        step = self._steps.measure(changes, base)
        new = [name for name in changes if name not in (base or ())]
        if isinstance(step, StepFailure):
            self._failures[changes] = step
            if len(new) == 1:
                self._leave_out(new[0], step)
            return step
        self.measured.append(step)
        wins = self._wins(step)
        is_too_large = not self._fits(step) and (self._fits(self.best) or not wins)
        for name in new:
            if step.matches.get(name) == 0:
                self._leave_out(name, _SUPERSEDED)
                continue
            status = "too large" if is_too_large else "faster" if wins else "no gain"
            self._update(name, status=status, step_us=step.trial.step.median_us, peak_bytes=step.trial.peak_bytes)
            if len(new) == 1 and step.rival:
                self._update(
                    name, gain_us=self._time(step.rival).median_us - self._time(step.trial).median_us, subgraphs_us=None
                )
        if wins and step.rival and len(new) > 1:
            self._note_overlap([name for name in new if step.matches.get(name) != 0], step.rival, step.trial)
        if force or (wins and not is_too_large):
            self.best = step
        return step

    def _note_overlap(self, names: Sequence[str], old: StepTrial, new: StepTrial) -> None:
        """Two passes on the same attention each gain most of what both do."""
        gain_us = self._time(old).median_us - self._time(new).median_us
        if len(names) > 1 and 0 < 1.25 * gain_us < sum(self.rows[name].gain_us or 0 for name in names):
            others = ", ".join(names[1:])
            note = f"together with {others} it took {gain_us / 1e3:.3g} ms off the step, so their gains do not add up"
            self._update(names[0], reason="; ".join(filter(None, [self.rows[names[0]].reason, note])))

    def _time(self, trial: StepTrial) -> Timing:
        return trial.step if self._host_counts else trial.gpu or trial.step

    def _wins(self, step: Measured) -> bool:
        """Where the host holds both steps up alike, the one that leaves the GPU less to do wins."""
        new, old = step.trial, step.rival
        if old is None or is_faster(self._time(old), self._time(new)):
            return False
        return is_faster(self._time(new), self._time(old)) or bool(new.gpu and old.gpu and is_faster(new.gpu, old.gpu))

    def _update(self, name: str, **fields: Any) -> None:
        self.rows[name] = replace(self.rows.get(name) or ChangeTrial(name, "setting", "not tried"), **fields)

    def _leave_out(self, name: str, why: StepFailure) -> None:
        self._lost.add(name)
        self._update(name, status=why.status, reason=why.reason)

    def _fit(self, winners: Changes) -> None:
        """With and without the passes that save memory: the likelier winner first, and the other if there is time."""
        start = self.best
        changes = start.trial.changes if start else winners
        least = 0.02 * (start.trial.peak_bytes if start else self._limit)
        usable = [
            row for row in self.rows.values() if row.status in ("not tried", "no gain", "too large", "superseded")
        ]
        # The cheapest for what it saves comes first.
        ranked = sorted((row for row in usable if row.saved_bytes > least), key=_us_lost_a_byte)
        savers = tuple(row.name for row in ranked)
        # A subgraph that was too large to run alone is the likeliest to hold the peak.
        firsts = [(*savers, *self._untimed()), savers, ()]
        if start:
            firsts.insert(0, self._enough(ranked, start))
        bases = [(*first, *(name for name in changes if name not in first)) for first in dict.fromkeys(firsts)]
        fitting: list[Measured] = []
        for base in bases:
            if not fitting or self._steps.has_time():
                self.best = start
                fitting += [step for step in self._with_budgets(base, start) if self._fits(step)]
        if not fitting:
            lowest = min(self.measured, key=lambda step: step.trial.peak_bytes, default=None)
            raise ToolkitError(_too_large(self._limit, lowest.trial if lowest else None))
        self.best = min(fitting, key=lambda step: self._time(step.trial).median_us)

    def _enough(self, savers: Sequence[ChangeTrial], start: Measured) -> Changes:
        """Those that cost no time, and as many others as leave the rest of the cut to a mild activation budget.

        One that was superseded would take its places back from a pass that gains more.
        """
        chosen, over = [], start.trial.peak_bytes - self._limit - _CHEAP_SHARE * start.activation_bytes
        for row in (row for row in savers if row.status != "superseded"):
            if over > 0 or (row.gain_us or 0) > -_WORTH * self._step_us():
                chosen.append(row.name)
                over -= row.saved_bytes
        return (*chosen, *(self._untimed() if over > 0 else ()))

    def _with_budgets(self, base: Changes, start: Measured | None) -> Iterator[Measured]:
        """The peak falls about in line with the budget, by as much as the saved activations take."""
        step = start if start and base == start.trial.changes else self._failures.get(base) or self._try(base)
        share, slope = 1.0, 0.0
        for tries_left in reversed(range(_BUDGET_TRIES + 1)):
            if isinstance(step, Measured):
                yield step
                slope = slope or float(step.activation_bytes or step.trial.peak_bytes / 2)
                wanted = share - 1.05 * (step.trial.peak_bytes - self._limit) / slope
            elif _is_too_large(step):
                wanted = share / 2
            else:
                return
            if self._fits(step) or share <= _LEAST_SHARE or not tries_left:
                return
            lower = max(_LEAST_SHARE, min(share - 0.05, math.floor(20 * wanted) / 20))
            earlier, step = step, self._try((*base, name := budget_name(lower)))
            if isinstance(step, Measured) and step.matches.get(name) == 0:  # there is no backward pass
                del self.rows[name]
                return
            if isinstance(step, Measured) and isinstance(earlier, Measured):
                slope = max((earlier.trial.peak_bytes - step.trial.peak_bytes) / (share - lower), slope / 4)
            share = lower


def _us_lost_a_byte(row: ChangeTrial) -> float:
    return -(row.gain_us or 0) / row.saved_bytes


def _is_too_large(step: Measured | StepFailure) -> bool:
    return isinstance(step, StepFailure) and step.status == "too large"


def _too_large(limit_bytes: float, lowest: StepTrial | None) -> str:
    reached = "each ran out of memory"
    if lowest:
        changes = ", ".join(lowest.changes) or "no change"
        reached = f"the lowest peak reached is {lowest.peak_bytes / 1e9:.3g} GB, with {changes}"
    return (
        f"No step that was tried fits in memory_gb={limit_bytes / 1e9:g}: {reached}. Raise the limit, or use a smaller "
        "batch. tk.profile(...).memory() shows what holds the peak."
    )
