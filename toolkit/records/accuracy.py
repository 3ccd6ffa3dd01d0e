"""What `tk.accuracy` found."""

from dataclasses import dataclass, field
from typing import Literal

from toolkit.records.base import Record
from toolkit.records.kernel import Place
from toolkit.records.machine import Platform

CallStatus = Literal["ok", "wrong", "rounding", "unchecked", ""]


@dataclass(frozen=True)
class CheckedCall:
    """One launch or library call. Errors are relative to float64: in the norm, or the share of integers that differ.

    `own_error` is on the call's own inputs. `error` has all that came before in it, and `eager_error` is eager's at the
    same value. A call that writes no value of the graph, such as half of a split reduction, has no `status`: it is
    checked with the call that reads it. `nonfinite` is "NaN" or "inf" if it writes one.
    """

    graph: str
    name: str
    is_kernel: bool
    status: CallStatus = ""
    own_error: float | None = None
    error: float | None = None
    eager_error: float | None = None
    nonfinite: str = ""
    op: str = ""
    module: str = ""
    place: Place | None = None
    note: str = ""


@dataclass(frozen=True, repr=False)
class Culprit(Record):
    """`name` is a kernel, a pass, a decomposition, a substitution, an input, or the op where a NaN began.

    `kind` is "wrong", "rounding" or "nonfinite". `options` are those of Inductor's that remove a difference in
    rounding, and `row` the culprit's place in the table.
    """

    stage: Literal["graph", "kernel", "input"]
    kind: Literal["wrong", "rounding", "nonfinite"]
    name: str
    message: str
    place: Place | None = None
    module: str = ""
    row: int | None = None
    options: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class ResultError:
    """How far the "outputs" or the "gradients" lie from float64, and eager's. `rounding` is one of their dtype's."""

    what: str
    error: float
    eager_error: float
    rounding: float


@dataclass(frozen=True, repr=False)
class AccuracyRecord(Record, kind="accuracy", version=1):
    """`culprits` has the one that matters most first. `gaps` says what could not be checked."""

    function: str
    platform: Platform
    emulated: bool
    rows: tuple[CheckedCall, ...]
    culprits: tuple[Culprit, ...] = ()
    results: tuple[ResultError, ...] = ()
    gaps: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if any(culprit.row is not None and not 0 <= culprit.row < len(self.rows) for culprit in self.culprits):
            raise ValueError("a culprit refers to a row that is not there")
