"""Ready-made ops, written with the public API alone. Each is also an example to copy from.

>>> from toolkit.library import jagged_to_padded_dense
>>> padded = jagged_to_padded_dense(values, offsets, 200)
"""

from toolkit.library.activations import add_custom, gelu_tanh, softcap, tanh_approx
from toolkit.library.jagged import jagged_segment_sum, jagged_to_padded_dense, padded_dense_to_jagged
from toolkit.library.microscaling import quantize_mxfp4, quantize_mxfp8
from toolkit.library.optimizers import adamw_step
from toolkit.library.quantized import int4_linear, quantize_int4, unpack_int4
from toolkit.library.sequences import gated_recurrence, rope, topk_router

__all__ = [
    "adamw_step",
    "add_custom",
    "gated_recurrence",
    "gelu_tanh",
    "int4_linear",
    "jagged_segment_sum",
    "jagged_to_padded_dense",
    "padded_dense_to_jagged",
    "quantize_int4",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "rope",
    "softcap",
    "tanh_approx",
    "topk_router",
    "unpack_int4",
]
