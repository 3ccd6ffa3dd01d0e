"""scaled_dot_product_attention for a GPU that is absent.

torch picks the backend in C++, from the real device. These are its conditions (sdp_utils.cpp) for dense tensors.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from toolkit._seam import profiling
from toolkit._seam.dynamo import fake_tensors
from toolkit._seam.fake_gpu import dispatch
from toolkit.compiler.fake_gpu import guesses
from toolkit.records.kernel import Place
from toolkit.records.target import Target
from toolkit.user_code import frames_of, module_of, place_of

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_IS_ENABLED = {
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}
_CUDNN, _FLASH, _EFFICIENT, _MATH = _IS_ENABLED
_FUSED = {_CUDNN: "cuDNN", _FLASH: "flash", _EFFICIENT: "efficient"}
_CUDNN_FIRST, _CUDNN_LAST = [3, 1, 2, 0], [1, 2, 0, 3]  # torch's default priorities
_TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
_CUDNN_MASKS_ARE_FINITE = _TORCH < (2, 12)


def choose_as(target: Target, cudnn_version: int) -> None:
    """Trace attention as it would be dispatched on `target`."""
    priority = dispatch.attention_priority()
    if priority[:4] in (_CUDNN_FIRST, _CUDNN_LAST):  # else the user has set one
        has_fast_cudnn = not target.is_amd and target.capability in ((9, 0), (10, 0), (10, 3)) and cudnn_version > 91500
        wanted = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
        priority = _CUDNN_FIRST if has_fast_cudnn and wanted else _CUDNN_LAST

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        call = query, key, value, attn_mask, dropout_p, is_causal
        if not query.dtype == key.dtype == value.dtype:
            raise RuntimeError(f"Attention needs one dtype, not {query.dtype}, {key.dtype} and {value.dtype}.")
        if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise RuntimeError(f"An attention mask must be bool, float32 or {query.dtype}, not {attn_mask.dtype}.")
        backend = backend_for(target, *call, enable_gqa)
        if target.is_amd or target.capability != (9, 0) or _TORCH != (2, 11):
            guesses.announce(f"attention uses {backend.name}, by rules that were checked on sm_90 and torch 2.11 only")
        return _run(backend, *call, scale, enable_gqa)

    dispatch.replace_cuda_attention(attend, priority)


def backend_for(
    target: Target, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, gqa: bool
) -> SDPBackend:
    """The first backend, in torch's order of priority, that is enabled and takes these arguments."""
    for backend in map(SDPBackend, dispatch.attention_priority()):
        if backend in _IS_ENABLED and not any(_obstacles(backend, target, q, k, v, mask, dropout, causal, gqa)):
            return backend
    raise RuntimeError("No available kernel: none of the enabled attention backends takes these arguments.")


def obstacles_in(captured: fx.Graph, target: Target) -> dict[tuple[str, Place | None], str]:
    """By module and line: what keeps a call of scaled_dot_product_attention from each fused backend, in words."""
    found = {}
    for node in captured.nodes:
        if node.target is torch.nn.functional.scaled_dot_product_attention:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: n.meta.get("example_value"))
            given = dispatch.named_arguments(aten.scaled_dot_product_attention.default, args, dict(kwargs))
            # Autocast has its turn first, so the result's dtype is the one that attention gets.
            dtype = node.meta["example_value"].dtype
            q, k, v = (_example(given[name], dtype) for name in ("query", "key", "value"))
            mask = None if given.get("attn_mask") is None else _example(given["attn_mask"], dtype)
            options = mask, given.get("dropout_p", 0), given.get("is_causal", False), given.get("enable_gqa", False)
            backends = defaultdict(list)
            for backend, name in _FUSED.items():
                backends[next(_obstacles(backend, target, q, k, v, *options), "")].append(name)
            reasons = (f"{' and '.join(names)}: {reason}" for reason, names in backends.items() if reason)
            found[module_of(node), place_of(frames_of(node))] = "; ".join(reasons)
    return found


def _example(fake: Tensor, dtype: torch.dtype) -> Tensor:
    """The same layout in plain numbers, since a question about a symbolic size would add a guard."""
    size, stride = ([fake_tensors.hint(n) or 0 for n in part] for part in (fake.shape, fake.stride()))
    with profiling.without_modes():
        return torch.empty_strided(size, stride, dtype=dtype, device="meta", requires_grad=fake.requires_grad)


