"""Shrinking a failure to the fewest ops and the smallest inputs that still show it, and writing that as a script."""

import io
import math
import operator
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from toolkit.compiler.callables import CompiledFunction
from toolkit.compiler.plan import Plan
from toolkit.diagnosis import nodes
from toolkit.diagnosis.judging import OwnReference
from toolkit.diagnosis.reference import Evaluator
from toolkit.diagnosis.report import Script
from toolkit.numerics import rounding
from toolkit.records.accuracy import Culprit

_MOST_WRITTEN_OUT = 64  # elements of an input; a larger one goes into a file beside the script
_SCRIPT = """\
{header}
import sys
{imports}
import torch

aten, prims = torch.ops.aten, torch.ops.prims
device = "cuda" if torch.cuda.is_available() else "cpu"


{functions}


def tensor(values, dtype, stride):
    return torch.empty_strided(values.shape, stride, dtype=dtype, device=device).copy_(values)


torch.manual_seed(0)
{inputs}
expected, actual = f(*inputs), torch.compile({compiled})(*inputs)
try:
    torch.testing.assert_close(actual, expected, rtol=0, atol={atol:.3g}, equal_nan=True)
except AssertionError as error:
    sys.exit(f"The compiled result differs from eager's on {{device}}.\\n{{error}}")
print(f"The compiled result is eager's on {{device}}.", {caveat})
"""


@dataclass(frozen=True)
class Subgraph:
    """`order` computes `results` from `inputs`."""

    order: list[fx.Node]
    inputs: dict[fx.Node, Any]
    results: list[fx.Node]

    def cut(self, results: list[fx.Node], known: Mapping[fx.Node, Any] | None = None) -> "Subgraph":
        """The part that computes `results`, with `known` values as further inputs."""
        values = {**self.inputs, **(known or {})}
        order, leaves = nodes.between(results, values.__contains__)
        return Subgraph(order, {leaf: values[leaf] for leaf in leaves}, results)


@dataclass(frozen=True)
class Failure:
    """A culprit with the `part` of the graph that shows it, and that part as a pass has `changed` it.

    Unless it `is_stock`, torch alone does not have the fault.
    """

    culprit: Culprit
    part: Subgraph | None = None
    changed: Subgraph | None = None
    is_stock: bool = False
    evaluator: Evaluator | None = None


