"""How many places a callable's substitutions matched. They are counted as it compiles, wherever that is."""

import warnings
import weakref
from collections import Counter
from collections.abc import Hashable

from torch.fx import Graph

from toolkit._seam.dynamo import frames
from toolkit.compiler.plan import Substitutions
from toolkit.errors import ToolkitWarning
from toolkit.records.op import SubstitutionReport

# The latest counts of each set of substitutions, by `id`, which a fork shares with its parent.
Counts = dict[int, Counter[Hashable]]
_latest: Counts = {}


class MatchCounter:
    """Runs the substitutions of one compiled callable, and counts the matches in each frame's latest compilation."""

    def __init__(self, substitutions: Substitutions) -> None:
        self.substitutions = substitutions
        self._frames: dict[Hashable, tuple[Hashable, Counter[Hashable]]] = {}
        self._warned: set[str] = set()
        self._has_news = True
        weakref.finalize(substitutions, _latest.pop, id(substitutions), None)

    def rewrite(self, graph: Graph) -> None:
        frame, compilation = frames.current_frame(), frames.current_compilation()
        frames.note_use("tk.substitute", id(self))
        if frame not in self._frames or self._frames[frame][0] != compilation:
            self._frames[frame] = compilation, Counter()
        self._frames[frame][1].update(self.substitutions.rewrite(graph))
        self._has_news = True

    def after_call(self) -> None:
        """Warn once of each problem, whichever call compiles the place that has it."""
        if not self._has_news:
            return
        self._has_news = False
        _latest[id(self.substitutions)] = sum((counts for _, counts in self._frames.values()), Counter())
        for swap in self.report().swaps:
            if swap.problem and swap.problem not in self._warned:
                self._warned.add(swap.problem)
                warnings.warn(swap.problem, ToolkitWarning, stacklevel=4)

    def report(self) -> SubstitutionReport:
        counts = _latest.get(id(self.substitutions))
        return self.substitutions.report(counts or Counter(), has_run=counts is not None)


def latest() -> Counts:
    """In a child: the counts to hand to `adopt` in its parent."""
    return _latest


def adopt(counts: Counts) -> None:
    _latest.update(counts)
