"""Tunings that apply to every compilation of the process, whoever calls `torch.compile`."""

import atexit
import contextlib
import functools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from torch.fx import Graph

from toolkit._seam.dynamo import frames
from toolkit._seam.inductor import backend as inductor
from toolkit._seam.inductor.interception import allow_in_cache, intercept
from toolkit.compiler.callables import choices_of
from toolkit.compiler.coverage import STRICT, TuningCoverage
from toolkit.compiler.plan import Plan, PlannedPass, TunedPlan
from toolkit.compiler.switching import KernelSwitch, check_platform
from toolkit.digests import digest
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.patching import Patches
from toolkit.records.tuning import PinReport

_installed: list["Installation"] = []
_patches = Patches()  # one set for all tunings, so that they can be removed in any order


class Installation:
    """What `tuning.install()` returns. It lasts until `.remove()`, or to the end of a `with` block.

    >>> with tuning.install() as installed:
    ...     trainer.train()
    >>> installed.coverage.share
    """

    def __init__(self, tuned: TunedPlan) -> None:
        self.tuned = tuned
        self.mismatch: str | None = None
        self.covered: set[str] | None = None
        self.switch: KernelSwitch | None = None
        self._has_reported = False

    @property
    def coverage(self) -> TuningCoverage:
        """How much of the tuning's kernel time is covered, in what has been compiled so far."""
        return TuningCoverage.of(self.tuned, self.covered)

    def pinned(self) -> PinReport:
        """Which kernels launch a winner, of those compiled so far."""
        return self.switch.report() if self.switch else PinReport(())

    def holds_here(self) -> bool:
        """The first time, a tuning of another platform warns or raises. Asking for the GPU's name starts CUDA."""
        if self.mismatch is None:
            self.mismatch = check_platform(self.tuned)
        return not self.mismatch

    def report(self) -> None:
        """Print the coverage, once."""
        if not self._has_reported:
            self._has_reported = True
            print(f"toolkit: {self.coverage}", file=sys.stderr, flush=True)

    def finish(self) -> None:
        """Nothing more will be compiled, so what is not covered now never will be."""
        self.report()
        if self.tuned.strict:
            self.coverage.require_all()

    def remove(self) -> None:
        """What was compiled under the tuning compiles again at its next call. Removing it twice does nothing."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *details: Any) -> None:
        if self not in _installed:
            return
        _installed.remove(self)
        atexit.unregister(self.report)
        _patch_for(_installed)
        frames.drop(lambda code: (__name__, None) in frames.uses(code))
        self.finish() if error is None else self.report()

    def __repr__(self) -> str:
        return repr(self.coverage)


def install(tuned: TunedPlan, check_now: bool = True) -> Installation:
    """Without `check_now`, the platform is checked at the first compilation: a script may yet choose its GPUs."""
    installation = Installation(tuned)
    if check_now and not installation.holds_here():
        installation.report()
    for other in _installed:
        if other.tuned.plan.settings != tuned.plan.settings:
            message = (
                f"The installed tunings of {other.tuned.name:.60} and {tuned.name:.60} differ in their passes or "
                "settings. Every graph gets those of both, which was not timed. Use .apply(fn) to keep them apart."
            )
            warnings.warn(message, ToolkitWarning, stacklevel=3)
    _installed.append(installation)
    atexit.register(installation.report)
    _patch_for(_installed)
    frames.drop(lambda code: True)  # Dynamo would go on running what it compiled before
    return installation


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For the tuner, whose rival is the default compilation."""
    _patch_for([])
    try:
        yield
    finally:
        _patch_for(_installed)


def _patch_for(installed: Sequence[Installation]) -> None:
    @functools.cache
    def switch() -> SharedSwitch:
        here = [each for each in installed if each.holds_here()]
        return SharedSwitch(here, functools.reduce(Plan.then, (each.tuned.plan for each in here), Plan()))

    _patches.close()
    if installed:
        intercept(_patches, lambda own: switch().backend(own), lambda reason: switch().refuse(reason))
    if any(each.tuned.plan.dynamic and not each.mismatch for each in installed):
        frames.make_sizes_dynamic(_patches)


class SharedSwitch(KernelSwitch):
    """The switch of all graphs under some tunings. `plan` holds those, and lies beneath each graph's own options."""

    def __init__(self, installed: Sequence[Installation], plan: Plan) -> None:
        self.installed, tunings = installed, [each.tuned for each in installed]
        passes = tuple({(each.name, each.stage): each for each in plan.passes}.values())
        together = functools.reduce(TunedPlan.beside, tunings) if tunings else None
        super().__init__(replace(plan, passes=passes, tuned=together))
        for each in installed:
            each.switch = self

    @property
    def is_strict(self) -> bool:
        """Once all that was tuned runs, a job may go on to compile what was not, such as its evaluation."""
        return any(each.tuned.strict and each.coverage.share < 1 for each in self.installed)

    def backend(self, own: Mapping[str, Any]) -> inductor.Backend | None:
        frames.note_use(__name__)
        if (plan := self.plan) == Plan():
            return None
        passes = [inductor.NamedPass(each.stage, each.name, functools.partial(run_pass, each)) for each in plan.passes]
        key = digest(plan.heuristics, [(each.name, each.stage, each.digest) for each in plan.passes])
        options = inductor.with_passes({**plan.options, **own, **plan.heuristics.options}, passes, lambda: key)
        return inductor.Backend(lambda: options, choices_of(plan), key, lambda note: None, on_wrapper=self.add)

    def refuse(self, reason: str) -> None:
        message = f"The installed tuning is not applied to this graph: {reason}."
        if self.is_strict:
            raise ToolkitError(f"{message} {STRICT}")
        warnings.warn(message, ToolkitWarning, stacklevel=1)

    def _switch(self, wrapper: inductor.Wrapper) -> list[str]:
        unknown = super()._switch(wrapper)
        for each in self.installed:
            each.covered = (each.covered or set()) | self.covered
            if each.coverage.share == 1:
                each.report()
        return unknown


def run_pass(planned: PlannedPass, graph: Graph) -> None:
    for problem in planned(graph).problems:
        warnings.warn(problem, ToolkitWarning, stacklevel=1)
    for node in graph.nodes:
        # A closure may hold what the graph does not show, and so may a function of the user's.
        is_built_in = str(getattr(node.target, "__module__", "")).startswith("toolkit.passes.builtin.")
        if is_built_in and not getattr(node.target, "__closure__", None):
            allow_in_cache(node)
