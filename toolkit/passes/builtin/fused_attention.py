"""Attention that a model writes out as two matmuls around a softmax."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from toolkit._seam.inductor import flex
from toolkit.passes.builtin import masks
from toolkit.passes.builtin.scaling import Scaling, ScalingStep, keeps_precision, scaling_step, wide
from toolkit.passes.constants import constant
from toolkit.passes.definition import graph_pass
from toolkit.passes.editing import replace
from toolkit.passes.reading import arguments, calls, is_same_shape, is_undisturbed, is_used_once, number, value

PRODUCTS = ("matmul", "bmm", "einsum")
_MAX_STEPS = 16


class BiasStep(NamedTuple):
    """What is done to the scores besides scaling.

    "add" adds `operand`. "fill" puts `amount` where `operand` is True, and "keep" where it is False. "view" gives them
    the shape `operand`, and "scale" multiplies by `amount`.
    """

    kind: str
    operand: Any = None
    amount: float = 0.0


class _Product(NamedTuple):
    """`left @ right`, or `left @ right.mT`. `steps` are what the same call then does to it."""

    left: Node
    right: Node
    is_transposed: bool = False
    steps: Sequence[ScalingStep | BiasStep] = ()


@graph_pass(stage="pre_grad")
def fused_attention(graph: Graph) -> int:
    """`softmax(q @ k.mT * scale + bias) @ v` becomes SDPA, or flex attention if the scores have a soft cap."""
    count = 0
    for node, _ in calls(graph, *PRODUCTS):
        if found := written_attention(node):
            replace(node, attention, *found[0], **found[1])
            count += 1
    return count


def written_attention(root: Node) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments of `attention`, if `root` is the second matmul of one."""
    last = _product(root)
    if last is None or last.is_transposed or last.steps or (found := _back_to_softmax(last.left)) is None:
        return None
    parts, softmax_input, dropout = found
    if (before := _back_to_product(softmax_input)) is None:
        return None
    path, steps = before
    parts, first, dtype = parts + path, _product(path[-1]), value(root).dtype
    assert first is not None
    scores = value(path[-1])
    if not all(map(is_used_once, parts)) or scores.dtype != dtype or not keeps_precision(parts, dtype):
        return None
    if not is_same_shape(scores.shape, value(last.left).shape) or not is_undisturbed([*parts, root], at_last=True):
        return None
    if (split := _scaling_and_bias(steps)) is None:
        return None
    scaling, bias = split
    bias, is_causal = _without_constants(bias, root, scores)
    if scaling.cap is not None and not _flex_takes(value(first.left), value(last.right), dtype, bias, dropout):
        return None
    options = {"scaling": tuple(scaling), "is_causal": is_causal, "dropout_p": dropout, "dtype": dtype}
    operands = first.left, first.right, last.right, [*map(tuple, bias)]
    return operands, {**options, "keys_last": not first.is_transposed}


def _product(node: Node) -> _Product | None:
    """A batched product of two float tensors with three or four axes, neither of them broadcast."""
    if call := arguments(node, "matmul", "bmm"):
        found = _Product(call.input, call.other if hasattr(call, "other") else call.mat2)
    elif (call := arguments(node, "baddbmm")) and (steps := _baddbmm_steps(node, call)):
        found = _Product(call.batch1, call.batch2, steps=steps)
    elif node.target is torch.einsum and len(node.args) == 3 and arguments(node, "einsum"):
        equation, left, right = node.args
        letters = re.fullmatch(r"(\w\w?|\.\.\.)(\w)(\w),\1(?:\3(\w)|(\w)\3)->\1\2(\w)", str(equation).replace(" ", ""))
        if not letters or letters[6] != (letters[4] or letters[5]):
            return None
        if len(set(named := (letters[1] + letters[2] + letters[3] + letters[6]).lstrip("."))) != len(named):
            return None
        found = _Product(left, right, is_transposed=bool(letters[5]))  # type: ignore[arg-type]
    else:
        return None
    a, b = value(found.left), value(found.right)
    fits = a.ndim == b.ndim and a.ndim in (3, 4) and a.is_floating_point() and is_same_shape(a.shape[:-2], b.shape[:-2])
    return found if fits and is_same_shape([a.size(-1)], [b.size(-1 if found.is_transposed else -2)]) else None