class Shrinker:
    """Compiles parts of a failure on their own, for `traced_on`, with Inductor's `options`."""

    def __init__(self, failure: Failure, options: Mapping[str, Any], traced_on: str) -> None:
        assert failure.evaluator and failure.part
        self.failure, self.traced_on, self.eager = failure, traced_on, replace(failure.evaluator, wide=False)
        self.exact, self.culprit = failure.evaluator, failure.culprit
        self.options = {name: value for name, value in options.items() if isinstance(value, (bool, int, float, str))}
        # A script cannot draw the step's random numbers, and has none of its constants.
        given = [n for n in failure.part.order if n.op == "get_attr" or (_is_drawn(n) and nodes.dtype_of(n))]
        self.part = self._from(failure.part, given)

    def shrink(self) -> tuple[Culprit, Script]:
        """The culprit with the line of the first op that fails, and the script."""
        is_graph = self.culprit.stage == "graph"
        if (is_graph and not self.failure.is_stock) or not self._fails(self.part):
            if self.failure.changed:
                return self.culprit, self._script(self.part, self.failure.changed)
            return self.culprit, Script(why_not="its ops do not fail when they are compiled on their own")
        if self.culprit.kind == "wrong" and not is_graph:
            self._drop_later_nodes()
            last = self.part.results[-1]
            self.culprit = replace(self.culprit, place=nodes.place(last), module=nodes.module(last))
        if not self.failure.is_stock:
            return self.culprit, Script(why_not="the kernel has code from a lowering that is not torch's own")
        self._drop_earlier_nodes()
        self._drop_rows()
        if self.culprit.options:
            self.culprit = replace(self.culprit, options=self._remedy())
        return self.culprit, self._script(self.part)

    def _remedy(self) -> dict[str, bool]:
        """The options under which the part no longer fails. Older torch also drops casts in a pattern, regardless."""
        candidates = self.culprit.options, self.culprit.options | {"pattern_matcher": False}
        return next((options for options in candidates if not self._fails(self.part, options)), {})

    def _from(self, part: Subgraph, inputs: list[fx.Node]) -> Subgraph:
        return part.cut(part.results, self.eager.values(part.order, part.inputs, set(inputs) - set(part.results)))

    def _fails(self, part: Subgraph, options: Mapping[str, bool] | None = None) -> bool:
        try:
            got = self._compiled(part, options)
            own = OwnReference(self.exact, part.order, part.inputs, set(part.results))
            if self.culprit.kind == "wrong":
                return not all(map(own.is_explained, part.results, got))
            error = rounding.distance(got[0], own.eager[part.results[0]]).relative
            return error > (rounding.unit(got[0].dtype) if got[0].is_floating_point() else 0)
        except Exception:  # a smaller part may be no valid program
            return False

    def _compiled(self, part: Subgraph, options: Mapping[str, bool] | None = None) -> list[Tensor]:
        names = {"torch": torch, "aten": torch.ops.aten, "prims": torch.ops.prims, "device": self.traced_on}
        exec(_function("f", part, _tensors(part)), names)
        return list(
            CompiledFunction(names["f"], Plan({**self.options, **(options or {})}, dynamic=False))(
                *_tensors(part).values()
            )
        )

    def _bisect(self, count: int, make: Callable[[int], Subgraph]) -> None:
        """Take the first of `count` ever larger parts that fails, where the present part follows the last of them."""
        low, high, part = -1, count, self.part
        while high - low > 1:
            middle = (low + high) // 2
            low, high, part = (low, middle, smaller) if self._fails(smaller := make(middle)) else (middle, high, part)
        self.part = part

    def _drop_later_nodes(self) -> None:
        whole = self.part
        steps = [node for node in whole.order if nodes.dtype_of(node) and not nodes.is_view(node)]

        def up_to(at: int) -> Subgraph:
            used = {nodes.base_of(source) for node in steps[: at + 1] for source in node.all_input_nodes}
            return whole.cut([node for node in steps[: at + 1] if node not in used])

        self._bisect(len(steps) - 1, up_to)
        if len(self.part.results) > 1 and self._fails(last := self.part.cut(self.part.results[-1:])):
            self.part = last

    def _drop_earlier_nodes(self) -> None:
        whole = self.part
        steps = [node for node in whole.order if nodes.dtype_of(node) and node not in whole.results]
        self._bisect(len(steps), lambda at: self._from(whole, steps[: len(steps) - at]))

    def _drop_rows(self) -> None:
        """Cut the dimensions of one size down to 2, for each size in turn. Ops that name a size refuse that."""
        for size in sorted({n for tensor in _tensors(self.part).values() for n in tensor.shape if n > 2})[:4]:
            smaller = {
                node: value[tuple(slice(2 if n == size else None) for n in value.shape)].clone()
                for node, value in _tensors(self.part).items()
            }
            if self._fails(part := replace(self.part, inputs=self.part.inputs | smaller)):
                self.part = part

    def _script(self, part: Subgraph, changed: Subgraph | None = None) -> Script:
        def drawn(value: Tensor, generator: torch.Generator) -> Tensor:
            values = torch.randn(value.shape, generator=generator, device="cpu")
            return torch.empty_like(value).copy_(values)

        generator = torch.Generator().manual_seed(0)
        random = {node: drawn(v, generator) for node, v in _tensors(part).items() if v.is_floating_point()}
        if changed is None and self._fails(other := replace(part, inputs=part.inputs | random)):
            part = other
        else:
            random = {}
        tensors = _tensors(part)
        try:
            functions = [_function("f", part, tensors)]
            if changed:
                for node, value in _tensors(changed).items():
                    if not any(value is each for each in tensors.values()):
                        tensors[node] = value
                functions = [_function("f", part, tensors), _function("changed", changed, tensors)]
        except NotImplementedError as error:
            return Script(why_not=str(error))
        expected = self.eager.values(part.order, part.inputs, part.results)[part.results[-1]].double()
        actual = (
            self.eager.values(changed.order, changed.inputs, changed.results)[changed.results[0]]
            if changed
            else self._compiled(part)[-1]
        )
        gap = (actual.double() - expected).abs().nan_to_num(0, 0).max().item() if actual.shape == expected.shape else 0
        atol = gap / 2 if nodes.is_float(part.results[-1]) else 0
        if nodes.is_float(part.results[-1]) and not actual.isfinite().equal(expected.isfinite()):
            atol = max(atol, 0.01 * expected.abs().nan_to_num(0, 0).max().item())
        saved = {
            node.name: v.cpu() for node, v in tensors.items() if node not in random and v.numel() > _MOST_WRITTEN_OUT
        }
        lines = ['saved = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)'] * bool(saved)
        lines += [
            "inputs = [",
            *(f"    {_input(n.name, v, n in random, n.name in saved)}," for n, v in tensors.items()),
            "]",
        ]
        header = f"{self.culprit.message} Found with torch {torch.__version__} for {self.traced_on}."
        header += " `changed` is what became of `f`: paste its new form here to test a fix." * bool(changed)
        source = "\n\n\n".join(functions)
        text = _SCRIPT.format(
            header="\n".join(f"# {line}" for line in textwrap.wrap(header, 110)),
            imports="from pathlib import Path\n" * bool(saved),
            functions=source,
            inputs="\n".join(lines),
            compiled=("changed" if changed else "f") + (f", options={self.options!r}" if self.options else ""),
            atol=atol,
            caveat=f'"" if device == "{self.traced_on}" else "But the fault was found for {self.traced_on}."',
        )
        if any(op in source for op in ("prims.inductor_", "prims.prepare_", "prims._", "prims.fma")):
            text = text.replace("import torch\n", "import torch\nimport torch._inductor.inductor_prims\n", 1)
        torch.save(saved, data := io.BytesIO())
        return Script(text, data.getvalue() if saved else b"")