def _obstacles(backend: SDPBackend, target: Target, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Iterator[str]:
    """Only the first is sure to make sense."""
    mask, dropout, causal, gqa = options
    if not _IS_ENABLED[backend]():
        yield "it is switched off"
    if backend == _MATH:
        return
    if not q.ndim == k.ndim == v.ndim == 4 or q.size(2) == 0 or k.size(2) == 0:
        yield "query, key and value must have four dimensions, none empty"
    if not q.size(0) == k.size(0) == v.size(0):
        yield "query, key and value differ in their batch size"
    if any(t.stride(-1) != 1 for t in (q, k, v)):
        yield "the last stride of query, key or value is not 1"
    if gqa and backend != _EFFICIENT:
        if q.size(1) % k.size(1) or q.size(1) % v.size(1) or (backend == _FLASH and k.size(1) != v.size(1)):
            yield "the heads of key and value do not divide those of the query"
    elif not q.size(1) == k.size(1) == v.size(1):
        yield "query, key and value differ in their number of heads"
    if q.dtype not in (*_HALVES, torch.float32) or (q.dtype not in _HALVES and backend != _EFFICIENT):
        yield f"the dtype is {q.dtype}"
    if mask is not None and backend == _FLASH:
        yield "there is a mask"
    if mask is not None and mask.stride(-1) != 1:
        yield f"the mask's last stride is {mask.stride(-1)}, not 1"
    if backend != _EFFICIENT and (target.capability < (8, 0) or (target.is_amd and backend == _CUDNN)):
        yield "it does not run on this GPU"
    if not _takes_heads(backend, target, q, v, dropout, any(t.requires_grad for t in (q, k, v))):
        yield f"heads of {q.size(3)}{f' and {v.size(3)}' if v.size(3) != q.size(3) else ''} values are not supported"
    if backend == _FLASH and causal and q.size(2) != k.size(2):
        yield "is_causal needs as many queries as keys"
    if backend != _CUDNN:
        return
    if mask is not None and (mask.requires_grad or mask.ndim not in (2, 4)):
        yield "the mask needs a gradient" if mask.requires_grad else "the mask must have two or four dimensions"
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        yield "deterministic algorithms are on"
    if k.size(2) == 1 or (dropout and q.size(2) == 1):
        yield "there is only one query or key"


def _takes_heads(backend: SDPBackend, target: Target, q: Tensor, v: Tensor, dropout: float, needs_grad: bool) -> bool:
    dim, value_dim = q.size(3), v.size(3)
    if backend == _EFFICIENT:
        unit = 8 if q.dtype in _HALVES else 4
        return dim % unit == 0 and value_dim % unit == 0 and (not target.is_amd or dim == value_dim)
    if backend == _FLASH:
        little_shared_memory = not target.is_amd and target.arch in (86, 89, 120, 121)
        if needs_grad and torch.is_grad_enabled() and little_shared_memory and dim > 192 and (dim <= 224 or dropout):
            return False
        return dim == value_dim and dim <= (512 if target.is_amd else 256)
    limit = 256 if target.arch == 90 else 192 if target.capability[0] == 10 and (dim, value_dim) == (192, 128) else 128
    return max(dim, value_dim) <= limit and dim % 8 == 0 and value_dim % 8 == 0


def _run(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    mask, dropout, causal, scale, gqa = options
    if mask is not None and mask.dtype == torch.bool:
        hidden = -65504.0 if backend == _CUDNN and _CUDNN_MASKS_ARE_FINITE else -math.inf
        mask = torch.where(mask, 0.0, torch.scalar_tensor(hidden, dtype=q.dtype, device=mask.device))
    training = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    if backend == _MATH:
        call = q, k, v, mask, dropout, causal, None
        return aten._scaled_dot_product_attention_math(*call, scale=scale, enable_gqa=gqa)[0]
    if backend == _CUDNN:
        return aten._scaled_dot_product_cudnn_attention(q, k, v, mask, training, dropout, causal, False, scale=scale)[0]
    if backend == _FLASH:
        dim = q.size(3)
        scale = 1 / math.sqrt(dim) if scale is None else scale
        if dim % 8:
            q, k, v = (aten.pad(t, [0, 8 - dim % 8]) for t in (q, k, v))
        out = aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, False, scale=float(scale))[0]
        return aten.slice(out, -1, 0, dim) if dim % 8 else out
    if mask is not None:
        if not all(isinstance(stride, int) and stride % 8 == 0 for stride in mask.stride()[:-1]):
            width = mask.size(-1)
            mask = aten.slice(aten.pad(mask, [0, 8 - width % 8]), -1, 0, width)
        mask = mask.expand(*q.shape[:3], k.size(2))
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, training, dropout, causal, scale=scale)[0]
