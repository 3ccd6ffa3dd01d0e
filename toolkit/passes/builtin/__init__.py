"""The built-in passes, by name. Each works alone, and together they run in this order."""

from toolkit.passes.builtin.attention_backends import cudnn_attention, efficient_attention, flash_attention
from toolkit.passes.builtin.attention_masks import attention_masks
from toolkit.passes.builtin.block_attention import block_attention
from toolkit.passes.builtin.chunked_loss import chunked_loss
from toolkit.passes.builtin.convolution_input_gradient import convolution_input_gradient
from toolkit.passes.builtin.decode_attention import decode_attention
from toolkit.passes.builtin.depthwise_convolution import depthwise_convolution
from toolkit.passes.builtin.embedding_gradient import embedding_gradient
from toolkit.passes.builtin.few_rows import few_rows
from toolkit.passes.builtin.fold_batch_norm import fold_batch_norm
from toolkit.passes.builtin.fused_attention import fused_attention
from toolkit.passes.builtin.fused_depthwise import fused_depthwise
from toolkit.passes.builtin.grouped_heads import grouped_heads
from toolkit.passes.builtin.large_embedding_gradient import large_embedding_gradient
from toolkit.passes.builtin.max_pool_gradient import max_pool_gradient
from toolkit.passes.builtin.merge_projections import merge_projections
from toolkit.passes.builtin.pad_matmuls import pad_matmuls
from toolkit.passes.builtin.pad_stem import pad_stem
from toolkit.passes.builtin.patch_convolution import patch_convolution
from toolkit.passes.definition import Pass

BUILT_IN: dict[str, Pass] = {
    each.name: each
    for each in (
        decode_attention,
        block_attention,
        grouped_heads,
        attention_masks,
        fused_attention,
        chunked_loss,
        merge_projections,
        pad_matmuls,
        patch_convolution,
        fused_depthwise,
        fold_batch_norm,
        pad_stem,
        embedding_gradient,
        large_embedding_gradient,
        max_pool_gradient,
        few_rows,
        depthwise_convolution,
        convolution_input_gradient,
    )
}
# These exclude one another, so they run only when they are named. They go after those above.
ALTERNATIVES: dict[str, Pass] = {each.name: each for each in (cudnn_attention, flash_attention, efficient_attention)}
