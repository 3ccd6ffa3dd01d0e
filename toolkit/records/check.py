"""What `tk.check` found."""

from dataclasses import dataclass
from typing import Literal

from toolkit.records.base import Record

Status = Literal["ok", "failed", "skipped"]
FORMS = ("eager", "cpu", "gpu")


@dataclass(frozen=True)
class Verdict:
    """One form of the op on one case. `max_ulp` is the largest distance from the reference, in the output's ULP.

    `excused` counts the elements that miss the tolerance by no more than rounding explains.
    """

    status: Status
    max_ulp: float | None = None
    note: str = ""
    excused: int = 0


@dataclass(frozen=True)
class Case:
    """One set of inputs, with a verdict for each of `FORMS`."""

    name: str
    kind: str
    inputs: str
    verdicts: dict[str, Verdict]

    def __post_init__(self) -> None:
        if tuple(self.verdicts) != FORMS:
            raise ValueError(f"a case needs the verdicts {', '.join(FORMS)}")

    @property
    def status(self) -> Status:
        found = {verdict.status for verdict in self.verdicts.values()}
        return "failed" if "failed" in found else "ok" if "ok" in found else "skipped"

    @property
    def note(self) -> str:
        """Why it failed, or else whatever there is to say."""
        telling = sorted(self.verdicts.values(), key=lambda verdict: verdict.status != "failed")
        return next((verdict.note for verdict in telling if verdict.note), "")


@dataclass(frozen=True)
class Counterexample:
    """The smallest input that was found to fail."""

    case: str
    form: str
    arguments: tuple[str, ...]
    problem: str


@dataclass(frozen=True)
class ErrorCurve:
    """The GPU form's largest error in each bin of `x`. `allowed_ulp` is an estimate from the PTX manual's bounds."""

    against: str
    x: tuple[float, ...]
    error_ulp: tuple[float, ...]
    tolerance_ulp: tuple[float, ...]
    allowed_ulp: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if {len(series) for series in (self.error_ulp, self.tolerance_ulp, self.allowed_ulp or self.x)} != {
            len(self.x)
        }:
            raise ValueError("the series of an error curve differ in length")


@dataclass(frozen=True)
class Tolerance:
    """`abs(actual - expected) <= atol + rtol * abs(expected)`, for the example's first output, unless it is small."""

    rtol: float
    atol: float
    source: str


@dataclass(frozen=True, repr=False)
class CheckRecord(Record, kind="check", version=1):
    """`card` names where the GPU form ran, or what it was emulated for."""

    op: str
    reference: str
    card: str
    emulated: bool
    tolerance: Tolerance
    cases: tuple[Case, ...]
    fused: bool | None = None
    approximations: tuple[str, ...] = ()
    smallest_failure: Counterexample | None = None
    curve: ErrorCurve | None = None
    notes: tuple[str, ...] = ()

    @property
    def failures(self) -> tuple[Case, ...]:
        return tuple(case for case in self.cases if case.status == "failed")

    @property
    def ok(self) -> bool:
        return not self.failures and any(case.status == "ok" for case in self.cases)

    def max_ulp(self, *forms: str, gradients: bool = False) -> float | None:
        """The largest error of these forms, or of all: in the outputs, or in the cases that take gradients."""
        cases = [case for case in self.cases if (case.kind == "gradients") == gradients]
        errors = (case.verdicts[form].max_ulp for case in cases for form in forms or FORMS)
        return max((error for error in errors if error is not None), default=None)
