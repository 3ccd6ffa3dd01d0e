"""What graph passes did to a compiled callable."""

from dataclasses import dataclass, replace

from toolkit.records.base import Record
from toolkit.records.kernel import Place


@dataclass(frozen=True)
class PassOutcome:
    """`matches` counts the places that a pass changed, and `places` has their lines, each once.

    `problems` says why the pass was left out of a graph.
    """

    name: str
    stage: str
    matches: int = 0
    places: tuple[Place, ...] = ()
    problems: tuple[str, ...] = ()

    def __add__(self, other: "PassOutcome") -> "PassOutcome":
        places, problems = dict.fromkeys(self.places + other.places), dict.fromkeys(self.problems + other.problems)
        return replace(self, matches=self.matches + other.matches, places=(*places,), problems=(*problems,))


@dataclass(frozen=True, repr=False)
class PassReport(Record, kind="passes", version=1):
    """What each pass has done to the graphs that were compiled so far. `report["name"]` is one pass's outcome."""

    outcomes: tuple[PassOutcome, ...]
    has_run: bool

    def __getitem__(self, name: str) -> PassOutcome:
        return {outcome.name: outcome for outcome in self.outcomes}[name]
