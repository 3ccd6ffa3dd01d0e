"""What can be compared after each launch of a wrapper, and from which earlier values its reference starts."""

from dataclasses import dataclass, field, replace

from torch import fx

from toolkit._seam.inductor.watching.buffers import StoredValue, WrapperStep
from toolkit.diagnosis import nodes
from toolkit.diagnosis.reference import is_large


@dataclass
class ComparisonPoint:
    """`order` computes the `stored` values from `leaves`. `launches` has the steps behind each, the last one last.

    `steps` are those since the previous comparison.
    """

    steps: range
    stored: list[StoredValue] = field(default_factory=list)
    launches: dict[StoredValue, list[int]] = field(default_factory=dict)
    order: list[fx.Node] = field(default_factory=list)
    leaves: list[fx.Node] = field(default_factory=list)

    def parts(self) -> list["ComparisonPoint"]:
        """Each large value by itself, so that the references of two are not held at once."""
        large = [value for value in self.stored if is_large(value.node)]
        if len(large) < 2:
            return [self]
        parts = []
        for stored in [[value for value in self.stored if value not in large], *([value] for value in large)]:
            order, leaves = nodes.between([value.node for value in stored], set(self.leaves).__contains__)
            parts.append(replace(self, stored=stored, order=order, leaves=leaves))
        return parts


def reads_of(comparisons: list[ComparisonPoint]) -> dict[fx.Node, list[int]]:
    """For each leaf, the steps before which it is read, in order."""
    reads: dict[fx.Node, list[int]] = {}
    for comparison in comparisons:
        for leaf in comparison.leaves:
            reads.setdefault(leaf, []).append(comparison.steps.stop)
    return reads


def launches_something(step: WrapperStep) -> bool:
    return bool(step.kernels or step.call)


def comparisons_of(steps: list[WrapperStep]) -> list[ComparisonPoint]:
    """One for each launch, after the steps that only unpack or alias what it wrote."""
    starts = [at for at, step in enumerate(steps) if launches_something(step) or at == 0]
    ever_read = {buffer for step in steps for buffer in step.reads}
    earlier: dict[fx.Node, list[StoredValue]] = {}
    # For a buffer that holds no value of the graph: the launches behind it, and what those read.
    unchecked: dict[str, tuple[set[int], set[str]]] = {}
    found = []
    for start, stop in zip(starts, [*starts[1:], len(steps)], strict=False):
        comparison, all_read = ComparisonPoint(range(start, stop)), set()
        for at in comparison.steps:
            step = steps[at]
            behind, read = {at} if launches_something(step) else set(), set(step.reads)
            for buffer in (step.reads | step.writes) & unchecked.keys():
                behind, read = behind | unchecked[buffer][0], read | unchecked[buffer][1]
            for node in step.nodes if step.draws_four_at_once else ():  # the numbers may never be stored
                node.meta.setdefault("toolkit_four_at_once", True)
            stored = step.stored if behind else []
            for value in stored:
                comparison.stored.append(value)
                comparison.launches[value] = sorted(behind)
                value.node.meta["toolkit_four_at_once"] = step.draws_four_at_once
                all_read |= read
            for buffer in step.writes:
                unchecked[buffer] = behind, read
            for value in stored:
                unchecked.pop(value.buffer, None)

        def is_leaf(node: fx.Node, read: set[str] = all_read) -> bool:
            values = earlier.get(node, ())
            return any(v.buffer in read or (not v.may_be_inlined and v.buffer in ever_read) for v in values)

        comparison.order, comparison.leaves = nodes.between([value.node for value in comparison.stored], is_leaf)
        for value in comparison.stored:
            earlier.setdefault(value.node, []).append(value)
        found.append(comparison)
    return found
