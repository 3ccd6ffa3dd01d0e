"""New inputs that resemble the user's example: other sizes and layouts, the same ranges, indices that stay valid."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit._seam.tensors import leaves, tensors_in, with_tensors

Sizes = Mapping[int, int]  # a size in the example -> the size that takes its place; equal sizes change together
MX_CODES = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)  # floats that are drawn and compared as bytes


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        return with_tensors(self, tensors)

    def pass_to(self, fn: Any) -> Any:
        return fn(*self.args, **self.kwargs)


class ExampleInputs:
    """An int32 or int64 tensor counts as offsets if it ascends from 0, else as indices into any axis long enough."""

    def __init__(self, call: Arguments, requires_grad: bool = False) -> None:
        self.call, self.tensors, self.requires_grad = call, call.tensors, requires_grad
        self.offsets = {i for i in range(len(self.tensors)) if _is_offsets(self.tensors, i)}
        plain = {size for i, tensor in enumerate(self.tensors) if i not in self.offsets for size in tensor.shape}
        # Offsets have one entry more than there are rows, and some other tensor may have those rows.
        self.extra = [int(i in self.offsets and len(t) - 1 in plain) for i, t in enumerate(self.tensors)]
        sizes = (size - extra for t, extra in zip(self.tensors, self.extra, strict=True) for size in t.shape)
        self.sizes = [size for size in dict.fromkeys(sizes) if size > 1]

    def shapes(self, sizes: Sizes) -> list[list[int]]:
        shapes = []
        for i, (tensor, extra) in enumerate(zip(self.tensors, self.extra, strict=True)):
            more = int(i in self.offsets)
            shapes.append([sizes[n - extra] + more if n - extra in sizes else n for n in tensor.shape])
        return shapes

    def resized(self, sizes: Sizes, generator: torch.Generator, starts: Sizes | None = None) -> Arguments:
        """Fresh values, or with `starts`, the example's own from those positions on."""
        tensors = []
        for i, (tensor, shape) in enumerate(zip(self.tensors, self.shapes(sizes), strict=True)):
            if i in self.offsets:
                tensors.append(_offsets(shape[0], self._greatest(i, sizes), generator).to(tensor.dtype))
                continue
            if starts is None:
                fresh = _values(tensor, shape, generator)
            else:
                first = [starts.get(n, 0) for n in tensor.shape]
                fresh = tensor[tuple(slice(at, at + n) for at, n in zip(first, shape, strict=True))]
            if is_index(tensor) and fresh.numel() and (room := self._room(i, sizes)) is not None:
                fresh = torch.where(fresh < 0, -1 - (-1 - fresh) % max(room, 1), fresh % max(room, 1))
            tensors.append(fresh.clone(memory_format=torch.contiguous_format))
        return self.call.with_tensors(tensors)

    def _axes(self, i: int) -> list[int]:
        return [n for j, t in enumerate(self.tensors) if j != i and j not in self.offsets for n in t.shape]

    def _room(self, i: int, sizes: Sizes) -> int | None:
        """How many values tensor `i` may take, whichever axis it turns out to index. None if it can index none."""
        if not self.tensors[i].numel():
            return min((sizes.get(n, n) for n in self._axes(i)), default=None)
        reach = max(int(self.tensors[i].max()), -1 - int(self.tensors[i].min()))
        return min((sizes.get(n, n) + (n == reach) for n in self._axes(i) if n >= reach), default=None)

    def _greatest(self, i: int, sizes: Sizes) -> int:
        """The last offset. Where it was an axis's size it stays that axis's size."""
        last = int(self.tensors[i][-1])
        if last in self._axes(i):
            return sizes.get(last, last)
        numbers = [leaf for leaf in leaves(self.call) if type(leaf) is int]
        room = self._room(i, sizes)
        return last if room is None or last in numbers else max(min(room - 1, last), 0)


