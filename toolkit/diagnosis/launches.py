"""One run of a compiled graph: after each launch, what it wrote is compared, and kept until its last reader's turn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from toolkit._seam.inductor.watching.buffers import StoredValue, WrapperStep
from toolkit._seam.tensors import dense_tensors
from toolkit.diagnosis import graphs, judging, nodes, schedule
from toolkit.diagnosis.carrying import Carrier, Tracked, copy_of
from toolkit.diagnosis.judging import Objection, OwnReference, Source
from toolkit.diagnosis.parking import fetch, park
from toolkit.diagnosis.reference import Evaluator, generator_of, is_large
from toolkit.diagnosis.reproducer import Failure, Subgraph
from toolkit.diagnosis.stages import Frame
from toolkit.numerics import rounding
from toolkit.numerics.rounding import Distance
from toolkit.records.accuracy import CheckedCall, Culprit

# Inductor may leave every weight's gradient to the end. References that wait for so many steps do so on the host.
_LONG_WAIT = 30


@dataclass
class LoweredGraph:
    """`functional` is the reference. `changed(kernel)` names a rewrite or edit, `author(node)` a user's lowering."""

    frame: Frame
    is_backward: bool
    author: Callable[[fx.Node], str]
    changed: Callable[[str], str] = lambda kernel: ""
    functional: fx.Graph = field(default_factory=fx.Graph)
    steps: list[WrapperStep] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{'backward' if self.is_backward else 'forward'} {self.frame.number}"


@dataclass
class Findings:
    """What the graphs of one step add up to. `results` has (kind of result, our distance, eager's)."""

    device: torch.device
    rows: list[CheckedCall] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    nonfinite: list[Culprit] = field(default_factory=list)
    results: list[tuple[str, Distance, Distance]] = field(default_factory=list)
    dtypes: set[torch.dtype] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)
    carrier: Carrier = field(default_factory=Carrier)
    other_strides: dict[tuple[int, tuple[int, ...]], Culprit] = field(default_factory=dict)

    def note_returned(self, tensors: Sequence[Tensor]) -> None:
        """Strides count for what the caller gets. Between two graphs, as for padded logits, only the values do."""
        found = (self.other_strides.get((tensor.data_ptr(), tensor.stride())) for tensor in dense_tensors(tensors))
        self.failures += [Failure(culprit) for culprit in found if culprit]


