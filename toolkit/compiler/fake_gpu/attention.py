"""scaled_dot_product_attention for a GPU that is absent.

torch picks the backend in C++, from the real device. These are its conditions (sdp_utils.cpp) for dense tensors.
"""

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from toolkit._seam.fake_gpu import dispatch
from toolkit.compiler.fake_gpu import guesses
from toolkit.records.target import Target

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_IS_ENABLED = {
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}
_CUDNN, _FLASH, _EFFICIENT, _MATH = _IS_ENABLED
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
        if (
            backend in _IS_ENABLED
            and _IS_ENABLED[backend]()
            and _takes(backend, target, q, k, v, mask, dropout, causal, gqa)
        ):
            return backend
    raise RuntimeError("No available kernel: none of the enabled attention backends takes these arguments.")


def _takes(backend: SDPBackend, target: Target, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> bool:
    mask, dropout, causal, gqa = options
    if backend == _MATH:
        return True
    if not q.ndim == k.ndim == v.ndim == 4 or q.size(2) == 0 or k.size(2) == 0:
        return False
    if not q.size(0) == k.size(0) == v.size(0) or any(t.stride(-1) != 1 for t in (q, k, v)):
        return False
    if gqa and backend != _EFFICIENT:
        if q.size(1) % k.size(1) or q.size(1) % v.size(1) or (backend == _FLASH and k.size(1) != v.size(1)):
            return False
    elif not q.size(1) == k.size(1) == v.size(1):
        return False
    dim, value_dim = q.size(3), v.size(3)
    training = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    if backend == _EFFICIENT:
        unit = 8 if q.dtype in _HALVES else 4
        if q.dtype not in (*_HALVES, torch.float32) or (mask is not None and mask.stride(-1) != 1):
            return False
        return dim % unit == 0 and value_dim % unit == 0 and (not target.is_amd or dim == value_dim)
    if q.dtype not in _HALVES or target.capability < (8, 0):
        return False
    if backend == _FLASH:
        little_shared_memory = not target.is_amd and target.arch in (86, 89, 120, 121)
        if training and little_shared_memory and dim > 192 and (dim <= 224 or dropout > 0):
            return False
        fits = dim == value_dim and dim <= (512 if target.is_amd else 256)
        return mask is None and fits and not (causal and q.size(2) != k.size(2))
    if target.is_amd or (mask is not None and not _cudnn_takes_mask(mask)):
        return False
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    limit = 256 if target.arch == 90 else 192 if target.capability[0] == 10 and (dim, value_dim) == (192, 128) else 128
    if dim > limit or value_dim > limit or dim % 8 or value_dim % 8:
        return False
    return k.size(2) != 1 and not (dropout and q.size(2) == 1)


def _cudnn_takes_mask(mask: Tensor) -> bool:
    return not mask.requires_grad and mask.ndim in (2, 4) and mask.stride(-1) == 1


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
