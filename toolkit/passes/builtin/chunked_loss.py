"""A linear layer and the cross entropy of its logits, a chunk of the classes at a time.

The backward pass computes each chunk's logits again. That costs one more matmul, and no tensor of rows by classes is
ever held. Chunks of classes, unlike chunks of rows, need no running sum of the weight's gradient.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from toolkit.passes.builtin.scaling import Scaling, ScalingStep, keeps_precision, scaling_step, wide
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import arguments, calls, is_same_shape, is_undisturbed, is_used_once, number, value

_MAX_CHUNKS = 8


class _Head(NamedTuple):
    """`weight` is classes by features, unless it `is_transposed`."""

    hidden: Node
    weight: Node
    bias: Node | None
    is_transposed: bool


@graph_pass(stage="pre_grad")
def chunked_loss(graph: Graph) -> int:
    """`cross_entropy(linear(x, weight))` never holds its logits whole, if nothing else reads them."""
    return sum(_chunk(node, call) for node, call in calls(graph, "cross_entropy"))


def _chunk(root: Node, call: Any) -> bool:
    smoothing, has_classes = number(call.label_smoothing), value(call.target).dtype == torch.int64
    if (call.weight, call.size_average, call.reduce) != (None, None, None) or smoothing is None:
        return False
    if value(call.input).ndim != 2 or not has_classes:
        return False
    node, parts, steps, row_steps = call.input, [], [], []
    while (head := _head(node)) is None:
        parts.append(node)
        if step := scaling_step(node):
            steps.append(step)
        elif found := _row_step(node):
            step, row_step = ScalingStep(found[0]), found[1]
            row_steps.append(row_step)
        else:
            return False
        node = step.source
    parts.append(node)
    dtype, scaling = value(node).dtype, Scaling.of(steps[::-1])
    if scaling is None or not all(map(is_used_once, parts)) or not keeps_precision(parts, dtype):
        return False
    # With no more classes than features, the logits are no larger than what is kept in their place.
    if int(value(node).size(-1)) <= int(value(head.hidden).size(-1)) or not is_undisturbed([*parts, root]):
        return False
    options = {"ignore_index": call.ignore_index, "reduction": call.reduction, "smoothing": smoothing}
    dtypes = {"dtype": dtype, "loss_dtype": value(root).dtype}
    replace(root, linear_cross_entropy, *head, call.target, row_steps[::-1], tuple(scaling), **options, **dtypes)
    return True


def _head(node: Node) -> _Head | None:
    if call := arguments(node, "linear"):
        head = _Head(call.input, call.weight, call.bias, False)
    elif call := arguments(node, "matmul", "mm"):
        head = _Head(call.input, call.other if hasattr(call, "other") else call.mat2, None, True)
    else:
        return None
    has_bias_row = head.bias is None or is_same_shape(value(head.bias).shape, value(node).shape[-1:])
    return head if value(head.weight).ndim == 2 and has_bias_row and value(node).is_floating_point() else None


def _row_step(node: Node) -> tuple[Node, tuple[str, Any]] | None:
    """A node that only picks or rearranges rows, as a step that can be taken on the layer's input."""
    if node.target is operator.getitem:
        source, index = node.args
        if not isinstance(source, Node) or not isinstance(value(source), Tensor):
            return None
        index = index if isinstance(index, tuple) else (index,)
        if not all(each is ... or isinstance(each, (slice, int)) for each in index):
            return None
        is_short = ... not in index and len(index) < value(source).ndim
        return (source, ("index", index)) if is_short or index[-1] in (..., slice(None)) else None
    if (call := arguments(node, "view", "reshape", "flatten")) and value(node).ndim == 2:
        keeps_rows = is_same_shape(value(call.input).shape[-1:], value(node).shape[-1:])
        return (call.input, ("flatten", None)) if keeps_rows and value(call.input).dtype == value(node).dtype else None
    return None


