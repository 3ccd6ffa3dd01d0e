"""From a recipe to a trial: inputs that the reference accepts, and what it gives for them."""

import copy
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toolkit.compiler import callables
from toolkit.emulator.checking import differences, scales, trials
from toolkit.emulator.checking.examples import Arguments, ExampleInputs, Sizes, plain
from toolkit.emulator.checking.recipes import LARGE, CaseRecipe
from toolkit.emulator.checking.trials import CheckTrial, Expectation, Slack, Values
from toolkit.errors import ToolkitError
from toolkit.numerics import closeness

_SLOW_REFERENCE_S = 0.5


class NotApplicable(ToolkitError):
    """The case is skipped: the op or its reference does not take such inputs."""


@dataclass(frozen=True)
class CheckedOp:
    """What is checked. Where no reference is given, `reference` is `op` itself."""

    op: Callable[..., Any]
    reference: Callable[..., Any]
    example: ExampleInputs
    seed: int
    slack: bool

    @property
    def own_reference(self) -> bool:
        return self.reference is self.op


def brief(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:300]
    return text if isinstance(error, ToolkitError) else f"{type(error).__name__}: {text}"


def _refuses(subject: CheckedOp, recipe: CaseRecipe, error: Exception) -> bool:
    """Whether the op is saying that it does not take this case, rather than going wrong on it."""
    if recipe.broadcast or (recipe.kind == "layouts" and (subject.own_reference or recipe.layout == "expanded")):
        return True
    if isinstance(error, IndexError):
        return False
    if recipe.kind == "gradients":
        lacking = isinstance(error, ToolkitError) or re.search("no autograd formula|is not implemented", str(error))
        return bool(lacking) and not subject.example.requires_grad
    return recipe.kind == "dtypes" or isinstance(error, ToolkitError)


def prepare(subject: CheckedOp, recipe: CaseRecipe, call: Arguments | None = None) -> CheckTrial:
    """The trial of a recipe, or of given inputs. Raises NotApplicable, or for the example what the reference raises."""
    generator = torch.Generator().manual_seed(subject.seed + zlib.crc32(recipe.name.encode()))
    if call is not None or recipe.kind == "example":
        tried = _run_reference(subject, CheckTrial(recipe, call or subject.example.call), generator)
        return _with_expectations(subject, tried, generator)
    refusal = ""
    for sizes in recipe.sizes:
        try:
            return _with_expectations(subject, _grow(subject, recipe, sizes, generator), generator)
        except NotApplicable as error:
            refusal = refusal or str(error)
    raise NotApplicable(refusal)


def _grow(
    subject: CheckedOp, recipe: CaseRecipe, sizes: Sizes, generator: torch.Generator
) -> tuple[CheckTrial, Values]:
    """A large case grows by steps, because an output or a temporary may grow with the square of a size."""
    for step in recipe.steps(sizes):
        call = subject.example.call if recipe.keeps_values else recipe.finish(subject.example.resized(step, generator))
        trial, start = CheckTrial(recipe, call), time.process_time()
        try:
            tried = _run_reference(subject, trial, generator)
        except NotApplicable:
            raise
        except Exception as error:
            who = "the op" if subject.own_reference else "the reference"
            raise NotApplicable(f"{who} refuses it: {brief(error)}") from None
        largest = max(tensor.numel() for tensor in [*trial.call.tensors, *tried[1].values()])
        if largest >= LARGE or (largest > 4096 and time.process_time() - start > _SLOW_REFERENCE_S):
            break
    try:
        trials.evaluate(trial, subject.op)
    except Exception as error:
        if _refuses(subject, recipe, error):
            raise NotApplicable(f"the op refuses it: {brief(error)}") from None
    return tried


def _run_reference(subject: CheckedOp, trial: CheckTrial, generator: torch.Generator) -> tuple[CheckTrial, Values]:
    if trial.differentiated:
        outputs = trials.outputs_of(plain(trial.call).pass_to(subject.reference))
        # Eighths are exact in every dtype, so that all forms start from the same gradient.
        seeds = [torch.randint(-16, 17, output.shape, generator=generator) / 8 for output in outputs]
        trial.seeds = [seed if t.is_floating_point() else None for seed, t in zip(seeds, outputs, strict=True)]
        if all(seed is None for seed in trial.seeds):
            raise NotApplicable("no output is a float")
    state = torch.get_rng_state()
    native = trials.evaluate(trial, subject.reference, plain(trial.call))
    if not torch.equal(state, torch.get_rng_state()):
        raise ToolkitError("It draws random numbers, so no two runs agree. Pass the random tensor as an argument.")
    return trial, native