def _baddbmm_steps(node: Node, call: Any) -> list[ScalingStep | BiasStep]:
    """With a `beta` of zero the input is not read, and may hold anything."""
    alpha, beta = number(call.alpha), number(call.beta)
    if alpha is None or beta is None or not (0 < alpha < math.inf and 0 <= beta < math.inf):
        return []
    if not beta:
        return [ScalingStep(node, alpha)]
    return [ScalingStep(node, alpha / beta), BiasStep("add", call.input), ScalingStep(node, beta)]


def _back_to_softmax(node: Node) -> tuple[list[Node], Node, float] | None:
    """From the attention weights: the nodes back to the softmax, its input, and the rate of dropout."""
    parts: list[Node] = []
    rates: list[float] = []
    while len(parts) < _MAX_STEPS:
        parts.append(node)
        if call := arguments(node, "softmax"):
            is_last = call.dim in (-1, value(node).ndim - 1)
            return (parts, call.input, sum(rates)) if is_last and len(rates) <= 1 else None
        if call := arguments(node, "dropout"):
            if (rate := number(call.p) if call.training else 0.0) is None or rate >= 1:
                return None
            node, rates = call.input, rates + [rate] * (rate > 0)
        elif (step := scaling_step(node)) and step == ScalingStep(step.source):
            node = step.source
        elif viewed := _view_of_batches(node):
            node = viewed[0]
        else:
            break
    return None


def _view_of_batches(node: Node) -> tuple[Node, Any] | None:
    """The source and the new shape of a view that leaves the last two axes alone."""
    if not (call := arguments(node, "view", "reshape")):
        return None
    shape = getattr(call, "size", None) or getattr(call, "shape", None)
    return (
        (call.input, shape) if shape and is_same_shape(value(call.input).shape[-2:], value(node).shape[-2:]) else None
    )


def _back_to_product(node: Node, depth: int = 0) -> tuple[list[Node], list[ScalingStep | BiasStep]] | None:
    """From the scores: the nodes back to a product, and the steps after that product in the order that they run in."""
    if product := _product(node):
        return [node], [*product.steps]
    for source, step in _steps_into(node) if depth < _MAX_STEPS else ():
        if is_used_once(source) and (found := _back_to_product(source, depth + 1)):
            return [node, *found[0]], [*found[1], step]
    return None


def _steps_into(node: Node) -> Sequence[tuple[Node, ScalingStep | BiasStep]]:
    """The ways to read a node as one step on scores, each with the node of those scores."""
    if step := scaling_step(node):
        return [(step.source, step)]
    found: list[tuple[Any, BiasStep]] = []
    if viewed := _view_of_batches(node):
        return [(viewed[0], BiasStep("view", viewed[1]))]
    if (call := arguments(node, "add")) and call.alpha == 1:
        if number(call.other) == 0 and isinstance(value(call.input), Tensor):
            return [(call.input, ScalingStep(call.input))]
        found = [(call.input, BiasStep("add", call.other)), (call.other, BiasStep("add", call.input))]
    elif call := arguments(node, "masked_fill"):
        found = [(call.input, BiasStep("fill", call.mask, _amount(call.value, node)))]
    elif (call := arguments(node, "where")) and hasattr(call, "other"):
        found = [(call.input, BiasStep("keep", call.condition, _amount(call.other, node)))]
        found += [(call.other, BiasStep("fill", call.condition, _amount(call.input, node)))]
    return [
        (source, step)
        for source, step in found
        if isinstance(value(source), Tensor) and isinstance(value(step.operand), Tensor) and source is not step.operand
        if value(step.operand).device == value(node).device and is_same_shape(value(source).shape, value(node).shape)
    ]


def _amount(given: Any, at: Node) -> float:
    """What a node fills with, if that is one number in every call. Else zero, which hides nothing."""
    if not isinstance(value(given), Tensor):
        return number(given) or 0
    data = constant(given, at) if value(given).ndim == 0 else None
    return 0 if data is None else float(data.to(value(at).dtype))


