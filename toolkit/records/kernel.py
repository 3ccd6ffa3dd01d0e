"""One kernel: where it came from, what it declares and touches, and what it compiled to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from toolkit.records import expressions
from toolkit.records.base import Record
from toolkit.records.target import Occupancy
from toolkit.records.work import Work

Setting = int | float | bool | str | None
STAGES = ("ttir", "ttgir", "llir", "ptx", "sass", "amdgcn")


@dataclass(frozen=True)
class Place:
    """A line of the user's Python. `file` is a file's name or a cell's label."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.text}".rstrip(": ")


@dataclass(frozen=True)
class Origin:
    """A node of the graph that Inductor lowered. `decomposed_from` is the op that it is a piece of, if any.

    `module` is a path such as "layers.0.mlp". An extern call, a matmul, a convolution and attention have `work`.
    """

    node: str
    op: str
    decomposed_from: str | None = None
    place: Place | None = None
    inputs: tuple[str, ...] = field(default=(), repr=False)
    fate: Literal["lowered", "extern"] = field(default="lowered", repr=False)
    by: str = field(default="", repr=False)
    module: str = field(default="", repr=False)
    work: Work | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.decomposed_from or self.op}{f' at {self.place}' if self.place else ''}"


@dataclass(frozen=True)
class Argument:
    """A parameter as it is declared to Triton. `why_not` explains a missing `divisible_by_16`.

    `role` is pointer, scalar, size, constexpr, workspace or descriptor. `value` names the tensor or gives the size.
    `elements` is how far a pointer's memory reaches.
    """

    name: str
    type: str
    role: str
    value: str = ""
    divisible_by_16: bool = False
    equal_to_1: bool = False
    mutated: bool = False
    why_not: str = ""
    elements: int = 0


def outgrows_int32(later: Iterable[Argument], earlier: Iterable[Argument]) -> bool:
    """Whether a later launch has a larger tensor, of over 2^31 elements. The kernel's record describes that one."""
    return max((a.elements for a in later), default=0) > max([2**31, *(a.elements for a in earlier)])


@dataclass(frozen=True, repr=False)
class MemoryAccess(Record):
    """A load, store or atomic. `line` counts from 1 in the kernel's source; `loop` numbers its passes over a row.

    `bytes` is the distinct memory that it touches in a launch, and `obstacle` what keeps it from being 16 bytes wide.
    """

    argument: str
    kind: Literal["load", "store", "atomic"]
    line: int | None = None
    loop: int | None = None
    eviction_policy: str = ""
    expression: str = ""
    ranges: dict[str, str] = field(default_factory=dict)
    indirect: bool = False
    bytes: int = 0
    row_bytes: int = 0
    obstacle: str = ""
    remedy: str = ""

    @property
    def index(self) -> Any:
        """The element's offset as a sympy expression; None in a hand-written kernel or a template."""
        return expressions.parse(self.expression) if self.expression else None


@dataclass(frozen=True)
class Launch:
    """One call of a kernel in the wrapper: the graph's nodes and the scheduler's operations that it stands for."""

    nodes: tuple[str, ...] = ()
    operations: tuple[str, ...] = ()


@dataclass(frozen=True)
class Width:
    """A source line became `count` global memory instructions of `bytes` bytes a thread."""

    line: int | None
    kind: str
    bytes: int
    count: int


@dataclass(frozen=True)
class Binary:
    """What one config compiled to. `stages` holds text by the names in STAGES."""

    registers: int
    spills: int
    stack_bytes: int
    shared_bytes: int
    warps: int
    occupancy: Occupancy
    widths: tuple[Width, ...]
    stages: dict[str, str] = field(repr=False)


@dataclass(frozen=True, repr=False)
class Finding(Record):
    """Something that slows a kernel or a program. `line` is in the kernel's source, and `place` in the user's.

    In a profile, `at_stake_ms` or `at_stake_gb` is the most that the cure could win back from each step.
    With `estimated`, none of its figures was measured.
    """

    code: str
    cause: str
    advice: str
    kernel: str | None = None
    graph: str | None = None
    argument: str | None = None
    line: int | None = None
    place: Place | None = None
    at_stake_ms: float | None = None
    at_stake_gb: float | None = None
    estimated: bool = False

    @property
    def message(self) -> str:
        return f"{self.cause} Try: {self.advice}"

    @property
    def at_stake(self) -> str:
        """'up to 4.2 ms and 1.5 GB, estimated'."""
        amounts = [
            f"{float(f'{n:.3g}'):g} {unit}" for n, unit in ((self.at_stake_ms, "ms"), (self.at_stake_gb, "GB")) if n
        ]
        return f"up to {' and '.join(amounts)}{', estimated' * self.estimated}" if amounts else ""

    def __str__(self) -> str:
        return f"{self.code}{f' ({self.at_stake})' * bool(self.at_stake)}: {self.message}"


@dataclass(frozen=True, repr=False)
class KernelRecord(Record):
    """`source` is the kernel and its helpers, cut from `module`; `module_lines` has each line's number there.

    `line_origins` has, for each line of `source`, a position in `origins`. `guessed` says what a GPU would have
    decided by timing. `binary` (or `failure`) and `findings` are filled in once the kernel is compiled.
    """

    name: str
    kind: str
    graph: str | None
    source: str
    function: str = ""
    module: str = ""
    module_lines: tuple[int, ...] = ()
    origins: tuple[Origin, ...] = ()
    line_origins: tuple[int | None, ...] = ()
    launches: tuple[Launch, ...] = ()
    arguments: tuple[Argument, ...] = ()
    accesses: tuple[MemoryAccess, ...] = ()
    bytes_moved: int = 0
    size_hints: dict[str, int] = field(default_factory=dict)
    autotune_hints: tuple[str, ...] = ()
    configs: tuple[dict[str, Setting], ...] = ()
    config: dict[str, Setting] = field(default_factory=dict)
    config_basis: Literal["only", "guessed", "timed", "chosen", "tuned"] = "only"
    sizes: dict[str, int] = field(default_factory=dict)
    grid: tuple[int, int, int] | None = None
    guessed: tuple[str, ...] = ()
    binary: Binary | None = None
    failure: str | None = None
    findings: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        if any(at is not None and not 0 <= at < len(self.origins) for at in self.line_origins):
            raise ValueError("a line refers to an origin that is not there")

    @property
    def is_cpp(self) -> bool:
        return self.kind == "cpp"

    @property
    def atomic_adds(self) -> int:
        """How many `atomic_add` calls the source has."""
        return self.source.count("atomic_add(") + self.source.count("atomic_add_vec<")

    @property
    def bounds_checks(self) -> tuple[str, ...]:
        """The lines that check an indirect index."""
        return tuple(line.strip() for line in self.source.splitlines() if "index out of bounds" in line)

    @property
    def vectorised(self) -> bool | None:
        """Whether C++ uses SIMD types. None for Triton, where `binary.widths` says more."""
        return "at::vec::" in self.source if self.is_cpp else None

    def origin_of(self, line: int | None) -> Origin | None:
        """The graph node behind a line of `source`, counted from 1."""
        at = self.line_origins[line - 1] if line and 0 < line <= len(self.line_origins) else None
        return None if at is None else self.origins[at]

    def describe(self, argument: str) -> str:
        """'in_ptr0 (x)'."""
        value = next((a.value for a in self.arguments if a.name == argument), "")
        return f"{argument} ({value})" if value and value != argument else argument
