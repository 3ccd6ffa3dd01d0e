"""The partitioner's activation memory budget as a pass, so that a plan and a saved tuning can hold it."""

import re
from itertools import takewhile

import torch
from torch.fx import Graph

from toolkit._seam.inductor.backend import SAVE_FIRST
from toolkit.passes.definition import Pass

_NAME = "activation_memory_budget"
_MATMULS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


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
        # The backward pass would compute the logits again at its very start, while it still holds all else.
        forward = takewhile(lambda node: tangents.isdisjoint(node.all_input_nodes), graph.nodes)
        for node in [node for node in forward if node.target in _MATMULS][-1:]:
            node.meta[SAVE_FIRST] = True
        graph.output_node().meta["memory_budget"] = share  # the partitioner prefers it to its config
        return 1

    return Pass(set_budget, "joint", name)
