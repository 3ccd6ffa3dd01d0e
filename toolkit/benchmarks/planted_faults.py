"""Whether `tk.accuracy` names faults that were planted in small models, and finds none in the zoo. It needs no GPU.

A fault goes to a seeded place. Some change nothing, such as another order within a sum: where the report is clean and
`tk.emulate` gives the results that it gives without the fault, the next place is taken.
"""

import random
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

import toolkit as tk
from toolkit.benchmarks.zoo import ZOO
from toolkit.compiler import callables
from toolkit.compiler.plan import KernelChoice, Plan
from toolkit.emulator.errors import OutOfBounds
from toolkit.kernels.generated import generated_kernel
from toolkit.records.accuracy import Culprit
from toolkit.records.benchmark import Figures
from toolkit.records.passes import PassOutcome

NEEDS_GPU = False
aten = torch.ops.aten


class ToyModel(nn.Module):
    """A layer of attention or of convolution, then an MLP and a loss. No size is a power of two, so kernels mask."""

    def __init__(self, attends: bool) -> None:
        super().__init__()
        self.mix = nn.Linear(24, 72) if attends else nn.Sequential(nn.Conv1d(10, 10, 3, padding=1), nn.BatchNorm1d(10))
        self.norm, self.up, self.down = nn.LayerNorm(24), nn.Linear(24, 40), nn.Linear(40, 6)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        mixed = self.mix(x)
        if mixed.shape != x.shape:
            q, k, v = mixed.chunk(3, -1)
            mixed = (q @ k.mT * 0.3 + 0.1).softmax(-1) @ v
        x = self.norm(x + torch.sigmoid(mixed) * 1.5)
        x = torch.tanh(F.gelu(self.up(x)) * 2)
        return F.cross_entropy(self.down(x).flatten(0, 1).float(), labels)


@cache
def step(attends: bool, dtype: torch.dtype) -> tuple[nn.Module, tuple[Tensor, ...]]:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return ToyModel(attends).to(dtype), (torch.randn(3, 10, 24).to(dtype), torch.randint(6, (30,)))


@dataclass(frozen=True)
class Planted:
    """`fn` has the fault while `context` lasts. `is_culprit` says whether a report names it."""

    fn: Any
    is_culprit: Callable[[Culprit], bool]
    context: Callable[[], AbstractContextManager[Any]] = field(default=nullcontext)


@dataclass(frozen=True)
class PlantedEdit:
    """Replaces the match of `pattern` with this number, counted from the kernel's `def`."""

    pattern: str
    replacement: str
    number: int
    name: str = "an edit"

    def apply(self, text: str, kernel_name: str) -> str:
        match = list(re.compile(self.pattern).finditer(text, text.index(f"def {kernel_name}(")))[self.number]
        return text[: match.start()] + match.expand(self.replacement) + text[match.end() :]


@dataclass(frozen=True)
class PlantedPass:
    """Makes the first `old` op of each graph a `new` one."""

    stage: Any
    old: Any
    new: Any
    name: str = "planted_pass"

    @property
    def digest(self) -> str:
        return repr(self)

    def __call__(self, graph: fx.Graph) -> PassOutcome:
        found = graph.find_nodes(op="call_function", target=self.old)[:1]
        for node in found:
            with graph.inserting_after(node):
                swapped = graph.call_function(self.new, node.args)
            swapped.meta = dict(node.meta)
            node.replace_all_uses_with(swapped)
            graph.erase_node(node)
        return PassOutcome(self.name, self.stage, len(found))


@cache
def _kernels(model: nn.Module, args: tuple[Tensor, ...]) -> list[Any]:
    return tk.inspect(model, *args, target="h100", backward=True).kernels


def edits(pattern: str, replacement: str, model: nn.Module, args: Any, graph: str = "") -> Iterator[Planted]:
    for kernel in _kernels(model, args):
        key = generated_kernel(kernel.module, kernel.name).key
        count = len(re.findall(pattern, kernel.module[kernel.module.index(f"def {kernel.name}(") :]))
        for number in range(count if kernel.graph.startswith(graph) else 0):
            plan = Plan(kernels={key: KernelChoice(kernel.config, PlantedEdit(pattern, replacement, number))})
            yield Planted(callables.apply(model, plan), partial(_names, "kernel", kernel.name, ""))


def passes(model: nn.Module, args: Any) -> Iterator[Planted]:
    swaps = [("pre_grad", torch.tanh, torch.atan, "tanh"), ("pre_grad", torch.sigmoid, torch.tanh, "sigmoid")]
    for stage in ("joint", "post_grad"):
        swaps += [
            (stage, aten.tanh.default, aten.sin.default, "tanh"),
            (stage, aten.erf.default, aten.tanh.default, "gelu"),
        ]
    for stage, old, new, line in swaps:
        fn = callables.apply(model, Plan(passes=(PlantedPass(stage, old, new),)))
        yield Planted(fn, partial(_names, "graph", "planted_pass", line))


