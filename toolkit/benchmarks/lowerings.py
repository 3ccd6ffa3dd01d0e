"""What custom lowerings gain over stock torch.compile, and what they cost beside Inductor's IR written by hand."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import toolkit as tk
from toolkit import library
from toolkit._seam.inductor.lowering import by_hand

NEEDS_GPU = True
MAX_LEN, ROWS, WIDTH = 200, 8192, 128
# The norm of the difference over the norm of the result. One bfloat16 rounding is about 2e-3.
MAX_DIFFERENCE = 1e-2
Figures = dict[str, float | str]


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@functools.cache
def baselines() -> dict[str, Any]:
    """Custom ops as stock PyTorch has them: opaque to Inductor, or with a lowering written by hand."""
    schema = "(Tensor values, Tensor offsets, int max_len) -> Tensor"
    found = {}
    for name in ("opaque", "by_hand"):
        define = torch.library.custom_op(f"toolkit_benchmark::pad_{name}", mutates_args=(), schema=schema)
        found[name] = define(by_hand.atens_jagged_to_padded_dense)
        found[name].register_fake(lambda v, offsets, n: v.new_empty(offsets.shape[0] - 1, n, v.shape[1]))
    define = torch.library.custom_op("toolkit_benchmark::tanh", mutates_args=(), schema="(Tensor x) -> Tensor")
    found["tanh"] = define(lambda x: x.tanh())
    found["tanh"].register_fake(torch.empty_like)
    tk.register(found["by_hand"], by_hand.jagged_to_padded_dense)
    tk.register(found["tanh"], by_hand.tanh_approx)
    return found


def _compare(callables: dict[str, Callable[..., Any]], *args: Any, bytes_moved: int | None = None) -> Any:
    """The first callable is the stock one, and every other must agree with it."""
    compiled = {name: torch.compile(each, dynamic=False, fullgraph=True) for name, each in callables.items()}
    result = tk.bench(compiled, *args, rounds=101, bytes_moved=bytes_moved)
    for name in list(callables)[1:]:
        if (difference := result[name].difference) is None or not difference <= MAX_DIFFERENCE:
            raise tk.ToolkitError(f"{name} differs from the stock result by {difference}.")
    return result


def figures(result: Any, has_hand: bool = True) -> Figures:
    """The columns of one comparison."""
    stock, ours = result["stock"].median_us, result["toolkit"].median_us
    found: Figures = {"stock_us": stock, "toolkit_us": ours, "over_stock_x": stock / ours}
    if has_hand:
        found |= {"by_hand_us": result["by hand"].median_us, "over_by_hand_x": result["by hand"].median_us / ours}
    return found


def compare_softcap() -> Any:
    """Causal flex attention with a soft cap of 50, on (4, 16, 4096, 128) bfloat16."""
    q, k, v = (_random(4, 16, 4096, 128) for _ in range(3))
    causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 4096, 4096, device="cuda")

    def stock(q: Any, k: Any, v: Any) -> Any:
        return flex_attention(q, k, v, lambda score, *_: 50 * torch.tanh(score / 50), causal)

    def ours(q: Any, k: Any, v: Any) -> Any:
        return flex_attention(q, k, v, lambda score, *_: library.softcap(score, 50.0), causal)

    return _compare({"stock": stock, "toolkit": ours}, q, k, v)


def jagged_program(then: str, pad: Callable[..., Any]) -> Callable[..., Any]:
    """Padding, then an activation or a weighted sum over the sequence."""
    if then == "silu":
        return lambda values, offsets, pos: F.silu(pad(values, offsets, MAX_LEN) + pos)
    return lambda values, offsets, pos: (pad(values, offsets, MAX_LEN) * pos).sum(1)


def jagged_inputs() -> tuple[torch.Tensor, ...]:
    """8,192 rows of 1 to 199 vectors of 128 bfloat16, and a vector for each position."""
    lengths = torch.randint(1, MAX_LEN, (ROWS,), generator=torch.Generator().manual_seed(0))
    return _random(int(lengths.sum()), WIDTH), F.pad(lengths.cumsum(0), (1, 0)).cuda(), _random(MAX_LEN, WIDTH)


def compare_jagged(then: str) -> Any:
    """`jagged_program` on ATen's kernel, on the library's op, and on the lowering written by hand."""
    pads = {
        "stock": baselines()["opaque"],
        "toolkit": library.jagged_to_padded_dense,
        "by hand": baselines()["by_hand"],
    }
    return _compare({name: jagged_program(then, pad) for name, pad in pads.items()}, *jagged_inputs())


def _jagged(then: str) -> Figures:
    result = compare_jagged(then)
    program = torch.compile(jagged_program(then, library.jagged_to_padded_dense), dynamic=False)
    inputs = jagged_inputs()
    program(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        program(*inputs)
        torch.cuda.synchronize()
    return figures(result) | {"kernels": sum(event.device_type.name == "CUDA" for event in profile.events())}


def gelu_program(tanh: Callable[..., Any]) -> Callable[..., Any]:
    """A bias, then GELU in its tanh form."""

    def program(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        y = (x + bias).float()
        return (0.5 * y * (1 + tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))).to(x.dtype)

    return program


def compare_gelu() -> Any:
    """`gelu_program` on (16384, 4096) bfloat16."""
    forms = {"stock": torch.tanh, "toolkit": library.tanh_approx, "by hand": baselines()["tanh"]}
    return _compare({name: gelu_program(tanh) for name, tanh in forms.items()}, _random(16384, 4096), _random(4096))


CASES: dict[str, Callable[[], Figures]] = {
    "softcap_flex_attention": lambda: figures(compare_softcap(), has_hand=False),
    "jagged_silu": lambda: _jagged("silu"),
    "jagged_pooling": lambda: _jagged("pooling"),
    "bias_gelu": lambda: figures(compare_gelu()),
}