def _is_drawn(node: fx.Node) -> bool:
    return nodes.is_random(node.all_input_nodes[0] if node.target is operator.getitem else node)


def _tensors(part: Subgraph) -> dict[fx.Node, Tensor]:
    return {node: value for node, value in part.inputs.items() if isinstance(value, Tensor)}


def _input(name: str, value: Tensor, is_random: bool, is_saved: bool) -> str:
    values = f"torch.randn({list(value.shape)})" if is_random else f"saved[{name!r}]"
    if not (is_random or is_saved):
        values = (
            f"torch.tensor({_literal(value.flatten().tolist(), {})}, dtype={value.dtype}).view({list(value.shape)})"
        )
    return f"tensor({values}, {value.dtype}, {torch.empty_like(value, device='meta').stride()})"


def _function(name: str, part: Subgraph, parameters: Mapping[fx.Node, Tensor]) -> str:
    """The part as Python. An input goes by the name of the parameter that has the same tensor."""
    names = {id(value): f"x{number}" for number, value in enumerate(parameters.values())}
    known = {n: names[id(v)] if isinstance(v, Tensor) else _literal(v, {}) for n, v in part.inputs.items()}
    lines = [f"def {name}({', '.join(names[id(v)] for v in parameters.values())}):"]
    for node in part.order:
        arguments = [_literal(arg, known) for arg in node.args]
        arguments += [f"{key}={_literal(value, known)}" for key, value in node.kwargs.items()]
        if node.target is operator.getitem:
            call = "{}[{}]".format(*arguments)
        elif getattr(node.target, "namespace", "") in ("aten", "prims"):
            call = f"{node.target}({', '.join(arguments)})"
        elif getattr(operator, nodes.name_of(node), None) is node.target:  # arithmetic on sizes
            call = f"int.__{nodes.name_of(node)}__({', '.join(arguments)})"
        else:
            raise NotImplementedError(f"{nodes.users_op(node)} is not one of torch's own ops")
        known[node] = node.name
        lines.append(f"    {node.name} = {call}")
    return "\n".join([*lines, f"    return {_literal([*part.results], known)}"])


def _literal(value: Any, known: Mapping[fx.Node, str]) -> str:
    if isinstance(value, fx.Node):
        return known[value]
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_literal(each, known) for each in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return "device" if isinstance(value, torch.device) else repr(value)