def _scaling_and_bias(steps: list[ScalingStep | BiasStep]) -> tuple[Scaling, list[BiasStep]] | None:
    """The steps as `scaling(scores) + bias`, where the bias is what the second part makes of scores that are zero."""
    bias: list[BiasStep] = []
    for step in steps:
        if isinstance(step, BiasStep):
            bias.append(step)
        elif bias and step.is_tanh:
            return None
        elif bias and step.factor != 1:
            bias.append(BiasStep("scale", amount=step.factor))
    for position, step in enumerate(bias):  # a filled score must be so low that adding to it changes nothing
        factor = math.prod(later.amount for later in bias[position:] if later.kind == "scale")
        if step.kind in ("fill", "keep") and not step.amount * factor <= masks.HIDDEN:
            return None
    scaling = Scaling.of([step for step in steps if isinstance(step, ScalingStep)])
    return scaling and (scaling, bias)


def _without_constants(bias: list[BiasStep], at: Node, scores: Tensor) -> tuple[list[BiasStep], bool]:
    """No bias at all, and whether attention is causal, if the bias is made of constant masks that allow it."""
    patterns = [
        masks.pattern_of(step.operand, at, scores.size(-2), scores.size(-1), hides=step.kind == "fill")
        if step.kind != "scale" and (step.kind != "add" or value(step.operand).is_floating_point())
        else None
        for step in bias
        if step.kind != "view"
    ]
    return (bias, False) if None in patterns else ([], "causal" in patterns)


def _flex_takes(query: Tensor, values: Tensor, dtype: torch.dtype, bias: list[BiasStep], dropout: float) -> bool:
    if query.device.type != "cuda" or dtype == torch.float64 or dropout:
        return False
    learned = any(step.kind == "add" and value(step.operand).requires_grad for step in bias)
    return not learned and all(16 <= int(size) <= 256 for size in (query.size(-1), values.size(-1)))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    steps: list[tuple[Any, ...]],
    *,
    keys_last: bool,
    scaling: tuple[float, float | None],
    is_causal: bool,
    dropout_p: float,
    dtype: torch.dtype,
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention,
) -> Tensor:
    """A row that hides every key with -inf gives NaN, as a softmax does."""
    batches, (scale, cap) = query.shape[:-2], scaling
    key, bias = key.mT if keys_last else key, None
    with torch.autocast(query.device.type, enabled=False):
        query = query.to(dtype)
        if steps:
            bias, shape = _bias([BiasStep(*step) for step in steps], (*query.shape[:-1], key.size(-2)), query)
            if len(shape) > 4:
                bias = bias.expand(shape).reshape(*batches, *shape[-2:])
            else:  # with the heads on an axis of their own, they share one mask
                query, key, value = (t.reshape(*shape[:-2], *t.shape[-2:]) for t in (query, key, value))
            limit = masks.HIDDEN if any(step[0] in ("fill", "keep") for step in steps) else masks.rounding_limit(dtype)
            query, bias, _ = masks.settle_hidden_rows(query, bias, limit, if_empty=math.nan)
            bias = masks.for_fused_kernels(bias, key.size(-2))
        tensors = [t.to(dtype) if t.stride(-1) == 1 else t.to(dtype).contiguous() for t in (query, key, value)]
        query, key, value = (t[(None,) * (4 - t.ndim)] for t in tensors)
        if cap is None:
            result = attend(query, key, value, bias, dropout_p, is_causal, scale=scale)
        else:
            result = flex.soft_capped_attention(query, key, value, bias, is_causal, scale, cap)
    return result.reshape(*batches, *result.shape[-2:])


def _bias(steps: list[BiasStep], shape: Sequence[Any], query: Tensor) -> tuple[Tensor, Sequence[Any]]:
    """With the scores' last shape. It is as small as broadcasting allows, and in the query's dtype if that is exact."""
    is_exact = [step.operand.dtype for step in steps if step.kind == "add"] in ([], [query.dtype])
    is_exact &= all(
        step.kind != "scale" and not -math.inf < step.amount < torch.finfo(query.dtype).min for step in steps
    )
    bias = query.new_zeros((1,) * len(shape), dtype=query.dtype if is_exact else wide(query.dtype))
    for kind, operand, amount in steps:
        if kind == "view":
            viewed = bias.expand(shape).reshape(operand)
            bias, shape = bias.reshape((1,) * viewed.ndim) if bias.numel() == 1 else viewed, viewed.shape
        elif kind == "scale":
            bias = bias * amount
        elif kind == "add":
            bias = bias + operand
        else:
            bias = torch.where(operand, amount, bias) if kind == "fill" else torch.where(operand, bias, amount)
    return bias, shape
