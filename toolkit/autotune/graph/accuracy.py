"""Holding what a pass puts in to the accuracy rule: outputs and gradients, against the original in float64."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from toolkit import memory
from toolkit._seam.profiling import OpHook, without_modes
from toolkit.numerics import closeness
from toolkit.numerics.distances import relative_difference
from toolkit.passes.builtin.block_attention import attend_in_blocks
from toolkit.passes.subgraphs import InputSource, ReplacedSubgraph, TensorSpec

Form = Callable[..., Sequence[Tensor]]
RealInput = Callable[[str, TensorSpec], Tensor | None]
_SPREAD = 0.5  # of random floats: a product of two rows then leaves a softmax unsaturated
_LARGE_BYTES = 32 << 20
_NOISE = 0.25
# Where each takes its rate of dropout: the position, and the keyword.
_RATES: dict[Any, tuple[int, str]] = {
    F.scaled_dot_product_attention: (4, "dropout_p"),
    attend_in_blocks: (4, "dropout_p"),
    F.dropout: (1, "p"),
    torch.dropout: (1, "p"),
}


@dataclass(frozen=True)
class SubgraphErrors:
    """The largest relative errors after and before the pass. Against the original itself, the latter is None."""

    error: float
    own_error: float | None
    reference: str
    passed: bool


def inputs_of(subgraph: ReplacedSubgraph, source: InputSource, real: RealInput, positive: bool = False) -> list[Tensor]:
    """Weights and the graph's own inputs are real. Other floats are random, and the same each time."""
    leaves = []
    for place, (name, spec) in enumerate(source.leaves):
        given = real(name, spec)
        leaves.append(
            _random(spec, place, positive) if given is None else given if given.nbytes > _LARGE_BYTES else given.clone()
        )
    with _same_numbers(subgraph):
        values = source.program(*leaves)
    return [_laid_out(value.detach(), spec) for value, spec in zip(values, subgraph.inputs, strict=True)]


def safe_from_writes(subgraph: ReplacedSubgraph, inputs: list[Tensor]) -> list[Tensor]:
    """Copies, if the subgraph works in place: a large input may be one of the user's own weights."""
    if not subgraph.writes:
        return inputs
    return [each if each.requires_grad else _laid_out(each, TensorSpec.of(each), copy=True) for each in inputs]


def _random(spec: TensorSpec, seed: int, positive: bool = False) -> Tensor:
    """An integer may be an index, and only zero is sure to be one."""
    shape, generator = memory.distinct_shape(spec.shape, spec.stride), torch.Generator(spec.device).manual_seed(seed)
    if spec.dtype == torch.bool:
        values = torch.empty(shape, dtype=spec.dtype, device=spec.device).bernoulli_(0.8, generator=generator)
    elif spec.dtype.is_floating_point:
        dtype = spec.dtype if spec.dtype.itemsize > 1 else torch.float16
        values = torch.empty(shape, dtype=dtype, device=spec.device).normal_(0, _SPREAD, generator=generator)
        values = (values.abs_() if positive else values).to(spec.dtype)
    else:
        values = torch.zeros(shape, dtype=spec.dtype, device=spec.device)
    return _laid_out(values.expand(spec.shape), spec).detach()


def _laid_out(values: Tensor, spec: TensorSpec, copy: bool = False) -> Tensor:
    if copy or (values.stride(), values.dtype) != (spec.stride, spec.dtype):
        shape = memory.distinct_shape(spec.shape, spec.stride)
        raw = torch.empty_strided(shape, spec.stride, dtype=spec.dtype, device=spec.device)
        values = raw.copy_(values[tuple(map(slice, shape))]).as_strided(spec.shape, spec.stride)
    return values.detach().requires_grad_(spec.requires_grad)


class ForwardAndBackward:
    """A form of a subgraph, forward and backward. Gradients start from the same random values in every form."""

    def __init__(self, form: Form, inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype] = ()) -> None:
        self._form, self._inputs, self._dtypes = form, inputs, dtypes
        self._seeds: list[Tensor] = []

    def __call__(self) -> list[Tensor | None]:
        outputs = self._form(*self._inputs)
        ends = {place: output for place, output in enumerate(outputs) if output.requires_grad}
        leaves = [tensor for tensor in self._inputs if tensor.requires_grad]
        if not (ends and leaves):
            return [*outputs, *[None] * len(leaves)]
        for place, end in () if self._seeds else ends.items():
            dtype = self._dtypes[place] if self._dtypes else end.dtype
            spec = TensorSpec(
                tuple(end.shape), torch.empty(end.shape, device="meta").stride(), dtype, end.device, False
            )
            with without_modes():  # in a wider type, the generator would give other numbers
                self._seeds.append(torch.empty_like(end).copy_(_random(spec, 1000 + place)))
        gradients = torch.autograd.grad([*ends.values()], leaves, self._seeds, allow_unused=True)
        return [*(output.detach() for output in outputs), *gradients]


