"""What a tuning tried, and what won."""

import math
from dataclasses import dataclass, field
from typing import Literal

from toolkit.records.base import Record
from toolkit.records.kernel import Place
from toolkit.records.machine import Platform
from toolkit.records.timing import Timing

Value = int | float | bool | str | None
Config = dict[str, Value]

DEFAULT = "default"

Status = Literal[
    "ok",  # its outputs passed the check, and it was timed
    "compiled",  # compiled for a target; never run
    "pruned",  # ruled out before compiling
    "compile-error",
    "resources",  # needs more shared memory, registers or threads than the GPU has
    "wrong",
    "inaccurate",  # a rewrite that strays further from the float64 result than the rule allows
    "out-of-bounds",
    "crashed",
    "timeout",
    "disputed",  # in a store only: it disagrees with another config, and the search ended before that was settled
]


@dataclass(frozen=True)
class Trial:
    """One config of one variant of a kernel. Only a trial that ran and passed has a time."""

    config: Config
    status: Status
    variant: str = DEFAULT
    median_us: float | None = None
    reason: str = ""
    registers: int | None = None
    spills: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = None
    load_bytes: int | None = None
    from_store: bool = False

    def __post_init__(self) -> None:
        timed = self.median_us is not None and 0 < self.median_us < math.inf
        if self.status == "ok" and not timed:
            raise ValueError("a trial that is ok needs a positive time")


@dataclass(frozen=True)
class Finalist:
    """A trial that was checked and timed again, in turns with the others. `error` is its distance from float64."""

    config: Config
    variant: str
    timing: Timing
    error: float | None = None


@dataclass(frozen=True)
class KernelTuning:
    """The search over one kernel. `finalists[0]` is the winner.

    `key` is a digest of the kernel's code and signature, by which it is known in another process. `launches` counts
    a call of the tuned function, and is 0 for a kernel of a code shape that lost. `proposed` are the configs that
    Inductor or the user's own list started from, and `default` is the one that would run without the tuning.
    """

    name: str
    key: str
    kind: str
    trials: tuple[Trial, ...]
    default: Config | None = None
    proposed: tuple[Config, ...] = ()
    finalists: tuple[Finalist, ...] = ()
    space_size: int = 0
    launches: int = 1
    bytes_moved: int = 0
    direction: Literal["forward", "backward"] = "forward"
    code_shape: str = DEFAULT
    matmul: tuple[int, int, int] | None = None
    source: str = ""
    variant_sources: dict[str, str] = field(default_factory=dict)
    winning_source: str = ""
    winning_key: str = ""
    explanation: str = ""
    sizes: dict[str, int] = field(default_factory=dict)  # of its loops, such as xnumel

    @property
    def winner(self) -> Finalist | None:
        return self.finalists[0] if self.finalists else None

    @property
    def baseline(self) -> Finalist | None:
        return next((f for f in self.finalists if (f.variant, f.config) == (DEFAULT, self.default)), None)

    @property
    def ties(self) -> tuple[Finalist, ...]:
        """The finalists that cannot be told from the winner."""
        return tuple(f for f in self.finalists[1:] if f.timing.ties(self.finalists[0].timing))

    @property
    def speedup(self) -> float | None:
        if self.winner is None or self.baseline is None:
            return None
        return self.baseline.timing.median_us / self.winner.timing.median_us


ChangeStatus = Literal[
    "faster",
    "saves memory",  # it is no faster, and the step needs it to fit in memory_gb
    "no gain",
    "too large",  # with it, the step's peak is over memory_gb, or over what the GPU has
    "inaccurate",
    "failed",  # it raised, or the step did not compile with it
    "superseded",
    "not allowed",  # it would change what a caller may do
    "not tried",  # the budget was spent, or there is no GPU
    "no match",
]


