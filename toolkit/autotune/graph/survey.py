"""Finding out what each pass would replace. The passes run on copies, while the default compilation goes on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph

from toolkit._seam.inductor import trials
from toolkit._seam.inductor.backend import NamedPass
from toolkit.compiler.compiling import Observer
from toolkit.compiler.plan import Stage
from toolkit.passes import ALTERNATIVES, Pass
from toolkit.passes.checking import run_checked
from toolkit.passes.subgraphs import GraphChange, ReplacedSubgraph, TensorSpec
from toolkit.patching import Patches
from toolkit.records.passes import PassOutcome

_HELD_BYTES = 64 << 20  # a larger input that is no parameter may be an activation, which must not be kept alive


@dataclass
class PassMatches:
    """A pass with its distinct subgraphs. `gap` says why some place that it changed is not among them."""

    outcome: PassOutcome
    subgraphs: dict[object, ReplacedSubgraph] = field(default_factory=dict)
    gap: str = ""


class Survey(Observer):
    """Each pass is tried alone, but for the attention backends, which take what the other passes leave."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        self._passes = passes
        self.candidates = {each.name: PassMatches(PassOutcome(each.name, each.stage)) for each in passes}
        self._inputs: dict[tuple[object, ...], Tensor] = {}

    def watch(self, patches: Patches) -> None:
        stages = [stage for stage in get_args(Stage) if any(each.stage == stage for each in self._passes)]
        slots = [NamedPass(stage, "tk.tune", partial(self._look_at, stage)) for stage in stages]
        trials.add_passes(patches, slots, self._keep_input)

    def real_input(self, name: str, spec: TensorSpec) -> Tensor | None:
        """The tensor that a graph's input of this name was called with, unless FSDP has freed its memory."""
        given = self._inputs.get((name, spec.shape, spec.dtype, spec.device))
        return given if given is not None and given.untyped_storage().nbytes() else None

    def _keep_input(self, name: str, given: Any) -> None:
        if type(given) is nn.Parameter or (type(given) is Tensor and given.nbytes <= _HELD_BYTES):
            self._inputs.setdefault((name, tuple(given.shape), given.dtype, given.device), given.detach())

    def _look_at(self, stage: Stage, graph: Graph) -> None:
        passes = [each for each in self._passes if each.stage == stage]
        backends = [each for each in passes if each.name in ALTERNATIVES]
        matched = self._try_each([each for each in passes if each not in backends], graph)
        if earlier := [each for each in matched if backends and self._changes_attention(each)]:
            graph, _ = trials.copy_of(graph)
            for each in earlier:
                run_checked(each, graph)
        self._try_each(backends, graph)

    def _changes_attention(self, each: Pass) -> bool:
        """Whether a pass leaves calls that a backend can be chosen for."""
        subgraphs = self.candidates[each.name].subgraphs.values()
        return any(call.target is F.scaled_dot_product_attention for one in subgraphs for _, call, _ in one.after.calls)

    def _try_each(self, passes: Sequence[Pass], graph: Graph) -> list[Pass]:
        """Returns those that matched."""
        matched, copied = [], None
        for each in passes:
            copy, copies = copied = copied or trials.copy_of(graph)
            candidate, outcome = self.candidates[each.name], run_checked(each, copy)
            candidate.outcome += outcome
            if outcome.matches or outcome.places or outcome.problems:
                copied = None
            if outcome.matches:
                matched.append(each)
                try:
                    found = GraphChange(graph, copy, copies, each.stage != "pre_grad").subgraphs()
                    for subgraph in found:
                        known = candidate.subgraphs.setdefault(subgraph.key, subgraph)
                        known.count += known is not subgraph
                    candidate.gap = candidate.gap or "it replaces no value" * (not found)
                except Exception as error:  # sizes that depend on data, or inputs that are no plain tensors
                    candidate.gap = f"its subgraph cannot be taken out ({type(error).__name__}: {error!s:.100})"
        return matched
