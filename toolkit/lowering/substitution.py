"""`tk.substitute`: compile an unmodified model with some of its ops or subgraphs swapped."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph

from toolkit.compiler import callables
from toolkit.lowering.effects import Effects
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.matching import OpPattern
from toolkit.lowering.module_rules import ModuleRule
from toolkit.lowering.swapping import Rule, rule_for
from toolkit.records.op import SubstitutionReport, Swap


@dataclass(frozen=True, eq=False)
class Rules:
    """The substitutions of a plan. Counts go by a rule's position, so that a child process can send them back."""

    rules: tuple[Rule | ModuleRule, ...]

    @property
    def keys(self) -> list[Any]:
        return [rule.key for rule in self.rules]

    def active(self) -> ExitStack:
        """The context that the compiled function is called in."""
        stack = ExitStack()
        for rule in self.rules:
            if isinstance(rule, ModuleRule):
                stack.enter_context(rule.active())
        return stack

    def rewrite(self, graph: Graph) -> Counter[Hashable]:
        """Count the places by rule and by why they were left, which is None for those that were swapped."""
        counts: Counter[Hashable] = Counter()
        patterns = []
        for position, rule in enumerate(self.rules):
            if isinstance(rule, ModuleRule):
                counts.update((position, why) for why in rule.places(graph))
            else:
                patterns.append((position, rule))
        effects = Effects(graph)
        # Subgraphs first, as an op's rule would otherwise take a piece out of them.
        for position, rule in sorted(patterns, key=lambda each: isinstance(each[1].pattern, OpPattern)):
            for node in graph.nodes:  # it passes over the nodes that a swap has erased
                if (match := rule.pattern.match(node, effects)) is not None:
                    counts[position, rule.apply(match, effects)] += 1
        assert graph.owning_module is not None
        graph.owning_module.recompile()
        return counts

    def report(self, counts: Counter[Any], has_run: bool) -> SubstitutionReport:
        swaps = []
        for position, rule in enumerate(self.rules):
            left = [f"{n} left as they were: {why}" for (at, why), n in counts.items() if at == position and why]
            swaps.append(Swap(rule.name, rule.replacement_name, counts[position, None], tuple(left)))
        return SubstitutionReport(tuple(swaps), has_run)

    def after(self, earlier: "Rules") -> "Rules":
        return Rules((*(rule for rule in earlier.rules if rule.key not in self.keys), *self.rules))


def substitute(model: Callable[..., Any], swaps: Mapping[Any, Callable[..., Any]], **settings: Any) -> Any:
    """Compile `model` with each pattern swapped for its replacement. The model itself is not changed.

    A pattern is an op, such as `torch.tanh`, a function whose calls are matched as a subgraph, or a module class,
    whose replacement also gets the module's parameters. `settings` are those of `torch.compile`, and override those of
    a model that is compiled or tuned already.
    After a call, `.matches` has the counts, and a pattern with none has been warned of.

    >>> fast = tk.substitute(model, {torch.tanh: tanh_approx, lambda x: x * torch.sigmoid(x): my_silu})
    """
    if not callable(model) or not isinstance(swaps, Mapping) or not swaps:
        raise DefinitionError("tk.substitute takes a function or module, and a dict such as {torch.tanh: fast_tanh}.")
    plan = callables.plan_of_settings("tk.substitute", settings)
    rules = Rules(tuple(rule_for(key, replacement) for key, replacement in swaps.items()))
    original, own = callables.split(model)
    return callables.apply(original, replace(own, backend=None).then(replace(plan, substitutions=rules)))
