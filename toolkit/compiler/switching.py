"""Launching a plan's kernels in the place of Inductor's."""

import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from toolkit import machine
from toolkit._seam.inductor.backend import Wrapper
from toolkit.compiler import sizing
from toolkit.compiler.coverage import STRICT, TuningCoverage
from toolkit.compiler.plan import KernelChoice, Plan, SizedChoice, TunedPlan
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.kernels.generated import GeneratedKernel
from toolkit.records.tuning import DEFAULT, Config, Pin, PinReport


class _Chosen(NamedTuple):
    """`kernel` has the size hints under which the choice was made."""

    kernel: GeneratedKernel
    choice: KernelChoice
    sizes: Mapping[str, int]


class KernelSwitch:
    """The wrappers of one compiled callable, and which kernel each of their launches takes.

    `mismatch` says why the plan's tuning does not hold here, if it does not.
    """

    def __init__(self, plan: Plan, mismatch: str = "") -> None:
        self.plan, self.mismatch = plan, mismatch
        self.wrappers: list[Wrapper] = []
        self._pins: dict[tuple[str, str], Pin] = {}
        self.covered: set[str] = set()
        self._has_warned_of_size = False

    @property
    def is_strict(self) -> bool:
        return bool(self.plan.tuned and self.plan.tuned.strict)

    def add(self, wrapper: Wrapper) -> None:
        """Follow the plan in a wrapper that has not run yet."""
        self.wrappers.append(wrapper)
        if unknown := self._switch(wrapper):
            self._object(
                wrapper,
                f"{len(unknown)} of this graph's {len(wrapper.kernels)} kernels, such as {unknown[0]:.60}, are not in "
                "the tuning, and run with Inductor's defaults. The function, a shape, a dtype or the grad mode "
                "differs.",
            )
        if 2 * sum(each.is_backward for each in self.wrappers) == len(self.wrappers):
            self.warn_of_unused()

    def follow(self, plan: Plan) -> None:
        """Change to a plan that generates the same code, and differs in its kernels."""
        self.plan, self._pins, self.covered = plan, {}, set()
        for wrapper in self.wrappers:
            self._switch(wrapper)

    def report(self) -> PinReport:
        """What each kernel launches, of those compiled so far. One that was compiled twice shows once."""
        return PinReport(tuple(self._pins.values()))

    def coverage(self, tuned: TunedPlan) -> TuningCoverage:
        """How much of a tuning launches in the graphs that are compiled so far."""
        return TuningCoverage.of(tuned, self.covered if self.wrappers and not self.mismatch else None)

    def warn_of_unused(self) -> None:
        """Once every graph of a call is compiled: name a change to a kernel that the function does not have."""
        expected = {key for key, _ in self._pins} | (self.plan.tuned.keys if self.plan.tuned else set())
        for key, choice in self.plan.kernels.items():
            if key not in expected and choice.change:
                _warn(
                    f"{choice.change.name:.80} is not applied: this call does not launch the kernel that it was made "
                    "for. Inspect the function with these arguments, and make it from that kernel."
                )

    def _switch(self, wrapper: Wrapper) -> list[str]:
        """Returns the names of the kernels that a tuning should know, and does not."""
        tuned, unknown, failures = self.plan.tuned, [], []
        for name, default in wrapper.kernels.items():
            kernel, launched = GeneratedKernel.of(default), default
            alike = sizing.matching(kernel, tuned.sized) if tuned and not self.mismatch else []
            is_known = not tuned or alike or kernel.key in tuned.keys or (wrapper.is_backward and not tuned.backward)
            if choices := self._choices(kernel, alike):
                try:
                    launched = default if _is_inductors(kernel, choices) else self._load_all(kernel, choices)
                    pins = [_pin(kernel, each.choice) for each in choices]
                    self.covered |= {each.kernel.key for each in choices}
                except Exception as error:
                    pins = [Pin(kernel.name, DEFAULT, None, str(error)[:300])]
                    failures += pins
            elif self.mismatch or is_known:
                pins = [Pin(kernel.name, DEFAULT, None, self.mismatch or "it was not tuned")]
            else:
                pins = [Pin(kernel.name, DEFAULT, None, "it is not in the tuning")]
                unknown.append(kernel.name)
            self._pins |= {(kernel.key, repr(pin)): pin for pin in pins}
            wrapper.launch({name: launched})
        for pin in failures:
            self._object(
                wrapper, f"The winner for {pin.kernel:.60} is not used, and Inductor's default is: {pin.reason}"
            )
        return unknown

    def _choices(self, kernel: GeneratedKernel, alike: list[tuple[SizedChoice, GeneratedKernel]]) -> list[_Chosen]:
        """What was chosen for a kernel: one thing, or one for each size. An edit on top of a tuning comes first."""
        sized = [_Chosen(tuned, each.choice, each.sizes) for each, tuned in alike if each.choice]
        choice = self.plan.kernels.get(kernel.key)
        return [_Chosen(kernel, choice, {})] if choice and all(choice != each.choice for each in sized) else sized

    def _load_all(self, kernel: GeneratedKernel, choices: list[_Chosen]) -> Any:
        choices = [*{repr(each.sizes): each for each in reversed(choices)}.values()]  # not every kernel's size varies
        distinct = {repr(each.choice): each for each in choices}
        launched = {name: _load(each.kernel, each.choice) for name, each in distinct.items()}
        if len(choices) == 1:
            return launched.popitem()[1]
        # A small kernel may serve several tensors of one call, so only the slowest one tells the call's size.
        times_us = self.plan.tuned.times_us if self.plan.tuned else {}
        is_slowest = max(times_us, key=times_us.__getitem__, default="") in {each.kernel.key for each in choices}
        by_size = [(each.sizes, launched[repr(each.choice)]) for each in choices]
        return sizing.BySize(kernel, by_size, self._warn_of_size if is_slowest else None)

    def _warn_of_size(self, sizes: str) -> None:
        if not self._has_warned_of_size:
            self._has_warned_of_size = True
            _warn(
                f"This call is outside the swept range: the slowest kernel's {sizes}. The nearest size's winners "
                "run, which are right but may be slow. Add this size to the sweep."
            )

    def _object(self, wrapper: Wrapper, message: str) -> None:
        """A strict tuning raises when the graph runs. Dynamo would wrap or suppress an error from its backend."""

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise ToolkitError(f"{message} {STRICT}")

        if self.is_strict:
            wrapper.launch(dict.fromkeys(wrapper.kernels, SimpleNamespace(run=refuse)))
        else:
            _warn(message)