@dataclass(frozen=True)
class ChangeTrial:
    """A graph pass or a setting, and what became of it.

    `gain_us` is what it takes off a step. It was timed on the pass's subgraphs if `subgraphs_us`, their time before
    the pass, is set, and else on the whole step. `step_us` and `peak_bytes` are those of the step that it was tried in.
    `error` and `own_error` are its subgraphs' largest distances from `reference`, after the pass and before it.
    `saved_bytes` is the most that it takes off one subgraph's peak, and `digest` that of a user's own pass.
    """

    name: str
    kind: Literal["pass", "setting"]
    status: ChangeStatus
    matches: int = 0
    places: tuple[Place, ...] = ()
    kept: bool = False
    gain_us: float | None = None
    subgraphs_us: float | None = None
    saved_bytes: int = 0
    step_us: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    own_error: float | None = None
    reference: str = ""
    reason: str = ""
    digest: str | None = None


@dataclass(frozen=True)
class StepTrial:
    """The whole step under these passes and settings. `step` is its wall time, and `gpu` leaves the host out."""

    changes: tuple[str, ...]
    step: Timing
    gpu: Timing | None = None
    peak_bytes: int = 0


@dataclass(frozen=True, repr=False)
class TuningRecord(Record, kind="tuning", version=2):
    """One call of `tk.tune`.

    `basis` says what the figures are: "measured" by this process, "recorded" earlier, "replayed" from a record, or
    "compiled" for a target with no times at all. `default` and `tuned` time the whole function, by `clock`.
    `passes` are those that it keeps, in the order in which they run, and `options` include the settings that it keeps.
    """

    name: str
    subject: Literal["function", "kernel"]
    basis: Literal["measured", "recorded", "replayed", "compiled"]
    platform: Platform
    date: str
    strategy: str
    kernels: tuple[KernelTuning, ...]
    ended: Literal["finished", "budget", "interrupt"] = "finished"
    search_s: float | None = None
    default: Timing | None = None
    tuned: Timing | None = None
    copy_bytes_per_us: float | None = None
    arguments: str = ""
    options: dict[str, Value] = field(default_factory=dict)
    dynamic: bool = False
    backward: bool = False
    code_shape: str = DEFAULT
    explanation: str = ""
    notes: tuple[str, ...] = ()
    clock: Literal["gpu", "wall"] = "gpu"
    passes: tuple[str, ...] = ()
    changes: tuple[ChangeTrial, ...] = ()
    steps: tuple[StepTrial, ...] = ()
    default_peak_bytes: int | None = None
    peak_bytes: int | None = None
    memory_gb: float | None = None

    @property
    def used(self) -> tuple[KernelTuning, ...]:
        """The kernels that the tuned function launches."""
        return tuple(kernel for kernel in self.kernels if kernel.launches)

    @property
    def speedup(self) -> float | None:
        """Of the whole function where that was timed, else of its kernels together."""
        if self.default and self.tuned:
            return self.default.median_us / self.tuned.median_us
        if any(change.kept for change in self.changes):  # its kernels are not the default's
            return None
        pairs = [(k.launches, k.baseline.timing, k.winner.timing) for k in self.used if k.baseline and k.winner]
        if not pairs:
            return None
        return sum(n * before.median_us for n, before, _ in pairs) / sum(n * after.median_us for n, _, after in pairs)


@dataclass(frozen=True, repr=False)
class SweepRecord(Record, kind="sweep", version=2):
    """One tuning for each set of arguments, by label."""

    tunings: dict[str, TuningRecord]
    basis: Literal["measured", "recorded", "compiled"] = "measured"

    def __post_init__(self) -> None:
        if not self.tunings:
            raise ValueError("there are no tunings")


@dataclass(frozen=True)
class Pin:
    """What one compiled kernel launches: `config`, or Inductor's default where that is None."""

    kernel: str
    variant: str
    config: Config | None
    reason: str = ""


@dataclass(frozen=True, repr=False)
class PinReport(Record):
    """The kernels that an applied tuning has met so far."""

    pins: tuple[Pin, ...]

    @property
    def pinned(self) -> tuple[Pin, ...]:
        return tuple(pin for pin in self.pins if pin.config is not None)