def _widened(reference: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    return copy.deepcopy(reference).to(dtype) if isinstance(reference, torch.nn.Module) else reference


def _with_expectations(subject: CheckedOp, tried: tuple[CheckTrial, Values], generator: torch.Generator) -> CheckTrial:
    trial, native = tried

    def run(change: Callable[[Tensor], Tensor] = lambda tensor: tensor, call: Arguments = trial.call) -> Values | None:
        """None where the wider dtype means nothing to the reference, or something else."""
        try:
            values = trials.evaluate(trial, reference, plain(call, lambda t: change(t).to(wide)))
        except Exception:
            return None
        return values if {k: v.shape for k, v in values.items()} == {k: v.shape for k, v in native.items()} else None

    has_float64 = any(tensor.dtype == torch.float64 for tensor in trial.call.tensors)
    for wide in (torch.float64, torch.float32)[: 1 if has_float64 else 2]:  # PTX for .f32 refuses float64
        reference = _widened(subject.reference, wide)
        if exact := run():
            break
    slack = _slack(run, exact, trial.call, generator.initial_seed()) if exact and subject.slack else {}
    dtypes = {label: value.dtype for label, value in native.items()}
    if torch.float64 in dtypes.values() and not has_float64:
        try:  # a reference that computes in float64 by itself says nothing of the result's dtype
            own = trials.evaluate(trial, subject.op)
            dtypes |= {k: v.dtype for k, v in own.items() if dtypes.get(k) == torch.float64 and v.is_floating_point()}
        except Exception:
            pass  # the eager form reports it
    noise = scales.noise(trial, subject.reference, run, wide, native, exact or native, generator)
    for label, value in native.items():
        widest = (exact or native)[label]
        trial.expected[label] = Expectation(widest, value, dtypes[label], slack.get(label), noise.get(label, 0.0))
    if trial.differentiated and subject.own_reference and exact:
        differences.correct(trial, reference, wide)
    return trial


def _slack(run: Callable[..., Values | None], exact: Values, call: Arguments, seed: int) -> dict[str, Slack]:
    """How far each result moves when the inputs move by a rounding error: a quarter of them at a time, up and down.

    A result that moves with every quarter is a sum of many terms. A float32 kernel adds those in float32, so it is
    given more. Narrower inputs are widened inside a kernel.
    """

    def moved(quarter: int, sign: int) -> Values:
        generator = torch.Generator().manual_seed(seed)

        def nudged(tensor: Tensor) -> Tensor:
            size = closeness.input_rounding(tensor.dtype)
            lot = torch.randint(8, tensor.shape, generator=generator, dtype=torch.float64)
            return tensor.double() * (1 + sign * size * (lot // 2 == quarter) * (lot % 2 * 2 - 1))

        values = run(nudged) or exact
        return {k: (values[k].double() - v.double()).abs().nan_to_num(0, 0, 0) for k, v in floats.items()}

    floats = {label: value for label, value in exact.items() if value.is_floating_point()}
    slack = {label: Slack(torch.zeros(()), torch.zeros(())) for label in floats}
    sums = dict.fromkeys(floats, torch.tensor(any(t.is_floating_point() and t.itemsize > 2 for t in call.tensors)))
    for quarter in range(4):
        ups, downs = moved(quarter, 1), moved(quarter, -1)
        for label, (slope, jump) in slack.items():
            least, most = ups[label].minimum(downs[label]), ups[label].maximum(downs[label])
            slack[label], sums[label] = Slack(slope + least, jump + most - least), sums[label] & (least > 0)
    growth = {label: torch.where(is_sum, closeness.SUM_GROWTH, 1) for label, is_sum in sums.items()}
    return {label: Slack(growth[label] * slope, jump) for label, (slope, jump) in slack.items()}


def described(subject: CheckedOp, trial: CheckTrial) -> str:
    """What the example's outputs were compared with."""
    name = "the op itself, run eagerly" if subject.own_reference else name_of(subject.reference)
    floats = [each for each in trial.expected.values() if each.native.is_floating_point()]
    return f"{name}, in {str(floats[0].exact.dtype).removeprefix('torch.')}" if floats else name


def name_of(fn: Any) -> str:
    """As a report names an op or its reference."""
    name = getattr(fn, "name", None)
    return name if isinstance(name, str) else callables.name_of(fn).replace("<lambda>", "a lambda")
