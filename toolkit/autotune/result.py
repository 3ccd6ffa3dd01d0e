"""What `tk.tune` returns."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from toolkit.autotune import strategies
from toolkit.autotune.search import replay
from toolkit.autotune.settings import check_trials
from toolkit.autotune.shippable import Shippable
from toolkit.autotune.space import identity
from toolkit.errors import ToolkitError
from toolkit.records import display
from toolkit.records.base import Result
from toolkit.records.tuning import Config, Finalist, KernelTuning, Trial, TuningRecord
from toolkit.views import tuning as views
from toolkit.views import tuning_changes, tuning_plots

if TYPE_CHECKING:
    from toolkit.autotune.jobs import TrialKernels
    from toolkit.compiler.plan import TunedPlan


class Tuning(Result[TuningRecord], Shippable):
    """The trials and winners of one search.

    >>> t = tk.tune(fn, x)
    >>> t.speedup, t.best, t.trials, t.plot(), t.compiled(x)
    """

    def __init__(
        self,
        record: TuningRecord,
        compile_winners: Callable[[], Callable[..., Any]] | None = None,
        programs: "TrialKernels | None" = None,
    ) -> None:
        super().__init__(record)
        self._compile_winners, self._programs = compile_winners, programs or {}

    @property
    def kernels(self) -> tuple[KernelTuning, ...]:
        return self.record.kernels

    @cached_property
    def trials(self) -> "display.DataFrame":
        """A row a trial: kernel, variant, the config, status, median_us, resources, and the reason for a failure."""
        return views.trials_frame(self.record)

    @cached_property
    def passes(self) -> "display.DataFrame":
        """A row a graph pass or setting: places, status, gain_ms, step_ms, peak_gb, error, and whether it is kept."""
        return tuning_changes.changes_frame(self.record)

    @property
    def best(self) -> Config | dict[str, Config] | None:
        """A hand-written kernel's winning config, or a function's by kernel name. None if nothing has won."""
        winners = {kernel.name: dict(kernel.winner.config) for kernel in self.record.used if kernel.winner}
        return (next(iter(winners.values()), None) if self.record.subject == "kernel" else winners) or None

    @property
    def speedup(self) -> float | None:
        """Over the default compilation, or over a hand-written kernel's first config. None with no times."""
        return self.record.speedup

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        """The tuned function or kernel, which launches the winners."""
        self._check_timed()
        if self._compile_winners is None:
            raise ToolkitError("A loaded tuning holds no code. Use .apply(fn) with the function that was tuned.")
        return self._compile_winners()

    def apply(self, fn: Any, options: Mapping[str, Any] | None = None, strict: bool = False) -> Any:
        """`fn` with the winners pinned, and no search. Its `.pinned()` reports which kernels they were.

        On another GPU or torch, and for kernels that the tuning does not know, it warns and uses the defaults.
        With `strict` it raises.

        >>> fast = tk.load("rms.json").apply(fn)
        """
        from toolkit._seam.triton.jit import is_kernel
        from toolkit.autotune import applying

        self._check_timed()
        if self.record.subject == "kernel":
            return applying.to_kernel(self.record, fn, strict=strict)
        if is_kernel(fn) or not callable(fn):
            raise ToolkitError(f"This is a tuning of the function {self.record.name:.60}. Apply it to that function.")
        return applying.to_function(self.record, fn, options, strict)

    def binary(self, kernel: KernelTuning, trial: Trial | Finalist) -> Any:
        """Triton's CompiledKernel for one trial. None if that did not compile, or the tuning was loaded.

        >>> t.binary(t.kernels[0], t.kernels[0].winner).asm["ptx"]
        """
        program = self._programs.get((kernel.key, trial.variant, identity(trial.config)))
        return program and program.compile(trial.config)

    def replay(self, strategy: Any = "model", trials: int | None = 48, seed: int = 0) -> "Tuning":
        """What a strategy would have found, had it met this tuning's times. Needs no GPU.

        >>> tk.load("sweep.json").replay("coordinate").speedup
        """
        check_trials(trials, seed)
        return Tuning(replay.replay(self.record, *strategies.lookup(strategy), trials, seed))

    def table(self) -> "display.DataFrame":
        """A row a kernel: its default, its winner and their times."""
        return display.frame(views.kernel_rows(self.record, self.record.used))

    def code(self) -> str:
        """The winners as `triton.Config`s to paste."""
        return views.winners_as_code(self.record)

    def plot(self, kind: str | None = None, kernel: int | str | None = None, **choices: Any) -> Any:
        """One of "heatmap" (x=, y=, variant=), "resources" (x=), "progress" (beside=), "roofline", "speedup" and
        "frontier", which has the time and the peak memory of each whole step that was tried.

        `kernel` is a name or a place, and by default the one that takes longest.
        """
        if "beside" in choices:
            choices["beside"] = [other.record for other in choices["beside"]]
        return tuning_plots.plot(self.record, kind, kernel, **choices)

    def tuned_plan(self) -> "TunedPlan":
        from toolkit.autotune import applying

        self._check_timed()
        if self.record.subject == "kernel":
            raise ToolkitError(f"This is a tuning of the Triton kernel {self.record.name:.60}. Use .apply(kernel).")
        return applying.tuned_plan(self.record)

    def _check_timed(self) -> None:
        if self.record.basis == "compiled":
            raise ToolkitError(
                "This tuning was compiled for a target, so nothing was timed and nothing won. Tune on a GPU."
            )
