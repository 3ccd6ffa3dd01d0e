"""Everything that one call compiled to."""

import difflib
from dataclasses import dataclass, field
from typing import Literal

from toolkit.records.base import Record
from toolkit.records.code import Code
from toolkit.records.kernel import Finding, KernelRecord, Origin, Place
from toolkit.records.machine import Platform
from toolkit.records.target import Target
from toolkit.records.work import Work


def unified_diff(before: str, after: str, context: int = 2) -> Code:
    """The changed lines between two texts, with no file headers."""
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=context))
    return Code("\n".join(lines[2:]), "diff")


@dataclass(frozen=True, repr=False)
class GraphPass(Record):
    """A pass that changed the graph. `patterns` names the rewrites that matched inside it."""

    name: str
    stage: Literal["pre-grad", "joint", "post-grad"]
    before: str
    after: str
    seconds: float = field(compare=False)
    patterns: tuple[str, ...] = ()

    @property
    def diff(self) -> Code:
        return unified_diff(self.before, self.after)


@dataclass(frozen=True)
class Refusal:
    """Two groups of scheduler operations that stayed apart, with Inductor's last reason.

    `shared_bytes` is memory that both touch. `blocked` means that an extern call has to run between them.
    """

    first: tuple[str, ...]
    second: tuple[str, ...]
    reason: str
    shared_bytes: int = 0
    shared: tuple[str, ...] = ()
    blocked: bool = False


@dataclass(frozen=True)
class Step:
    """A node of the schedule after fusion: one launch, an extern `call`, or bookkeeping.

    `operations` and `nodes` are as in Launch. `after` has the places, among a graph's steps, of those that it reads.
    """

    operations: tuple[str, ...]
    nodes: tuple[str, ...]
    call: str = ""
    after: tuple[int, ...] = ()


@dataclass(frozen=True, repr=False)
class ExternCall(Record):
    """A call that the wrapper makes to code that Inductor did not generate.

    `kind` is "library" (matmul, convolution, attention), "fallback" (any other op), "copy", "seeds" or
    "final reduction".
    """

    name: str
    kind: str
    graph: str
    origin: Origin | None = None

    @property
    def work(self) -> Work:
        return (self.origin and self.origin.work) or Work("other")

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the tensors that it reads. `work.operands` has the results, dtypes and strides too."""
        return tuple(operand.shape for operand in self.work.inputs)

    @property
    def flops(self) -> int:
        return self.work.flops

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Candidate:
    """One way to do a matmul, convolution or attention. `time_us` is there only if a GPU timed it."""

    name: str
    backend: str
    description: str = ""
    time_us: float | None = field(default=None, compare=False)


@dataclass(frozen=True, repr=False)
class Choice(Record):
    """The candidates for one op, the one that Inductor took, and why."""

    op: str
    graph: str
    origin: Origin | None
    candidates: tuple[Candidate, ...]
    chosen: Candidate
    reason: str
    guessed: bool = False
    fell_back: bool = False


@dataclass(frozen=True)
class GraphBreak:
    """Where Dynamo had to leave the graph, and why."""

    reason: str
    detail: str = ""
    place: Place | None = None


@dataclass(frozen=True, repr=False)
class GraphRecord(Record):
    """One graph that Inductor compiled. A forward graph and its backward share a `number`.

    `captured` is Dynamo's graph and `fx` the one that was lowered. Pre-grad and joint passes go with the forward.
    """

    number: int
    direction: Literal["forward", "backward"]
    captured: str
    fx: str
    passes: tuple[GraphPass, ...]
    nodes: tuple[Origin, ...]
    ir_before: str
    ir_after: str
    refusals: tuple[Refusal, ...]
    extern_calls: tuple[ExternCall, ...]
    choices: tuple[Choice, ...]
    wrapper: str
    steps: tuple[Step, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.direction} {self.number}"


@dataclass(frozen=True, repr=False)
class CompilationRecord(Record, kind="compilation", version=3):
    """`target` is None for the CPU. `on_card` says that a real GPU compiled and ran it.

    `guesses` lists what was decided with no GPU, beyond each kernel's own `guessed`. Only a compilation that was read
    from Inductor's own files has `lacks`: what those do not hold.
    """

    function: str
    platform: Platform
    target: Target | None
    on_card: bool
    settings: dict[str, str]
    graphs: tuple[GraphRecord, ...]
    kernels: tuple[KernelRecord, ...]
    graph_breaks: tuple[GraphBreak, ...] = ()
    guesses: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    lacks: tuple[str, ...] = ()
