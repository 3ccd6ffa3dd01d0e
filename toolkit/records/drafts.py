"""The records of a graph and its kernels while Inductor is still at work on them. The seam fills them in."""

from dataclasses import dataclass, field
from typing import Any, Literal

from toolkit.records.compilation import Candidate, ExternCall, GraphPass, Refusal, Step
from toolkit.records.kernel import Argument, Launch, MemoryAccess, Origin


@dataclass
class KernelDraft:
    """What is known when a kernel is defined. Its text and configs come later, from the loaded wrapper.

    `declared` has role, value and reason by parameter name. Each access comes with the variable that it assigns.
    `alternatives` are the kernels, this one among them, of which a GPU launches the fastest.
    """

    origins: list[Origin]
    launches: list[Launch] = field(default_factory=list)
    declared: dict[str, Argument] = field(default_factory=dict)
    tensor_bytes: dict[str, int] = field(default_factory=dict)
    accesses: list[tuple[MemoryAccess, str | None, Origin | None]] = field(default_factory=list)
    variables: dict[str, Origin] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    call: list[int | None] | None = None
    guessed: list[str] = field(default_factory=list)
    alternatives: list[str] = field(default_factory=list)
    cpp: str | None = None


@dataclass
class IrOperation:
    """An operation of Inductor's IR. A loop has a `body` and masked `blocks`: FX graphs that refer to `indices`."""

    name: str
    kind: str
    origins: list[Origin]
    writes: list[str]
    reads: set[str]
    body: Any = None
    blocks: dict[str, Any] = field(default_factory=dict)
    ranges: dict[Any, Any] = field(default_factory=dict)
    indices: dict[str, Any] = field(default_factory=dict)


@dataclass
class FusionGroup:
    """Operations that run as one. `reads` are other groups' buffers, and `touched` has bytes by buffer."""

    operations: list[IrOperation]
    nodes: tuple[str, ...]
    call: str
    is_extern: bool
    reads: set[str]
    ancestors: set[str]
    touched: dict[str, int]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(operation.name for operation in self.operations))


@dataclass
class ChoiceDraft:
    """The candidates for the FX node `node`. `timings_ms` and `settled` go by position in `candidates`."""

    op: str
    node: Any
    candidates: list[Candidate]
    templates_on: bool
    timings_ms: dict[int, float] = field(default_factory=dict)
    settled: int | None = None


@dataclass
class GraphDraft:
    """`inputs` maps the graph's placeholders to what the user calls them. `loaded` holds the wrapper's globals."""

    number: int
    direction: Literal["forward", "backward"]
    captured: str
    inputs: dict[str, str] = field(default_factory=dict)
    fx: str = ""
    passes: list[GraphPass] = field(default_factory=list)
    nodes: list[Origin] = field(default_factory=list)
    ir_before: list[str] = field(default_factory=list)
    ir_after: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    extern_calls: list[ExternCall] = field(default_factory=list)
    choices: list[ChoiceDraft] = field(default_factory=list)
    kernels: dict[str, KernelDraft] = field(default_factory=dict)
    wrapper: str = ""
    loaded: dict[str, Any] = field(default_factory=dict)
    ran: bool = False

    @property
    def name(self) -> str:
        return f"{self.direction} {self.number}"

    def tensor_name(self, buffer: str) -> str:
        return self.inputs.get(buffer, buffer)