def substitutions(model: nn.Module, args: Any) -> Iterator[Planted]:
    swaps: dict[Any, Any] = {
        torch.sigmoid: lambda x: F.hardsigmoid(x),
        F.gelu: lambda x: x * torch.sigmoid(x),
        torch.tanh: lambda x: x / (1 + x.abs()),
    }
    for op, wrong in swaps.items():
        yield Planted(tk.substitute(model, {op: wrong}), partial(_names, "graph", op.__name__, op.__name__))


def lowerings(model: nn.Module, args: Any) -> Iterator[Planted]:
    for op, line in ((aten.tanh, "tanh"), (aten.sigmoid, "sigmoid"), (aten.erf, "gelu")):
        yield Planted(model, partial(_names, "kernel", "triton", line), partial(tk.register, op, lambda x: x))


def _names(stage: str, name: str, line: str, culprit: Culprit) -> bool:
    is_named = culprit.name == name if name.startswith("triton_") else name in culprit.name
    return (culprit.stage, culprit.kind) == (stage, "wrong") and is_named and line in str(culprit.place)


KINDS: dict[str, Callable[[nn.Module, Any], Iterator[Planted]]] = {
    "wrong_index": partial(edits, r"(tl\.load\(in_ptr\d+ \+ \([^)]*?)\b(x\d|r0_\d)\b", r"\1(\2 ^ 1)"),
    "lost_reduction_mask": partial(edits, r"tl\.where\(r0_mask( & xmask)?, (tmp\d+), [^\n]*", r"\2"),
    "lost_store_mask": partial(edits, r"(tl\.store\([^\n]*), (r0_mask & )?xmask\)", r"\1, None)"),
    "skipped_tail": partial(edits, r"xindex < xnumel", "xindex < xnumel - 1"),
    "16_bit_accumulator": partial(edits, r"tl\.sum\((tmp\d+), 1\)", r"tl.sum(\1.to(tl.float16), 1).to(tl.float32)"),
    "wrong_constant": partial(edits, r"(tmp\d+ = tl\.full\(\[[1, ]+\], )(\d+\.\d+),", r"\1\2 * 1.1,"),
    "wrong_gradient": partial(edits, r"(= tmp\d+) - (tmp\d+)", r"\1 + \2", graph="backward"),
    "bad_pass": passes,
    "bad_substitution": substitutions,
    "bad_lowering": lowerings,
}


def _emulated(fn: Any, model: nn.Module, args: Any) -> list[Any]:
    model.zero_grad()
    with warnings.catch_warnings(action="ignore"):
        loss = tk.emulate(fn, *args, backward=True, bounds="warn")
    return [loss, *(parameter.grad for parameter in model.parameters())]


_clean = cache(_emulated)


def _matters(fault: Planted, model: nn.Module, args: Any) -> bool:
    """Whether some result is no longer close to what the same step gives without the fault."""
    clean = _clean(model, model, args)
    try:
        with fault.context():
            faulty = _emulated(fault.fn, model, args)
    except OutOfBounds:
        return True
    rtol, scale = 0.02 if args[0].itemsize == 2 else 1e-4, torch.stack([t.float().norm() for t in clean]).median()
    return any(not (a - b).norm() <= rtol * max(b.norm(), scale) for a, b in zip(faulty, clean, strict=True))


def find(kind: str, seed: int) -> tuple[bool, Culprit | None]:
    """Whether the culprit is right, and the culprit. Seeds take turns between the models and between the dtypes."""
    dtype = torch.bfloat16 if seed % 4 >= 2 and kind != "16_bit_accumulator" else torch.float32
    model, args = step(seed % 2 == 0, dtype)
    faults = list(KINDS[kind](model, args))
    random.Random(f"{kind} {seed}").shuffle(faults)
    for fault in faults:
        with fault.context():
            culprit = tk.accuracy(fault.fn, *args, backward=True, target="h100").culprit
        if culprit or _matters(fault, model, args):
            return culprit is not None and fault.is_culprit(culprit), culprit
    raise AssertionError(f"No {kind} changes this step's results.")


def _planted(kind: str) -> Figures:
    missed = [str(seed) for seed in range(4) if not find(kind, seed)[0]]
    return {"planted": 4, "named": 4 - len(missed), "missed_seeds": " ".join(missed)}


def _zoo(name: str) -> Figures:
    torch.manual_seed(0)
    model, args, backward = ZOO[name]("cpu", small=True)
    start = time.perf_counter()
    report = tk.accuracy(model, *args, backward=backward, target="h100")
    if report.culprit or report.gaps:
        raise AssertionError(repr(report))
    return {"rows": len(report.record.rows), "wall_s": time.perf_counter() - start}


CASES = {kind: partial(_planted, kind) for kind in KINDS} | {f"zoo_{name}": partial(_zoo, name) for name in ZOO}
