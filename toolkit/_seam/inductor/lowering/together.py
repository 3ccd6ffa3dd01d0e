"""An op that copies a list of tensors. Compiled, it copies nothing, and one kernel computes them all.

`torch._foreach_copy_` would group only the copies, as Inductor gives a long computation a buffer before it gets there.
"""

from functools import cache
from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.virtualized import V

from toolkit._seam.inductor.lowering.shared_branches import share_branches

_LIBRARY = torch.library.Library("toolkit", "FRAGMENT")
_LIBRARY.define("together(Tensor[] tensors) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
_LIBRARY.impl("together", lambda tensors: [each.clone() for each in tensors], "CompositeExplicitAutograd")
together = torch.ops.toolkit.together.default
# The two decorators differ only in that the second takes a config.
_FOUR_WARPS = "@triton_heuristics.foreach(", "@triton_heuristics.template(num_stages=1, num_warps=4,"


def _lower(boxes: list[Any]) -> list[Any]:
    names: dict[torch.device, list[str]] = {}
    for box in boxes:
        box.realize()
        is_pointwise = isinstance(getattr(getattr(box.data, "data", None), "data", None), ir.Pointwise)
        if is_pointwise and V.graph.has_feature(box.get_device(), BackendFeature.FOREACH):
            names.setdefault(box.get_device(), []).append(box.get_operation_name())
    for group in names.values():
        V.graph.register_operation_list(group)
        vars(V.graph).setdefault("toolkit_together", set()).update(group)
    _install()
    return boxes


@cache
def _install() -> None:
    """Inductor gives a thread 4 elements, too few for a long computation or for wide accesses to 16-bit tensors.

    It also counts most tensors several times towards its limit on arguments. Kernels with none of our nodes stay.
    """
    generate = SIMDScheduling.generate_combo_kernel_code

    def with_longer_threads(self: Any, subkernel_nodes: list[Any], *args: Any, **kwargs: Any) -> Any:
        ours = vars(V.graph).get("toolkit_together", set())
        if not any(ours & set(node.get_operation_names()) for node in subkernel_nodes):
            return generate(self, subkernel_nodes, *args, **kwargs)
        with config.patch(combo_kernel_max_num_args=2 * config.combo_kernel_max_num_args):
            kernels = generate(self, subkernel_nodes, *args, **kwargs)
        return [(source and share_branches(source).replace(*_FOUR_WARPS), *rest) for source, *rest in kernels]

    SIMDScheduling.generate_combo_kernel_code = with_longer_threads  # type: ignore[assignment]


lowering.lowerings[together] = _lower
