"""`tk.substitute`: compile an unmodified model with some of its ops or subgraphs swapped."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch.fx import Graph

from toolkit._seam.lowering import frames, graphs
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.lowering import swapping
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.swapping import Counts, Rule
from toolkit.records.op import SubstitutionReport


class _Tally:
    """The matches in the latest compilation of each frame."""

    def __init__(self, rules: list[Rule]) -> None:
        self.rules = rules
        self.frames: dict[Hashable, tuple[Hashable, Counts]] = {}
        self.has_run, self.has_news = False, True
        self.warned: set[str] = set()

    def rewrite(self, graph: Graph) -> None:
        frame, compilation = frames.current_frame(), graphs.compilation()
        frames.note_use("tk.substitute", id(self))
        if frame not in self.frames or self.frames[frame][0] != compilation:
            self.frames[frame] = compilation, Counter()
        assert graph.owning_module is not None
        self.frames[frame][1].update(swapping.rewrite(graph.owning_module, self.rules))
        self.has_news = True

    def report(self) -> SubstitutionReport:
        total = sum((counts for _, counts in self.frames.values()), Counter())
        return SubstitutionReport(swapping.summary(self.rules, total), self.has_run)

    def warn(self) -> None:
        """Warn once of each problem, whichever call compiles the place that has it."""
        self.has_run, self.has_news = True, False
        for swap in self.report().swaps:
            if swap.problem and swap.problem not in self.warned:
                self.warned.add(swap.problem)
                warnings.warn(swap.problem, ToolkitWarning, stacklevel=4)


class Substituted:
    """A compiled model with swaps. Matching happens as it compiles, so the counts are there after the first call."""

    _tally: _Tally

    @property
    def report(self) -> SubstitutionReport:
        return self._tally.report()

    @property
    def matches(self) -> dict[Any, int]:
        """How many places each pattern matched, by the keys that were given."""
        return {rule.key: swap.matches for rule, swap in zip(self._tally.rules, self.report.swaps, strict=True)}

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_()


def substitute(model: Callable[..., Any], swaps: Mapping[Any, Callable[..., Any]], **settings: Any) -> Any:
    """Compile `model` with each pattern swapped for its replacement. The model itself is not changed.

    A pattern is an op, such as `torch.tanh`, or a function whose calls are matched as a subgraph. `settings` are
    those of `torch.compile`. After a call, `.matches` has the counts, and a pattern with none has been warned of.

    >>> fast = tk.substitute(model, {torch.tanh: tanh_approx, lambda x: x * torch.sigmoid(x): my_silu})
    """
    if not callable(model) or not isinstance(swaps, Mapping) or not swaps:
        raise DefinitionError("tk.substitute takes a function or module, and a dict such as {torch.tanh: fast_tanh}.")
    if unknown := settings.keys() - {"dynamic", "fullgraph", "mode", "options"}:
        raise DefinitionError(f"tk.substitute has no {min(unknown)}=. It takes dynamic, fullgraph, mode and options.")
    rules = [Rule(key, replacement) for key, replacement in swaps.items()]
    if isinstance(model, Substituted):
        rules, model = [rule for rule in model._tally.rules if rule.key not in swaps] + rules, model._original  # type: ignore[attr-defined]
    tally, model = _Tally(rules), graphs.uncompiled(model)
    frames.drop_superseded("", None)
    try:
        compiled = graphs.compile_with_pass(model, tally.rewrite, settings)
    except RuntimeError as error:
        raise ToolkitError(f"tk.substitute: {str(error).split(', known options')[0]:.200}") from None

    def call(*args: Any, **kwargs: Any) -> Any:
        result = compiled(*args, **kwargs)
        if tally.has_news:
            tally.warn()
        return result

    return graphs.presenting(compiled, call, Substituted, _tally=tally, _original=model)
