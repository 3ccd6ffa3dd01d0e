"""Judging the values that one launch wrote, against the ATen nodes that it stands for."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor, fx

from toolkit.diagnosis import nodes
from toolkit.diagnosis.reference import Evaluator, flat, is_unset
from toolkit.numerics import rounding
from toolkit.records.accuracy import CheckedCall

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# The share of a comparison's rarer outcome that must change before that is more than near ties.
_MANY_OUTCOMES = 0.1
Values = Mapping[fx.Node, Any]
# Where a NaN or an infinity began, and which it was: "NaN", "inf", or "mask" for an infinity that was put there.
Source = tuple[fx.Node, str]


@dataclass(frozen=True)
class Objection:
    """`node` is where the result goes astray, and `reason` ends a sentence about the kernel."""

    kind: Literal["wrong", "rounding"]
    node: fx.Node
    reason: str


class OwnReference:
    """The `targets` from the same inputs as the launch had: in float64, and as eager computes them."""

    def __init__(self, evaluator: Evaluator, order: Sequence[fx.Node], inputs: Values, targets: set[fx.Node]) -> None:
        self.evaluator, self.order, self.inputs = evaluator, order, inputs
        self.comparisons = [node for node in order if _compares_floats(node)]
        self.wanted = targets | set(self.comparisons)
        self.exact = evaluator.values(order, inputs, self.wanted)
        self.eager = replace(evaluator, wide=False).values(order, inputs, self.wanted)
        self._at_random = lru_cache(1)(lambda n: replace(evaluator, sample=n).values(order, inputs, targets))
        self._has_unset = any(map(is_unset, order))

    def expected(self, node: fx.Node, got: Tensor) -> tuple[Tensor, Tensor]:
        """In float64 and in eager. What `torch.empty` left unset may hold anything."""
        exact, eager = self.exact[node], self.eager[node]
        if self._has_unset and got.is_floating_point():
            return got.where(exact.isnan(), exact), got.where(exact.isnan(), eager)
        return exact, eager

    def is_explained(self, node: fx.Node, got: Tensor) -> bool:
        exact, eager = self.expected(node, got)
        return got.shape == exact.shape and rounding.is_explained(got, exact, eager, lambda n: self._at_random(n)[node])

    def objection(self, node: fx.Node, got: Tensor, so_far: Callable[[], Values]) -> Objection | None:
        """`so_far()` gives the values of the whole step in float64."""
        exact, eager = self.expected(node, got)
        if not self.is_explained(node, got):
            if (cast := self._dropped_cast(node, got)) is not None:
                dtype = str(nodes.dtype_of(cast)).removeprefix("torch.")
                return Objection("rounding", cast, f"drops the rounding to {dtype}")
            error, theirs = (rounding.distance(each, exact).relative for each in (got, eager))
            if not got.is_floating_point():
                return Objection(
                    "wrong", node, f"{100 * error:.3g}% of its results differ from eager's on the same inputs"
                )
            if error == torch.inf:
                return Objection("wrong", node, "its NaNs and infinities are not those of eager on the same inputs")
            return Objection("wrong", node, f"on the same inputs its error is {error:.2g}, and eager's is {theirs:.2g}")
        # The rest is right by float64 on these inputs, which mix a rounded value with one that is computed again.
        for each in self.comparisons:
            ours, whole = self.exact[each], so_far()[each]
            lost, rarer = ((ours != self.eager[each]) & (ours != whole)).sum(), min(whole.sum(), (~whole).sum())
            is_unlike_eager = rounding.distance(got, eager.double()).error > rounding.distance(got, exact).error
            if lost > _MANY_OUTCOMES * rarer and is_unlike_eager:
                reason = f"compares a value that was rounded with one that was not, and {int(lost):,} outcomes change"
                return Objection("rounding", each, reason)
        if nonfinite(got) and (~finite(got) & finite(eager) & finite(so_far()[node])).any():
            return Objection("rounding", node, f"rounds otherwise than eager, and so makes {nonfinite(got)}")
        return None

    def _dropped_cast(self, node: fx.Node, got: Tensor) -> fx.Node | None:
        working = self.evaluator.working
        cast = next((each for each in self.order if working and nodes.rounds_on_purpose(each, working)), None)
        if cast is None:
            return None
        unrounded = OwnReference(replace(self.evaluator, working=None), self.order, self.inputs, {node})
        unrounded.eager = unrounded.exact
        return cast if unrounded.is_explained(node, got) else None


def _compares_floats(node: fx.Node) -> bool:
    return nodes.name_of(node) in _COMPARISONS and len(node.args) == 2 and all(map(nodes.is_float, node.args))


def is_comparable(node: fx.Node, row: CheckedCall) -> bool:
    """A library's later results serve its own backward pass, and may hold padding, seeds or either of two ties."""
    if not row.is_kernel and node.target is operator.getitem and node.args[1] != 0:
        return "backward" in nodes.name_of(node.all_input_nodes[0])
    return not node.meta["val"].is_complex()


def finite(value: Tensor) -> Tensor:
    return (value.float() if value.itemsize == 1 else value).isfinite()


def nonfinite(value: Any) -> str:
    """ "NaN" or "inf" if a tensor has one, else ""."""
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
        return ""
    value = value.float() if value.itemsize == 1 else value
    if value.amax().isfinite() and value.amin().isfinite():
        return ""
    return "NaN" if value.isnan().any() else "inf"


def trace_nonfinite(
    evaluator: Evaluator, order: Sequence[fx.Node], inputs: Values, sources: dict[fx.Node, Source]
) -> None:
    """Add to `sources` where the NaNs and infinities of each node began, as eager computes them."""
    sources |= {
        n: (n, kind) for n, v in inputs.items() if n.op == "placeholder" and n not in sources and (kind := nonfinite(v))
    }
    for node, value in replace(evaluator, wide=False).run(order, inputs):
        if not (kind := nonfinite(value[0] if isinstance(value, (tuple, list)) and value else value)):
            continue
        inherited = [sources[source] for source in node.all_input_nodes if source in sources]
        inherited.sort(key=lambda source: ("NaN", "inf", "mask").index(source[1]))
        if inherited and not (kind == "NaN" and inherited[0][1] == "mask"):
            sources[node] = inherited[0]
        else:
            is_given = node.op == "get_attr" or any(
                isinstance(a, float) and abs(a) == torch.inf for a in flat(node.args)
            )
            sources[node] = node, "mask" if (kind == "inf" and is_given) or is_unset(node) else kind
