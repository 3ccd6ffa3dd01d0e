"""Compiling the user's callable, which may be compiled already, and running its backward pass."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._inductor import compile_fx
from torch.utils._pytree import tree_leaves

from toolkit._seam.inspect.patching import Patches
from toolkit.errors import ToolkitError
from toolkit.paths import make_inductor_cache_dir


def is_compiled(fn: Any) -> bool:
    """Whether calling `fn` enters torch.compile with settings of its own."""
    if isinstance(fn, torch.nn.Module):
        return isinstance(fn, eval_frame.OptimizedModule) or fn._compiled_call_impl is not None
    return hasattr(fn, "_torchdynamo_orig_callable") and hasattr(fn, "get_compiler_config")


def is_triton_kernel(fn: Any) -> bool:
    """Whether `fn` is `@triton.jit`, with or without `triton.autotune` or `triton.heuristics` on top."""
    return any(kind.__name__ == "KernelInterface" for kind in type(fn).__mro__)


def check_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Inductor's options, with "mode" spelled out, or an error that names the one that is wrong."""
    if not isinstance(options, (Mapping, type(None))):
        raise ToolkitError(f"options is a {type(options).__name__}. Pass a dict such as {{'max_autotune': True}}.")
    given = dict(options or {})
    make_inductor_cache_dir()  # torch looks there to read the options
    try:
        return dict(torch._TorchCompileInductorWrapper(given.pop("mode", None), given, None).config)
    except (RuntimeError, AttributeError) as error:
        reason = str(error).split(", known options")[0][:200]
        raise ToolkitError(f"{reason}. See torch._inductor.list_options() for what options= takes.") from None


def lay_over(patches: Patches, options: Mapping[str, Any] | None) -> None:
    """Whatever Inductor compiles gets `options` on top of its own."""
    from toolkit._seam.inspect import gluon  # it needs Triton, which this module does not

    # CUDA graphs change how kernels are launched, not what they are, and they need a real card.
    overrides = {**check_options(options), "triton.cudagraphs": False}
    applying: list[bool] = []
    gluon.refuse_in_graphs(patches)

    @patches.around(compile_fx, "compile_fx")
    def with_options(original: Any, *args: Any, config_patches: Any = None, **kwargs: Any) -> Any:
        if applying:  # compile_fx calls itself once it has applied the options
            return original(*args, config_patches=config_patches, **kwargs)
        applying.append(True)
        try:
            return original(*args, config_patches={**(config_patches or {}), **overrides}, **kwargs)
        finally:
            applying.pop()


def compiled(patches: Patches, fn: Any, dynamic: bool | None, options: Mapping[str, Any] | None) -> Callable[..., Any]:
    """`fn` under torch.compile. One that is compiled already keeps its backend, with `options` laid over its own."""
    lay_over(patches, options)
    if not is_compiled(fn):
        return torch.compile(fn, dynamic=dynamic)
    if dynamic:
        patches.enter_context(torch._dynamo.config.patch(assume_static_by_default=False))
    return fn


def start_afresh() -> None:
    """In a child: forget what the parent compiled, and the shapes that it saw."""
    torch._dynamo.reset_code_caches()
    torch._dynamo.config.suppress_errors = False
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device="cuda")` can be redirected


def tensors_with_state(*values: Any) -> list[torch.Tensor]:
    """The tensors in nested containers, with the parameters and buffers of modules and of bound methods."""
    found = []
    for leaf in tree_leaves(values):
        owner = getattr(leaf, "__self__", leaf)
        if isinstance(owner, torch.nn.Module):
            found += [*owner.parameters(), *owner.buffers()]
        elif isinstance(leaf, torch.Tensor):
            found.append(leaf)
    return found


def differentiable(outputs: Any) -> list[torch.Tensor]:
    """The outputs that a backward pass can start from."""
    ends = [t for t in _output_tensors(outputs) if t.grad_fn is not None]
    if not ends:
        raise ToolkitError(
            "backward=True, but no output requires a gradient. Call .requires_grad_() on an input, outside no_grad."
        )
    return ends


def backward_nodes(ends: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[Any]:
    """Autograd's nodes from `ends` back to `inputs` and the leaves."""
    seen, found = {t.grad_fn for t in inputs} | {None}, []
    stack: list[Any] = [t.grad_fn for t in ends]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            found.append(node)
            stack += [following for following, _ in node.next_functions]
    return found


def run_backward(
    outputs: Any, inputs: list[torch.Tensor], seed: Callable[[torch.Tensor], torch.Tensor] = torch.ones_like
) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Differentiate all outputs, each from `seed(output)`: (tensor, gradient) for `inputs` and every leaf."""
    ends = differentiable(outputs)
    leaves = [node.variable for node in backward_nodes(ends, inputs) if hasattr(node, "variable")]
    wanted = list({id(t): t for t in (*inputs, *leaves) if t.requires_grad}.values())
    gradients = torch.autograd.grad(ends, wanted, [seed(t) for t in ends], allow_unused=True)
    return list(zip(wanted, gradients, strict=True))


def _output_tensors(outputs: Any) -> list[torch.Tensor]:
    found = []
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dataclass_fields__") or isinstance(leaf, Mapping):
            found += _output_tensors(list((leaf if isinstance(leaf, Mapping) else vars(leaf)).values()))
    return found
