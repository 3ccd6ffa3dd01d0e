"""An op that copies a list of tensors. Compiled, it copies nothing, and one kernel computes them all.

`torch._foreach_copy_` would group only the copies, as Inductor gives a long computation a buffer before it gets there.
"""

from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.virtualized import V

_LIBRARY = torch.library.Library("toolkit", "FRAGMENT")
_LIBRARY.define("together(Tensor[] tensors) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("together", lambda tensors: [each.clone() for each in tensors], "CompositeExplicitAutograd")
together = torch.ops.toolkit.together.default


def _lower(boxes: list[Any]) -> list[Any]:
    names: dict[torch.device, list[str]] = {}
    for box in boxes:
        box.realize()
        is_pointwise = isinstance(getattr(getattr(box.data, "data", None), "data", None), ir.Pointwise)
        if is_pointwise and V.graph.has_feature(box.get_device(), BackendFeature.FOREACH):
            names.setdefault(box.get_device(), []).append(box.get_operation_name())
    for group in names.values():
        V.graph.register_operation_list(group)
    return boxes


lowering.lowerings[together] = _lower
