"""`passes.apply`: a function or module, compiled with graph passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph

from toolkit.compiler import callables
from toolkit.compiler.plan import Plan, Stage
from toolkit.errors import ToolkitError
from toolkit.passes.builtin import ALTERNATIVES, BUILT_IN
from toolkit.passes.checking import run_checked
from toolkit.passes.definition import Pass
from toolkit.passes.memory_budget import budget_named
from toolkit.records.passes import PassOutcome


@dataclass(frozen=True, eq=False)
class CheckedPass:
    """A pass in a plan. Each use has an object of its own, by which its matches are counted."""

    definition: Pass

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def stage(self) -> Stage:
        return self.definition.stage

    @property
    def digest(self) -> str:
        return self.definition.digest

    def __call__(self, graph: Graph) -> PassOutcome:
        return run_checked(self.definition, graph)


def planned(passes: Sequence[str | Pass] | None = None) -> tuple[CheckedPass, ...]:
    """For `Plan.passes`: these passes, where a string names a built-in one. With None, those of `BUILT_IN`."""
    if not isinstance(passes, (list, tuple, type(None))):
        raise ToolkitError(f"The passes are a {type(passes).__name__}. Give a list, such as ['attention_masks'].")
    return tuple(CheckedPass(_looked_up(each)) for each in (BUILT_IN if passes is None else passes))


def _looked_up(given: Any) -> Pass:
    if isinstance(given, Pass):
        return given
    if not isinstance(given, str):
        raise ToolkitError(f"{given!r:.60} is no pass. Decorate a function of a graph with @passes.graph_pass.")
    known = BUILT_IN | ALTERNATIVES
    if (found := known.get(given) or budget_named(given)) is None:
        raise ToolkitError(f"No built-in pass is named {given!r:.60}. They are: {', '.join(known)}.")
    return found


def apply(fn: Callable[..., Any], passes: Sequence[str | Pass] | None = None, **settings: Any) -> Any:
    """Compile `fn` with graph passes, and with no search. With no list, every built-in pass runs where it matches.

    Stage by stage, the passes run in the order given, after those that `fn` has already. `settings` are those of
    `torch.compile`. After a call, `.matches` has the counts, and `.pass_report` has the lines too.

    >>> fast = passes.apply(model, ["attention_masks", my_pass])
    """
    if not callable(fn) or isinstance(fn, Pass):
        raise ToolkitError("passes.apply takes a function or module first, and then a list of passes.")
    plan = callables.plan_of_settings("passes.apply", settings)
    return callables.apply(fn, plan.then(Plan(passes=planned(passes))))