def check_platform(tuned: TunedPlan) -> str:
    """Why a tuning does not hold on this machine, which is also a warning or an error; "" if it does."""
    if mismatch := machine.mismatch(tuned.platform):
        if tuned.strict:
            raise ToolkitError(f"This tuning does not apply: {mismatch}. {STRICT}")
        message = f"This tuning is not applied, and Inductor's defaults are used: {mismatch}. Tune again here."
        warnings.warn(message, ToolkitWarning, stacklevel=6)
    return mismatch


def _pin(kernel: GeneratedKernel, choice: KernelChoice) -> Pin:
    return Pin(kernel.name, choice.change.name if choice.change else DEFAULT, choice.config)


def is_foreach(kernel: GeneratedKernel) -> bool:
    """Whether the kernel updates a list of tensors, each with a block of a fixed size."""
    return kernel.category == "template" and "ComboKernel" in str(kernel.meta("inductor_meta", "grid_type"))


def _is_inductors(kernel: GeneratedKernel, choices: list[_Chosen]) -> bool:
    """A foreach kernel takes seconds to compile again, and Inductor tries no config on it but those that it lists."""
    return is_foreach(kernel) and all(
        not each.choice.change and (each.choice.config,) == kernel.limits.proposed for each in choices
    )


def _load(default: GeneratedKernel, choice: KernelChoice) -> Any:
    kernel = default
    if choice.change:
        kernel = default.with_text(choice.change.apply(default.text, default.name))
        if choice.key not in ("", kernel.key):
            raise ToolkitError(f"the rewrite {choice.change.name:.80} has changed since it was checked. Tune again.")
    if reason := kernel.limits.why_illegal(choice.config):
        raise ToolkitError(reason)
    launched = kernel.fixed(choice.config)
    launched.toolkit_choice = default, kernel, choice.config
    return launched


def choice_behind(launched: Any) -> tuple[GeneratedKernel, GeneratedKernel, Config] | None:
    """For what a wrapper launches: Inductor's kernel, the plan's, and its config. None where Inductor's own runs."""
    return vars(launched).get("toolkit_choice")


def _warn(message: str) -> None:
    warnings.warn(message, ToolkitWarning, stacklevel=2)
