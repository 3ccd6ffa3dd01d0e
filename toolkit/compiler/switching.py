"""Launching a plan's kernels in the place of Inductor's."""

import warnings
from typing import Any

from toolkit._seam.inductor.backend import Wrapper
from toolkit.compiler.plan import KernelChoice, Plan
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.kernels.generated import GeneratedKernel
from toolkit.records.tuning import DEFAULT, Config, Pin, PinReport


class KernelSwitch:
    """The wrappers of one compiled callable, and which kernel each of their launches takes.

    `mismatch` says why the plan's tuning does not hold here, if it does not.
    """

    def __init__(self, plan: Plan, mismatch: str = "") -> None:
        self.plan, self.mismatch = plan, mismatch
        self.wrappers: list[Wrapper] = []
        self._pins: dict[tuple[str, str], Pin] = {}

    def add(self, wrapper: Wrapper) -> None:
        """Follow the plan in a wrapper that has not run yet."""
        self.wrappers.append(wrapper)
        unknown = self._switch(wrapper)
        if unknown:
            _warn(
                f"{len(unknown)} of this graph's {len(wrapper.kernels)} kernels, such as {unknown[0]:.60}, are not in "
                "the tuning, and run with Inductor's defaults. The function, a shape, a dtype or the grad mode differs."
            )
        if 2 * sum(each.is_backward for each in self.wrappers) == len(self.wrappers):
            self.warn_of_unused()

    def follow(self, plan: Plan) -> None:
        """Change to a plan that generates the same code, and differs in its kernels."""
        self.plan, self._pins = plan, {}
        for wrapper in self.wrappers:
            self._switch(wrapper)

    def report(self) -> PinReport:
        """What each kernel launches, of those compiled so far. One that was compiled twice shows once."""
        return PinReport(tuple(self._pins.values()))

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
        tuned, unknown = self.plan.tuned, []
        for name, default in wrapper.kernels.items():
            kernel, launched = GeneratedKernel.of(default), default
            if choice := self.plan.kernels.get(kernel.key):
                try:
                    launched = _load(kernel, choice)
                    pin = Pin(kernel.name, choice.change.name if choice.change else DEFAULT, choice.config)
                except Exception as error:
                    pin = Pin(kernel.name, DEFAULT, None, str(error)[:300])
                    _warn(f"The winner for {kernel.name:.60} is not used, and Inductor's default is: {pin.reason}")
            elif self.mismatch or not tuned or kernel.key in tuned.keys or (wrapper.is_backward and not tuned.backward):
                pin = Pin(kernel.name, DEFAULT, None, self.mismatch or "it was not tuned")
            else:
                pin = Pin(kernel.name, DEFAULT, None, "it is not in the tuning")
                unknown.append(kernel.name)
            self._pins[kernel.key, repr(pin)] = pin
            wrapper.launch({name: launched})
        return unknown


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