class _Settings(NamedTuple):
    scaling: Scaling
    smoothing: float
    dtype: torch.dtype


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_transposed: bool,
    target: Tensor,
    row_steps: list[tuple[str, Any]],
    scaling: tuple[float, float | None],
    *,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
    loss_dtype: torch.dtype,
) -> Tensor:
    """A target that is no class gives a loss of NaN, where PyTorch fails an assertion."""
    for kind, index in row_steps:
        hidden = hidden[index] if kind == "index" else hidden.reshape(-1, hidden.size(-1))
    weight, settings = weight.mT if is_transposed else weight, _Settings(Scaling(*scaling), smoothing, dtype)
    losses = _RowLosses.apply(hidden.to(dtype), weight, bias, target, settings)
    is_counted, is_class = target != ignore_index, (target >= 0) & (target < weight.size(0))
    losses = torch.where(is_counted, losses * torch.where(is_class | ~is_counted, 1.0, math.nan), 0)
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / is_counted.sum()
    return losses.to(loss_dtype)


def _chunks(weight: Tensor) -> list[slice]:
    """All but the last are aligned, however odd the number of classes is."""
    classes, features = map(int, weight.shape)
    count, unit = min(_MAX_CHUNKS, math.ceil(classes / max(features, 1))), 128 if classes >= 8192 else 8
    width = math.ceil(classes / count / unit) * unit
    return [slice(start, min(start + width, classes)) for start in range(0, classes, width)]


def _after(hidden: Tensor, earlier: Tensor) -> Tensor:
    """`hidden`, made to depend on an earlier result. It changes only where that result is NaN already.

    Without this, Inductor fuses the chunks' kernels, or keeps the forward logits for the backward pass, and either
    way holds all of the logits at once.
    """
    return torch.where(earlier.isnan(), math.nan, hidden)


def _chunk_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice, dtype: torch.dtype) -> Tensor:
    return F.linear(hidden, weight[chunk].to(dtype), None if bias is None else bias[chunk].to(dtype)).to(wide(dtype))


def _is_target(target: Tensor, chunk: slice) -> Tensor:
    return torch.arange(chunk.start, chunk.stop, device=target.device) == target[:, None]


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, how: _Settings
    ) -> Tensor:
        log_total, expected, rows = None, hidden.new_zeros((), dtype=wide(how.dtype)), hidden
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in _chunks(weight):
                logits = how.scaling(_chunk_logits(rows, weight, bias, chunk, how.dtype))
                own = logits.logsumexp(-1, keepdim=True)
                log_total = own if log_total is None else torch.logaddexp(log_total, own)
                expected = expected + torch.where(_is_target(target, chunk), logits, 0).sum(-1) * (1 - how.smoothing)
                if how.smoothing:
                    expected = expected + logits.sum(-1) * (how.smoothing / weight.size(0))
                rows = _after(hidden, log_total)
        assert log_total is not None
        ctx.save_for_backward(hidden, weight, bias, target, log_total)
        ctx.how = how
        return log_total[:, 0] - expected

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (hidden, weight, bias, target, log_total), how = ctx.saved_tensors, ctx.how
        gradient = earlier = gradient[:, None]
        by_hidden, by_weight, by_bias = gradient.new_zeros(()), [], []
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in _chunks(weight):
                raw = _chunk_logits(_after(hidden, earlier), weight, bias, chunk, how.dtype)
                wanted = _is_target(target, chunk).to(raw.dtype) * (1 - how.smoothing) + how.smoothing / weight.size(0)
                by_logit = ((how.scaling(raw) - log_total).exp() - wanted) * gradient * how.scaling.slope(raw)
                by_bias.append(by_logit.sum(0))
                by_weight.append(by_logit.to(how.dtype).mT @ hidden)
                by_hidden = by_hidden + (by_logit.to(how.dtype) @ weight[chunk].to(how.dtype)).to(raw.dtype)
                earlier = by_hidden[:, :1] if ctx.needs_input_grad[0] else by_weight[-1][:1, :1]
        gradients = by_hidden, torch.cat(by_weight), torch.cat(by_bias), None, None
        return tuple(each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=True))
