"""Ops that write to their arguments or draw random numbers. Each is a pure op, with a seed drawn before it and copies
after it. Compiled code fuses the copies into the op's own kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from toolkit._seam.inductor.lowering.together import together
from toolkit.lowering.dispatcher_op import IMPURE_SUFFIX, LIBRARY, DispatcherOp
from toolkit.lowering.signature import schema
from toolkit.lowering.values import as_tuple


def _with_seeds(calls: Sequence[Sequence[Any]], is_random: bool) -> Sequence[Sequence[Any]]:
    """The seed is the last argument. The calls share one draw from torch's generator, and differ in its upper half."""
    if not is_random or not calls:
        return calls
    if (seed := calls[0][-1]) is None:
        device = next(arg.device for arg in calls[0] if isinstance(arg, torch.Tensor))
        seed = torch.randint(2**62, (), device=device)
        if len(calls) > 1 and torch.compiler.is_compiling():
            [seed] = together([seed])  # or each thread of each call would draw it again
    return [[*args[:-1], seed.long() + (k << 32) if k else seed] for k, args in enumerate(calls)]


def run(pure: Any, written: Sequence[int], is_random: bool, calls: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """Call the overload `pure` on each list of arguments, and copy its first results into those at `written`.

    The result is what is left of each call's results.
    """
    results = []
    for args in _with_seeds(calls, is_random):
        # The backward pass needs the values from before the write.
        is_saved = torch.is_grad_enabled() and any(isinstance(a, torch.Tensor) and a.requires_grad for a in args)
        results.append(as_tuple(pure(*[a.clone() if is_saved and k in written else a for k, a in enumerate(args)])))
    for output, position in enumerate(written):
        news = [result[output] for result in results]
        is_plain = len(news) > 1 and all(type(new) is torch.Tensor and not new.requires_grad for new in news)
        for args, new in zip(
            calls, together(news) if is_plain and torch.compiler.is_compiling() else news, strict=True
        ):
            args[position].copy_(new)
    return [result[len(written) :] for result in results]


@functools.cache
def overload_around(pure: DispatcherOp, written: tuple[int, ...], is_random: bool) -> Any:
    """The op whose schema says what is written. PyTorch takes it apart before it differentiates or compiles it."""
    recipe = pure.recipe
    outputs = None if recipe.outputs is None else recipe.outputs - len(written)

    def kernel(*args: Any) -> Any:
        [rest] = run(pure.overload, written, is_random, [pure.complete(args)])
        return list(rest) if outputs is None else None if not rest else rest if len(rest) > 1 else rest[0]

    name = recipe.symbol + IMPURE_SUFFIX
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * is_random]
    LIBRARY.define(name + schema(recipe.parameters, outputs, written), tags=tags)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        LIBRARY.impl(name, torch.compiler.disable(kernel), key)
    return getattr(torch.ops.toolkit, name).default