class _NoDropout(TorchFunctionMode):
    """Fused attention draws other numbers than the ops that it replaces."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place, name = _RATES.get(function, (None, ""))
        if place is not None and len(args) > place:
            args = (*args[:place], 0.0, *args[place + 1 :])
        elif place is not None:
            kwargs = {**(kwargs or {}), name: 0.0}
        return function(*args, **(kwargs or {}))


def _gpus(subgraph: ReplacedSubgraph) -> list[torch.device]:
    return list({spec.device for spec in subgraph.inputs if spec.device.type == "cuda"})


def _same_numbers(subgraph: ReplacedSubgraph) -> Any:
    return torch.random.fork_rng(_gpus(subgraph), device_type="cuda")


def check(subgraph: ReplacedSubgraph, compiled: Sequence[Form] | None, real: RealInput, slack: float) -> SubgraphErrors:
    """`compiled` are the subgraph before and after. Where they draw random numbers, or are None, both run eagerly."""
    verdict = _check(subgraph, compiled, partial(inputs_of, subgraph, subgraph.source, real), slack)
    if not verdict.passed and len(subgraph.wider.program.calls) > len(subgraph.source.program.calls):
        with contextlib.suppress(Exception):  # the first verdict then stands
            return _check(subgraph, compiled, partial(inputs_of, subgraph, subgraph.wider, real), slack)
    return verdict


def _check(
    subgraph: ReplacedSubgraph, compiled: Sequence[Form] | None, make_inputs: Callable[..., list[Tensor]], slack: float
) -> SubgraphErrors:
    def results(form: Form, mode: Any = None, dtypes: Sequence[torch.dtype] = (), wide: Any = None) -> list[Any]:
        given = inputs if wide is None else [_widened(tensor, wide) for tensor in inputs]
        given = safe_from_writes(subgraph, given)
        with _same_numbers(subgraph), mode or contextlib.nullcontext(), _NoDropout():
            found = ForwardAndBackward(form, given, dtypes)()
        return found if wide else [t if t is None else memory.stash(t, t.nbytes > _LARGE_BYTES) for t in found]

    inputs, distance = make_inputs(), partial(_distance, next(iter(_gpus(subgraph)), None))
    is_compiled = compiled and _is_repeatable(compiled, safe_from_writes(subgraph, inputs))
    forms = compiled if compiled and is_compiled else (subgraph.before, subgraph.after)
    before = results(forms[0])
    if any(each is not None and each.isnan().any() for each in before):  # a variance, or a logarithm's argument
        inputs = make_inputs(True)
        before = results(forms[0])
    after, dtypes = results(forms[1]), [each.dtype for each in before if each is not None]
    for wide in (torch.float64, torch.float32)[: 2 if subgraph.narrowest.itemsize < 4 else 1]:
        try:
            exact = results(partial(subgraph.before, autocast=False), _computing_in(wide), dtypes, wide)
        except Exception:  # the GPU has no room, or an op has no kernel for this type
            continue
        pairs = [(distance(a, e), distance(b, e)) for a, b, e in zip(after, before, exact, strict=True)]
        del exact
        if not all(own < _NOISE for _, own in pairs[: len(subgraph.before.outputs)]):
            continue  # in a wider type the original means something else, as where it rounds on purpose
        # Of a gradient that is zero but for rounding, only the order of magnitude says anything.
        passed = all(error <= 8 * own for error, own in pairs if own >= _NOISE)
        pairs = [(error, own) for error, own in pairs if own < _NOISE or not passed]
        passed &= all(error <= closeness.allowed_for_pass(subgraph.narrowest, own, slack) for error, own in pairs)
        return SubgraphErrors(
            max(e for e, _ in pairs), max(o for _, o in pairs), str(wide).removeprefix("torch."), passed
        )
    error = max(map(distance, after, before), default=0.0)
    return SubgraphErrors(
        error, None, "the original", error <= 2 * closeness.allowed_for_pass(subgraph.narrowest, 0, slack)
    )


def _is_repeatable(forms: Sequence[Form], inputs: Sequence[Tensor]) -> bool:
    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state(t.device) for t in inputs[:1] if t.is_cuda)]

    before = states()
    for form in forms:
        form(*inputs)
    return all(map(torch.equal, before, states()))


def _widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_narrower = tensor.is_floating_point() and tensor.itemsize < dtype.itemsize
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) if is_narrower else tensor


def _computing_in(dtype: torch.dtype) -> OpHook:
    """Every op that is asked for a narrower float type gives this one."""

    def widen(each: Any) -> Any:
        is_narrower = isinstance(each, torch.dtype) and each.is_floating_point and each.itemsize < dtype.itemsize
        return dtype if is_narrower else each

    return OpHook(lambda op, args, kwargs: op(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()}))


def _distance(device: torch.device | None, got: Tensor | None, expected: Tensor | None) -> float:
    """A gradient that is not there is zero."""
    if got is None or expected is None:
        other = expected if got is None else got
        return float("inf") if other is not None and other.any() else 0.0
    return relative_difference([got], [expected], device=device)
