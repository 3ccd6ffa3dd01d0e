"""A plan: everything that makes a compilation differ from plain `torch.compile(fn)`."""

from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from torch.fx import Graph

from toolkit.digests import digest
from toolkit.records.machine import Platform
from toolkit.records.op import SubstitutionReport
from toolkit.records.passes import PassOutcome
from toolkit.records.tuning import Config

Stage = Literal["pre_grad", "joint", "post_grad"]


class Substitutions(Protocol):
    """Swaps in Dynamo's graph. They run ahead of every cache, so the graph that they leave is in the cache keys."""

    @property
    def keys(self) -> list[Any]:
        """The patterns as the user gave them, in the order of the report."""

    def active(self) -> AbstractContextManager[Any]:
        """The context in which Dynamo traces: module classes are swapped there, before it inlines them."""

    def rewrite(self, graph: Graph) -> Counter[Hashable]:
        """Swap in place, and count the places."""

    def report(self, counts: Counter[Hashable], has_run: bool) -> SubstitutionReport: ...

    def after(self, earlier: Any) -> "Substitutions":
        """These together with the earlier ones. Where both have a pattern, these win."""


class PlannedPass(Protocol):
    """A change to a graph, which runs in one of Inductor's slots for custom passes."""

    @property
    def name(self) -> str: ...

    @property
    def stage(self) -> Stage: ...

    @property
    def digest(self) -> str:
        """It changes whenever the pass may give another graph."""

    def __call__(self, graph: Graph) -> PassOutcome: ...


class SourceChange(Protocol):
    """A change to the text of a generated kernel: a list of rewrites, or an edit by hand."""

    @property
    def name(self) -> str: ...

    def apply(self, text: str, kernel_name: str) -> str:
        """The changed text. Raises ToolkitError if the change does not fit this kernel."""


@dataclass(frozen=True)
class KernelChoice:
    """What launches in the place of one kernel. `key` is that of the changed kernel, as it was when it was chosen."""

    config: Config
    change: SourceChange | None = None
    key: str = ""


@dataclass(frozen=True)
class SizedChoice:
    """The choice for a kernel with dynamic sizes, which won at `sizes`, such as {"xnumel": 4096}.

    `source` serves to recognise the kernel, and is never run. One that was not searched has no `choice`.
    """

    key: str
    source: str
    sizes: Mapping[str, int]
    choice: KernelChoice | None


@dataclass(frozen=True)
class Heuristics:
    """Answers that replace those of Inductor's own heuristics.

    `options` lie over all others. `split_scale` multiplies the pieces of a long reduction. `matmuls` has what
    max-autotune picked for each (M, N, K); unless it is None, no template is searched again.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    split_scale: float = 1
    matmuls: Mapping[tuple[int, int, int], Config] | None = None


@dataclass(frozen=True)
class Plan:
    """`options` are Inductor's, and `dynamic` and `fullgraph` are those of `torch.compile`.

    `kernels` goes by a kernel's key. `backend` is one that the user compiled with in the place of Inductor.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    dynamic: bool | None = None
    fullgraph: bool | None = None
    substitutions: Substitutions | None = None
    passes: tuple[PlannedPass, ...] = ()
    heuristics: Heuristics = Heuristics()
    kernels: Mapping[str, KernelChoice] = field(default_factory=dict)
    tuned: "TunedPlan | None" = None
    backend: Any = None

    def then(self, later: "Plan") -> "Plan":
        """Both plans together. Where both set something, the later one wins."""
        substitutions = later.substitutions or self.substitutions
        if later.substitutions and self.substitutions:
            substitutions = later.substitutions.after(self.substitutions)
        retuned = later.tuned.keys if later.tuned else frozenset()
        return Plan(
            options={**self.options, **later.options},
            dynamic=self.dynamic if later.dynamic is None else later.dynamic,
            fullgraph=self.fullgraph if later.fullgraph is None else later.fullgraph,
            substitutions=substitutions,
            passes=self.passes + later.passes,
            heuristics=self.heuristics if later.heuristics == Heuristics() else later.heuristics,
            kernels={**{key: self.kernels[key] for key in self.kernels.keys() - retuned}, **later.kernels},
            tuned=later.tuned or self.tuned,
            backend=later.backend or self.backend,
        )

    def on(self, platform: Platform) -> "Plan":
        """The plan with what was tuned laid beneath its own settings, if it was tuned on this platform."""
        if self.tuned is None or self.tuned.platform != platform:
            return self
        # A tuning's passes were searched on the graph that the function's own passes leave.
        passes = self.passes + self.tuned.plan.passes
        return replace(self.tuned.plan.then(replace(self, tuned=None)), tuned=self.tuned, passes=passes)

    @property
    def settings(self) -> tuple[Any, ...]:
        """Equal for two tunings that generate the same code, and may differ in their kernels' choices."""
        return self.options, self.dynamic, self.heuristics, [each.name for each in self.passes]

    @property
    def digest(self) -> str:
        """Of what changes Inductor's output and is in no cache key otherwise.

        Options are there already, and so is the graph that substitutions and the passes of earlier stages leave. A
        kernel is replaced only once its wrapper has been loaded, so plans that differ in their kernels alone share
        cache entries, and cannot mix.
        """
        return digest(self.heuristics, [(each.name, each.digest) for each in self.passes if each.stage == "post_grad"])

    def __deepcopy__(self, memo: Any) -> "Plan":
        return self  # a copy of a compiled module keeps its plan, and with it the user's own ops


@dataclass(frozen=True)
class TunedPlan:
    """A plan that was found by timing, and so holds on one platform. `keys` are all the kernels that were searched.

    `times_us` has, by key, what each kernel took of one tuned call. `sized` has the winners of a tuning with dynamic
    sizes, and of each shape of a sweep. With `strict`, not to apply is an error.
    """

    plan: Plan
    platform: Platform
    keys: frozenset[str]
    backward: bool
    name: str = ""
    times_us: Mapping[str, float] = field(default_factory=dict)
    sized: tuple[SizedChoice, ...] = ()
    strict: bool = False

    def beside(self, later: "TunedPlan") -> "TunedPlan":
        """A tuning that knows the kernels of both."""
        keys, backward = self.keys | later.keys, self.backward or later.backward
        return replace(later, keys=keys, backward=backward, sized=later.sized + self.sized)
