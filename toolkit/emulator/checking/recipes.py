"""The cases that a check tries, as recipes for inputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from toolkit.emulator.checking import examples
from toolkit.emulator.checking.examples import Arguments, ExampleInputs, Sizes

KINDS = ("dtypes", "sizes", "broadcast", "layouts", "dynamic", "fused", "gradients")
LARGE = 1 << 16
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_ODD = (3, 5, 7, 11, 13)
_GROWING_SIZES = (67, 257, 1031, 4099, 16411, 65537)


@dataclass(frozen=True)
class CaseRecipe:
    """The first of `sizes` that the reference accepts is used. The size `grows` increases until the case is large."""

    name: str
    kind: str
    sizes: tuple[Sizes, ...] = ()
    grows: int | None = None
    floats: torch.dtype | None = None
    integers: torch.dtype | None = None
    layout: str = "contiguous"
    broadcast: str | None = None
    keeps_values: bool = False  # the inputs are the example's own

    def steps(self, sizes: Sizes) -> list[Sizes]:
        return [sizes] if self.grows is None else [{**sizes, self.grows: size} for size in _GROWING_SIZES]

    def finish(self, call: Arguments) -> Arguments:
        """From contiguous tensors of the right sizes to the case's inputs."""
        tensors = _broadcasting(call.tensors, self.broadcast) if self.broadcast else call.tensors
        for i, tensor in enumerate(tensors):
            dtype = self.floats if tensor.dtype in _FLOATS else self.integers if examples.is_index(tensor) else None
            tensors[i] = examples.laid_out(tensor.to(dtype or tensor.dtype), self.layout, i)
        return call.with_tensors(tensors)


def _operands(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The first two tensors that could broadcast against each other."""
    found = [i for i, tensor in enumerate(tensors) if tensor.ndim]
    pairs = ([i, j] for i in found for j in found if i < j and tensors[i].shape[-1] == tensors[j].shape[-1])
    return next(pairs, [])


def _broadcasting(tensors: list[torch.Tensor], which: str) -> list[torch.Tensor]:
    """One operand gets a last axis of 1, and the other loses its first axis."""
    narrow, short = _operands(tensors)[:: 1 if which == "first" else -1]
    tensors[narrow] = tensors[narrow][..., :1]
    if tensors[short].ndim > 1 and len(tensors[short]):
        tensors[short] = tensors[short][0]
    return tensors


def _some_of(wanted: Sizes) -> tuple[Sizes, ...]:
    """All of these changes, and for an op that insists on some of its sizes, all but one, then each alone."""
    fewer = [{k: v for k, v in wanted.items() if k != kept} for kept in reversed(list(wanted))]
    choices = [wanted, *fewer, *({k: v} for k, v in wanted.items())]
    return tuple(choice for i, choice in enumerate(choices) if choice and choice not in choices[:i])


def recipes(example: ExampleInputs, kinds: Sequence[str], dtypes: Sequence[torch.dtype] | None) -> list[CaseRecipe]:
    """The example itself, then its variations."""
    variations = [recipe for recipe in _variations(example, dtypes) if recipe.kind in kinds]
    return [CaseRecipe("example", "example", keeps_values=True), *variations]


def _variations(example: ExampleInputs, dtypes: Sequence[torch.dtype] | None) -> Iterator[CaseRecipe]:
    tensors, sizes = example.tensors, example.sizes
    widest = max(tensors, key=lambda tensor: (tensor.is_floating_point(), tensor.numel()))
    ends = [n for n in widest.shape if n in sizes] or sizes
    first, last = (ends[0], ends[-1]) if ends else (1, 1)
    odd = {n: 37 if n == last else _ODD[i % len(_ODD)] for i, n in enumerate(sizes)}
    small = max(math.prod(shape) for shape in example.shapes({})) <= LARGE
    usual: tuple[Sizes, ...] = ({},) if small else (*_some_of(odd), {})
    base = CaseRecipe("", "", usual)

    own = {tensor.dtype for tensor in tensors if tensor.dtype in _FLOATS}
    for dtype in _FLOATS if dtypes is None else dtypes:
        if dtype.is_floating_point and own and own != {dtype}:
            yield replace(base, name=str(dtype).removeprefix("torch."), kind="dtypes", floats=dtype)
    indices = {tensor.dtype for tensor in tensors if examples.is_index(tensor)}
    for dtype in (torch.int32, torch.int64) if dtypes is None else dtypes:
        if not dtype.is_floating_point and indices and indices != {dtype}:
            yield replace(base, name=str(dtype).removeprefix("torch."), kind="dtypes", integers=dtype)

    axes = {"": first} if len(sizes) == 1 else {", first axis": first, ", last axis": last}
    if len(sizes) > 1 and first == last:
        axes = {"": first, ", other axis": next(n for n in sizes if n != first)}
    if sizes:
        for where, n in axes.items():
            yield CaseRecipe(f"size 0{where}", "sizes", tuple({**other, n: 0} for other in usual))
        yield CaseRecipe("size 1", "sizes", _some_of(dict.fromkeys(sizes, 1)))
        yield CaseRecipe("odd sizes", "sizes", _some_of(odd))
        for where, n in axes.items():
            yield CaseRecipe(f"large{where}", "sizes", ({**odd, last: 9}, {}), grows=n)

    for which in ("first", "second") if _operands(tensors) else ():
        yield replace(base, name=f"broadcast {which}", kind="broadcast", broadcast=which)

    rank = max(tensor.ndim for tensor in tensors)
    layouts = {"transposed": rank > 1, "mixed layouts": tensors[0].ndim > 1 and sum(t.ndim > 1 for t in tensors) > 1}
    layouts |= {"channels last": rank > 2, "strided": rank > 0, "expanded": bool(rank and own), "misaligned": True}
    yield from (replace(base, name=name, kind="layouts", layout=name) for name, fits in layouts.items() if fits)

    if sizes:
        yield CaseRecipe("dynamic shapes", "dynamic", (*_some_of(odd), {}))
        yield CaseRecipe("dynamic shapes, resized", "dynamic", (*_some_of({n: 2 * m + 6 for n, m in odd.items()}), {}))
    yield replace(base, name="alone", kind="fused")
    yield replace(base, name="fused", kind="fused")
    if own:
        yield replace(base, name="gradient", kind="gradients")
        yield CaseRecipe("gradient, example", "gradients", ({},), keeps_values=True)
        if _operands(tensors):
            yield replace(base, name="gradient, broadcast", kind="gradients", broadcast="first")