def plain(call: Arguments, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Arguments:
    """Contiguous copies, so that the reference cannot share a fault that depends on the layout."""
    tensors = [change(t) if t.is_floating_point() and t.dtype not in MX_CODES else t for t in call.tensors]
    return call.with_tensors([t.detach().clone(memory_format=torch.contiguous_format) for t in tensors])


def is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _is_offsets(tensors: list[Tensor], i: int) -> bool:
    tensor, axes = tensors[i], {size for j, other in enumerate(tensors) if j != i for size in other.shape}
    if not (axes and is_index(tensor) and tensor.ndim == 1 and len(tensor) > 1):
        return False
    # An arange beside a tensor of its own length is an operand.
    paired = len(tensor) in axes and len(tensor) - 1 not in axes and int(tensor[-1]) not in axes
    return bool(tensor[0] == 0 and tensor.diff().min() >= 0) and not paired


def _offsets(count: int, last: int, generator: torch.Generator) -> Tensor:
    offsets = torch.randint(last + 1, (count,), generator=generator).sort().values
    offsets[-1], offsets[0] = last, 0
    if count > 3:
        offsets[2] = offsets[1]  # an empty row
    return offsets


def _values(like: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Drawn from the range of `like`, so that they stay in the op's domain."""
    if like.is_complex():
        return torch.view_as_complex(_values(torch.view_as_real(like.resolve_conj()), [*shape, 2], generator))
    if not like.is_floating_point() or like.dtype in MX_CODES:
        pool = like.flatten() if like.numel() else like.new_zeros(1)
        bits = pool.view(getattr(torch, f"int{8 * like.itemsize}"))  # unsigned types cannot be indexed
        count = torch.Size(shape).numel()
        # Each of the example's elements is used once before any is used twice, so distinct indices stay distinct.
        order = torch.randperm(max(count, len(pool)), generator=generator)[:count] % len(pool)
        return bits[order].view(like.dtype).reshape(shape)
    pool = like.flatten()[:: like.numel() // 4096 | 1].double()
    pool = pool[pool.isfinite()].sort().values
    if len(pool.unique()) < 2:  # a constant would hide a wrong index
        centre = float(pool[0]) if len(pool) else 0.0
        pool = torch.tensor([centre / 2, centre] if centre else [-1.0, 1.0], dtype=torch.float64)
    elif len(pool.unique()) < 16:
        pool = pool.unique()
    position = torch.rand(tuple(shape), generator=generator, dtype=torch.float64) * (len(pool) - 1)
    below = position.long().clamp(max=len(pool) - 2)
    return (pool[below] + (pool[below + 1] - pool[below]) * (position - below)).to(like.dtype)


def with_layout(tensor: Tensor, stride: Sequence[int], offset: int = 0) -> Tensor:
    """A copy with these strides. The gaps, and a margin behind it, hold NaN or -1, so that a stray read shows."""
    span = offset + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, stride, strict=True))
    filler = 1 if tensor.dtype == torch.bool else 255
    storage = torch.full(((max(span, offset) + 16) * tensor.itemsize,), filler, dtype=torch.uint8)
    result = torch.empty(0, dtype=tensor.dtype).set_(storage.untyped_storage(), offset, tensor.shape, tuple(stride))
    once = tuple(slice(1 if step == 0 else None) for step in stride)
    result[once].copy_(tensor[once])
    return result


def copied(tensor: Tensor) -> Tensor:
    """A CPU copy with the same strides and the same alignment."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return with_layout(tensor.cpu(), tensor.stride(), int(tensor.storage_offset()) % 64)


def _dense(shape: Sequence[int], order: Sequence[int], step: int = 1, padding: int = 0) -> list[int]:
    strides = [0] * len(shape)
    for axis in order:
        strides[axis], step = step, step * max(shape[axis], 1) + padding
    return strides


def like(tensor: Tensor, model: Tensor) -> Tensor:
    """A copy with the order of axes and the alignment of `model`."""
    order = sorted(range(model.ndim), key=lambda axis: (model.stride(axis), -axis))
    return with_layout(tensor, _dense(tensor.shape, order), int(model.storage_offset()))


def laid_out(tensor: Tensor, layout: str, position: int) -> Tensor:
    """`position` counts the tensors of the call."""
    inward = list(reversed(range(tensor.ndim)))
    match layout:
        case "transposed":
            return with_layout(tensor, _dense(tensor.shape, inward[::-1]))
        case "mixed layouts" if position == 0:
            return with_layout(tensor, _dense(tensor.shape, inward[::-1]))
        case "channels last" if tensor.ndim > 2:
            return with_layout(tensor, _dense(tensor.shape, [1, *inward[:-2], 0]))
        case "strided":
            return with_layout(tensor, _dense(tensor.shape, inward, step=2, padding=3))
        case "expanded" if tensor.ndim and tensor.is_floating_point():
            return with_layout(tensor, [0, *_dense(tensor.shape, inward)[1:]])
    return with_layout(tensor, _dense(tensor.shape, inward), offset=int(layout == "misaligned"))


def dtype_name(dtype: torch.dtype) -> str:
    short = str(dtype).removeprefix("torch.")
    return short.replace("bfloat", "bf").replace("float", "f").replace("uint", "u").replace("int", "i")


def summary(call: Arguments) -> str:
    """For example "f32[3, 37], i64[4]"."""
    return ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in call.tensors)


def spelled_out(call: Arguments) -> tuple[str, ...]:
    """Each argument on a line, with its values where they are few."""

    def text(value: Any) -> str:
        if not isinstance(value, Tensor):
            return f"{value!r:.200}"
        layout = f", strides {value.stride()}" * (not value.is_contiguous())
        layout += f", storage offset {value.storage_offset()}" * bool(value.storage_offset())
        head = f"{dtype_name(value.dtype)}{list(value.shape)}{layout}"
        return f"{head}: {_numbers(value.tolist())}" if value.numel() <= 32 else head

    return (*map(text, call.args), *(f"{name}={text(value)}" for name, value in call.kwargs.items()))


def _numbers(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_numbers, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
