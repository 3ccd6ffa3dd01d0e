"""The choice among the kernels behind `scaled_dot_product_attention`. Only a measurement can make it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph
from torch.nn.attention import SDPBackend, sdpa_kernel

from toolkit.passes.definition import Pass, graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import calls, value

_IS_ENABLED = {
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
}


def _preferring(backend: str) -> Pass:
    def prefer(graph: Graph) -> int:
        """Attention on a GPU tries this backend first. A call with a mask stays: backends differ on hidden rows."""
        count = 0
        for node, call in calls(graph, "scaled_dot_product_attention"):
            if call.attn_mask is None and value(node).device.type == "cuda" and _IS_ENABLED[backend]():
                replace(node, attention_on, backend, *node.args, **node.kwargs)
                count += 1
        return count

    return graph_pass(prefer, stage="pre_grad", name=backend.lower())


def attention_on(backend: str, /, *args: Any, **kwargs: Any) -> Tensor:
    order = [name for name in dict.fromkeys([backend, *_IS_ENABLED]) if _IS_ENABLED[name]()]
    with sdpa_kernel([getattr(SDPBackend, name) for name in order], set_priority=True):
        return F.scaled_dot_product_attention(*args, **kwargs)


cudnn_attention, flash_attention, efficient_attention = map(_preferring, list(_IS_ENABLED)[:3])