class ProbedRun:
    """`probe` is called between the wrapper's steps, and `finish` with its outputs."""

    def __init__(self, graph: LoweredGraph, inputs: Sequence[Any], findings: Findings) -> None:
        self.graph, self.findings = graph, findings
        findings.dtypes.add(graph.frame.working_dtype)
        self.states: dict[fx.Node, Tensor] = {}
        self.evaluator = Evaluator(findings.device, graph.frame.working_dtype, self.states)
        self.inputs = dict(zip(graph.functional.find_nodes(op="placeholder"), inputs, strict=True))
        self.tracked: dict[fx.Node, Tracked] = {}
        self.sources: dict[fx.Node, Source] = {}
        self.first_rows: dict[int, int] = {}
        self.writers: dict[fx.Node, int] = {}
        self.checked_with: dict[int, int] = {}
        self.compared_rows: set[int] = set()
        self.step = -1
        comparisons = schedule.comparisons_of(graph.steps)
        self.due = {comparison.steps.stop: comparison for comparison in comparisons}
        self.reads = schedule.reads_of(comparisons)
        self.results, self.mutations = nodes.results_of(graph.functional), nodes.mutations_of(graph.functional)
        self.ends = {nodes.base_of(node) for node in self.results if isinstance(node, fx.Node)}
        shown = graph.functional.output_node().meta.get("user_visible_output_idxs", ())
        self.shown = range(len(self.results)) if graph.is_backward else shown
        self.final = {nodes.base_of(self.results[n]) for n in self.shown if isinstance(self.results[n], fx.Node)}
        self.final |= set(self.mutations.values())
        self.live = {node: self.inputs[node] for node in self.inputs if node in self.mutations or node in self.ends}

    def probe(self, done: int, variables: Mapping[str, Any]) -> None:
        with torch.no_grad(), torch.autocast(self.findings.device.type, enabled=False):
            if comparison := self.due.get(done):
                for part in comparison.parts():
                    self._compare(part, variables)
                for node in [node for node in self.tracked if not self._next_read(node, done)]:
                    del self.tracked[node]
                for node in self.tracked.keys() & {*comparison.leaves, *(value.node for value in comparison.stored)}:
                    if self._next_read(node, done) > done + _LONG_WAIT:
                        self.tracked[node] = self.tracked[node].moved(park)
                self.inputs = {node: value for node, value in self.inputs.items() if self._next_read(node, done)}
            if done < len(self.graph.steps):
                self._before(done)

    def _next_read(self, node: fx.Node, done: int) -> int:
        """The step before which a later comparison reads it, or 0 if none does."""
        return next((at for at in self.reads.get(node, ()) if at > done), 0)

    def _before(self, at: int) -> None:
        step, self.step = self.graph.steps[at], at
        for node in self.inputs.keys() - self.tracked.keys():
            if node.name in step.reads or node.name in step.writes:
                self._input(node)
        for node in filter(nodes.is_random, step.nodes if step.call else ()):
            self.states.setdefault(node, generator_of(self.findings.device).get_state())
        self.first_rows[at] = len(self.findings.rows)
        shown = next((node for node in reversed(step.nodes) if not nodes.is_view(node)), None)
        for name in step.kernels or filter(None, [step.call]):
            self.findings.rows.append(CheckedCall(self.graph.name, name, bool(step.kernels), **_origin(shown)))

    def row_of(self, at: int) -> int:
        return self.first_rows[at] + max(len(self.graph.steps[at].kernels), 1) - 1

    def _input(self, node: fx.Node) -> Tracked:
        if node not in self.tracked:
            value = self.inputs[node]
            if not isinstance(value, Tensor):
                return Tracked(value, value, value)
            is_safe = node not in self.mutations and (not self.graph.is_backward or node.name.startswith("primals"))
            got = value.detach() if is_safe else copy_of(value.detach())  # a backward graph reuses what was saved
            references, source = self.findings.carrier.find(value.detach())
            self.tracked[node] = Tracked(got, *(references or (got, got)))
            self.sources |= {node: source} if source else {}
        return self.tracked[node]

    def _compare(self, comparison: schedule.ComparisonPoint, variables: Mapping[str, Any]) -> None:
        variables = {node.name: self.live[node] for node in self.mutations} | dict(variables)  # it drops those early
        written = {value: got for value in comparison.stored if (got := value.read(variables)) is not None}
        self.compared_rows |= {self.row_of(comparison.launches[value][-1]) for value in written}
        self.writers |= {value.node: self.row_of(comparison.launches[value][-1]) for value in written}
        for value in written:
            for at in comparison.launches[value][:-1]:
                self.checked_with.setdefault(self.row_of(at), self.writers[value.node])
        exact: Any = {}
        eager: Any = {}
        try:
            if written and not any("inductor_seed" in nodes.name_of(value.node) for value in written):
                exact, eager = self._check(comparison, written)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            for value in written:
                self._update(self.writers[value.node], status="unchecked", note=failed(error))
        for value, got in written.items():
            node, is_read_later = value.node, self._next_read(value.node, comparison.steps.stop) > 0
            kept = copy_of(got) if is_read_later else got
            tracked = Tracked(kept, *(kept if each.get(node) is None else each[node] for each in (exact, eager)))
            if is_read_later:
                self.tracked[node] = tracked.moved(park) if is_large(node) else tracked
            if node in self.ends:
                self.live[node] = got
                if not self.graph.is_backward or self.graph.frame.number:  # no graph reads the first frame's gradients
                    self.findings.carrier.keep(got, tracked, self.sources.get(node))

    def _check(self, comparison: schedule.ComparisonPoint, written: dict[StoredValue, Tensor]) -> tuple[Any, Any]:
        """Fill in the rows, and return the values so far in float64 and in eager. Exact ones are left out."""
        kept = {n: self._input(n) if n.op == "placeholder" else self.tracked[n] for n in comparison.leaves}
        leaves = {n: each.moved(fetch) for n, each in kept.items()}
        order, targets, rows = comparison.order, {value.node for value in written}, self.findings.rows
        own = OwnReference(self.evaluator, order, {n: each.got for n, each in leaves.items()}, targets)
        wanted, eager_inputs = own.wanted, {n: each.eager for n, each in leaves.items()}
        is_first = all(each.exact is each.got and each.eager is each.got for each in leaves.values())
        exact, eager = (own.exact, own.eager) if is_first else (None, None)
        so_far = cache(lambda: exact or self.evaluator.values(order, {n: t.exact for n, t in leaves.items()}, wanted))
        compared = {v: got for v, got in written.items() if judging.is_comparable(v.node, rows[self.writers[v.node]])}
        for value, got in compared.items():
            self._judge(comparison.launches[value], value.node, got, own, so_far)
        del own  # before more is allocated
        exact, eager = so_far(), eager or replace(self.evaluator, wide=False).values(order, eager_inputs, targets)
        if any(judging.nonfinite(eager[node]) for node in targets):
            judging.trace_nonfinite(self.evaluator, order, eager_inputs, self.sources)
        for value, got in compared.items():
            node, number = value.node, self.writers[value.node]
            ours, theirs = rounding.distance(got, exact[node]), rounding.distance(eager[node], exact[node])
            if ours.relative >= (rows[number].error or 0):
                self._update(number, error=ours.relative, eager_error=theirs.relative)
            if node in self.final:
                self._note_result(node, ours, theirs)
            if not ours.error and not theirs.error:
                targets.discard(node)
        return {node: exact[node] for node in targets}, {node: eager[node] for node in targets}

    def _judge(self, launches: list[int], node: fx.Node, got: Tensor, own: OwnReference, so_far: Any) -> None:
        number = self.writers[node]
        row, objection = self.findings.rows[number], own.objection(node, got, so_far)
        error = max(rounding.distance(got, own.expected(node, got)[0]).relative, row.own_error or 0)
        self._update(number, own_error=error, nonfinite=row.nonfinite or judging.nonfinite(got))
        if narrower := self.evaluator.narrower.keys() & own.order:
            self._update(number, note=self.evaluator.narrower[min(narrower)].format(nodes.users_op(min(narrower))))
        if row.status in ("", "ok"):
            self._update(number, status=objection.kind if objection else "ok")
            if objection:
                self._blame(launches, node, own, objection)

    def _note_result(self, node: fx.Node, ours: Distance, theirs: Distance) -> None:
        what = "arguments" if node in self.mutations.values() else "outputs"
        self.findings.results.append(("gradients" if self.graph.is_backward else what, ours, theirs))
        if (source := self.sources.get(node)) and source[1] != "mask":
            self.findings.nonfinite.append(self._nonfinite_culprit(*source))

    def _update(self, number: int, **fields: Any) -> None:
        self.findings.rows[number] = replace(self.findings.rows[number], **fields)

    def _blame(self, launches: list[int], node: fx.Node, own: OwnReference, objection: Objection) -> None:
        rows = self.findings.rows
        numbers = [n for at in launches for n in range(self.first_rows[at], self.row_of(at) + 1)]
        # Of launches that are checked together, a changed kernel is the likeliest, and a library the least likely.
        number = max(numbers, key=lambda n: (bool(self.graph.changed(rows[n].name)), rows[n].is_kernel, n))
        if number != self.writers[node]:
            self._update(self.writers[node], status="")
        self._update(number, status=objection.kind, **_origin(objection.node))
        name, change = rows[number].name, self.graph.changed(rows[number].name)
        authors = list(dict.fromkeys(filter(None, map(self.graph.author, own.order))))
        subject = name + (f", as changed by {change}," if change else "")
        message = f"{subject} {'is wrong: ' * (objection.kind == 'wrong')}{objection.reason}."
        if others := [rows[n].name for n in numbers if n != number]:
            message += f" It is checked together with {', '.join(others[:3])}."
        if authors:
            message += f" It has code from a lowering that is not Inductor's own: {'; '.join(authors)}."
        options = graphs.KEEPS_CASTS if objection.kind == "rounding" else {}
        place, module = rows[number].place, rows[number].module
        culprit = Culprit("kernel", objection.kind, name, message, place, module, number, options)
        is_first = all(failure.culprit.kind != objection.kind for failure in self.findings.failures)
        target = objection.node if objection.node in own.comparisons else node
        part = Subgraph(list(own.order), dict(own.inputs), [target]) if is_first and not change else None
        self.findings.failures.append(Failure(culprit, part, None, not (change or authors), self.evaluator))

    def fail(self, message: str, at: int | None = None) -> None:
        """Blame a step, by default the one that is running, for something other than the values that it wrote."""
        number = self.row_of(self.step if at is None else at)
        self._update(number, status="wrong")
        self.findings.failures.append(Failure(self._kernel_culprit(number, message)))

    def _kernel_culprit(self, number: int, message: str = "") -> Culprit:
        row = self.findings.rows[number]
        return Culprit("kernel", "wrong", row.name, message, row.place, row.module, number)

    def _nonfinite_culprit(self, node: fx.Node, kind: str) -> Culprit:
        row = next((n for n, each in enumerate(self.findings.rows) if each.nonfinite), None)
        if node.op == "placeholder":
            name = self.graph.frame.input_names.get(node.name, "a gradient" if "tangent" in node.name else node.name)
            message = f"The input {name} holds {kind} already, and eager passes it on too."
        else:
            name = nodes.users_op(node)
            how = "makes NaN" if kind == "NaN" else f"gives inf in {str(nodes.dtype_of(node)).removeprefix('torch.')}"
            message = f"{name} {how} on these inputs, in eager too."
        return Culprit("input", "nonfinite", name, message, nodes.place(node), nodes.module(node), row)

    def finish(self, outputs: Sequence[Any]) -> None:
        """Account for every row, and check the views and the strides that the wrapper hands out."""
        for at in filter(lambda at: schedule.launches_something(self.graph.steps[at]), self.first_rows):
            last = self.row_of(at)
            for number in range(self.first_rows[at], last + 1):
                if self.findings.rows[number].status or (number == last and last in self.compared_rows):
                    continue
                if (other := self.checked_with.get(last, last if last in self.compared_rows else None)) is None:
                    self._update(number, status="unchecked", note="it writes no value that the graph has a node for")
                else:
                    self._update(number, note=f"It is checked with row {other}.")
        if len(outputs) != len(self.results):
            return
        for number, (node, got) in enumerate(zip(self.results, outputs, strict=True)):
            if isinstance(got, Tensor) and nodes.dtype_of(node) and not self._is_right_view(node, got):
                message = f"The wrapper of {self.graph.name} returns the wrong view as output {number}."
                culprit = Culprit("kernel", "wrong", "wrapper", message, nodes.place(node), nodes.module(node))
                self.findings.failures.append(Failure(culprit))
        for n in () if self.graph.is_backward or self.graph.frame.problem else self.shown:
            if isinstance(outputs[n], Tensor) and (row := self.writers.get(nodes.base_of(self.results[n]))) is not None:
                writer = self._kernel_culprit(row)
                if found := graphs.stride_culprit(self.graph.frame, n, outputs[n], writer):
                    self.findings.other_strides[outputs[n].data_ptr(), outputs[n].stride()] = found

    def _is_right_view(self, node: fx.Node, got: Tensor) -> bool:
        order, leaves = nodes.between([node], lambda each: not nodes.is_view(each))
        if not order or len(leaves) > 1 or leaves[0] not in self.live or leaves[0] in self.mutations:
            return True
        if self.live[leaves[0]].untyped_storage() is not got.untyped_storage() or self.writers.keys() & order:
            return True  # it is a copy, and the buffer of what it was a view of may have been reused
        expected = replace(self.evaluator, wide=False).values(order, {leaves[0]: self.live[leaves[0]]}, {node})[node]
        return got.shape == expected.shape and bool(rounding.same(got, expected).all())


def failed(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"its reference failed with {type(error).__name__}: {first_line:.120}"


def _origin(node: fx.Node | None) -> dict[str, Any]:
    return {"op": nodes.users_op(node), "module": nodes.module(node), "place": nodes.place(node)} if node else {}
