"""Where a callable's substitutions and graph passes matched. They are counted as it compiles, wherever that is."""

import functools
import json
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import astuple
from typing import Any

from torch.fx import Graph

from toolkit._seam.dynamo import frames
from toolkit._seam.inductor import backend
from toolkit.compiler.plan import PlannedPass, Substitutions
from toolkit.errors import ToolkitWarning
from toolkit.records.kernel import Place
from toolkit.records.op import SubstitutionReport
from toolkit.records.passes import PassOutcome, PassReport

# The latest counts of each set of substitutions and each pass, by `id`, which a fork shares with its parent.
Counts = dict[int, Any]
_latest: Counts = {}


class _Tally:
    """The sum over each frame's latest compilation. It is kept in `_latest` for as long as `owner` lives."""

    def __init__(self, owner: object, zero: Any) -> None:
        self._key, self._zero = id(owner), zero
        self._frames: dict[Hashable, dict[Hashable, Any]] = {}
        weakref.finalize(owner, _latest.pop, self._key, None)

    def add(self, found: Any) -> None:
        current = frames.current_compilation()
        frame = next((frame for frame, each in self._frames.items() if current in each), frames.current_frame())
        compilations = self._frames.setdefault(frame, {})
        compilations[current] = compilations.get(current, self._zero) + found
        self.publish()

    def publish(self) -> None:
        _latest[self._key] = sum(([*each.values()][-1] for each in self._frames.values()), self._zero)


class MatchCounter:
    """Runs the substitutions of one compiled callable, and counts their matches."""

    def __init__(self, substitutions: Substitutions) -> None:
        self.substitutions = substitutions
        self._tally = _Tally(substitutions, Counter())
        self._warned: set[str] = set()
        self._has_news = True

    def rewrite(self, graph: Graph) -> None:
        frames.note_use("tk.substitute", id(self))
        self._tally.add(self.substitutions.rewrite(graph))
        self._has_news = True

    def after_call(self) -> None:
        """Warn once of each problem, whichever call compiles the place that has it."""
        if not self._has_news:
            return
        self._has_news = False
        self._tally.publish()
        for swap in self.report().swaps:
            if swap.problem and swap.problem not in self._warned:
                self._warned.add(swap.problem)
                warnings.warn(swap.problem, ToolkitWarning, stacklevel=4)

    def report(self) -> SubstitutionReport:
        counts = _latest.get(id(self.substitutions))
        return self.substitutions.report(counts or Counter(), has_run=counts is not None)


class PassCounter:
    """Runs the graph passes of one compiled callable, and keeps their outcomes."""

    def __init__(self, passes: Sequence[PlannedPass]) -> None:
        self.passes = passes
        self._tallies = [_Tally(each, PassOutcome(each.name, each.stage)) for each in passes]
        self._problems: set[str] = set()
        self._unreported: list[str] = []

    def for_slots(self) -> list[backend.NamedPass]:
        runs = (functools.partial(self._run, position) for position in range(len(self.passes)))
        return [backend.NamedPass(each.stage, each.name, run) for each, run in zip(self.passes, runs, strict=True)]

    def _run(self, position: int, graph: Graph) -> None:
        outcome = self.passes[position](graph)
        if outcome.stage == "post_grad":  # at a cache hit it will not run, and must still be counted
            backend.note_in_cache(json.dumps([self._late().index(position), *astuple(outcome)]))
        else:
            self._add(position, outcome)

    def _late(self) -> list[int]:
        """The positions of the post-grad passes. Plans that share a cache entry may differ in their other passes."""
        return [position for position, each in enumerate(self.passes) if each.stage == "post_grad"]

    def read_note(self, note: str) -> None:
        late, name, stage, matches, places, problems = json.loads(note)
        self._add(self._late()[late], PassOutcome(name, stage, matches, (*(Place(*p) for p in places),), (*problems,)))

    def _add(self, position: int, outcome: PassOutcome) -> None:
        frames.note_use("passes.apply", id(self))
        self._tallies[position].add(outcome)
        self._unreported += [problem for problem in outcome.problems if problem not in self._problems]
        self._problems.update(outcome.problems)
        if frames.current_frame() is None:  # a backward graph, after which no call may come
            self.warn()

    def warn(self) -> None:
        """Once for each problem. It waits for the end of the call, as a warning may be set to raise."""
        while self._unreported:
            warnings.warn(self._unreported.pop(0), ToolkitWarning, stacklevel=4)

    def report(self) -> PassReport:
        outcomes: dict[str, PassOutcome] = {}
        for each in self.passes:
            zero = PassOutcome(each.name, each.stage)
            outcomes[each.name] = outcomes.get(each.name, zero) + _latest.get(id(each), zero)
        return PassReport((*outcomes.values(),), has_run=any(id(each) in _latest for each in self.passes))


def latest() -> Counts:
    """In a child: the counts to hand to `adopt` in its parent."""
    return _latest


def adopt(counts: Counts) -> None:
    _latest.update(counts)
