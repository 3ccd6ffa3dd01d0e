"""The partitioner's activation memory budget as a pass, so that a plan and a saved tuning can hold it.

The partitioner counts the bytes that are saved, and not the peak. So the pass also keeps it from choices that would
have the backward pass compute much again at its very start, while it still holds all else.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.inductor.backend import SAVE_FIRST
from toolkit.passes.definition import Pass

aten = torch.ops.aten
_NAME = "activation_memory_budget"
_LAYERS = aten.mm.default, aten.addmm.default, aten.convolution.default


def budget_name(share: float) -> str:
    """The name of the pass that keeps this share of the saved activations, and computes the rest again."""
    return f"{_NAME}={share:.2f}"


def budget_named(name: str) -> Pass | None:
    if not (found := re.fullmatch(rf"{_NAME}=(0(\.\d+)?|1(\.0+)?)", name)):
        return None
    share = float(found[1])

    def set_budget(graph: Graph) -> int:
        if not (tangents := {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")}):
            return 0
        graph.output_node().meta["memory_budget"] = share  # the partitioner prefers it to its config
        forward = [*takewhile(lambda node: tangents.isdisjoint(node.all_input_nodes), graph.nodes)]
        sizes = {node: hint(node.meta["val"].numel()) for node in forward if node.target in _LAYERS}
        if sizes and max(sizes, key=sizes.__getitem__) is (logits := [*sizes][-1]):
            logits.meta[SAVE_FIRST] = True
        for node in _residual_sums(forward):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # the user's own checkpoints stay
        return 1

    return Pass(set_budget, "joint", name)


def _residual_sums(forward: Sequence[Node]) -> Iterator[Node]:
    """Where a skip connection ends. Unless these are saved, the last layer's input takes all layers to compute."""
    depths: dict[Node, int] = {}
    for node in forward:
        sources = [depths[source] for source in node.all_input_nodes]
        depths[node] = max(sources, default=0) + (node.target in _LAYERS)
        is_skip = node.target is aten.add.Tensor and len(set(sources)) == 2 and min(sources) > 0
        if is_skip and len({str(getattr(each.meta["val"], "shape", None)) for each in node.all_input_nodes}) == 1:
            yield node
